"""Runs the experiment of docs/training-results.md: python benchmarks/training_study.py OUTPUT_DIRECTORY

For each suite it writes every training directory, `curves.svg`, and `table.md`. It uses every core.
"""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import scipy.stats
import torch

import fairgrid

# For each suite, the SFT lengths to try for the start model.
SFT_UPDATES = {"doorkey-8x8": (34, 35, 36), "doorkey-8x8-varied": (150, 160, 170, 180)}
START_SUCCESS_RATE = 0.3
METHODS = ("grpo", "rloo", "gigpo", "beacon", "exact")
PRESETS = ("verl", "verl-agent", "slime", "trl")
SEEDS = range(5)
RL_OPTIONS = {"updates": 16, "tasks_per_update": 8}
RL_OPTIONS |= {"eval_every": 8, "eval_tasks": 96, "exact_tasks": 0}


def train(suite, out, **options):
    """Return the metrics of a run, which is skipped if it is complete."""
    if not (out / "model").exists():
        fairgrid.run_training(suite, out=out, resume=True, **options)
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def measure_start(suite, out, updates):
    """Return the success rate on training tasks of a new model after `updates` of SFT."""
    train(suite, out, method="sft", updates=updates, eval_tasks=0)
    policy = fairgrid.LocalModel(out / "model")
    summary = fairgrid.run_eval(suite, policy=policy, split="train", tasks=96, out=out / "train", resume=True)
    return summary["success_rate"]


def select_starts(pool, directory):
    futures = {
        suite: {
            out: pool.submit(measure_start, suite, out, updates)
            for updates in candidates
            for out in [directory / suite / f"sft-{updates}"]
        }
        for suite, candidates in SFT_UPDATES.items()
    }
    return {
        suite: min(rates, key=lambda out: abs(rates[out].result() - START_SUCCESS_RATE)) / "model"
        for suite, rates in futures.items()
    }


def format_interval(values, spec):
    """Format the mean over seeds with the half-width of its 95% t interval."""
    half_width = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
    return f"{np.mean(values):{spec}} ± {half_width:{spec.lstrip('+')}}"


def format_table(metrics):
    def get_success(name, update):
        return 100 * np.array([rows[update]["eval/success_rate"] for rows in metrics[name]])

    lines = ["| Method | Update 8 | Update 16 | Minus GRPO |", "|---|---|---|---|"]
    for name in metrics:
        difference = format_interval(get_success(name, 16) - get_success("grpo", 16), "+.1f")
        cells = [format_interval(get_success(name, update), ".1f") for update in (8, 16)]
        lines.append(f"| `{name}` | {' | '.join(cells)} | {'' if name == 'grpo' else difference} |")
    return "\n".join([f"Start: {format_interval(get_success('grpo', 0), '.1f')}", "", *lines, ""])


def main(directory):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(None, context, torch.set_num_threads, (1,)) as pool:
        starts = select_starts(pool, directory)
        print(starts, flush=True)
        variants = {method: {"method": method} for method in METHODS}
        variants |= {preset: {"method": "grpo", "preset": preset} for preset in PRESETS}
        futures = {
            suite: {
                name: [
                    pool.submit(
                        train, suite, directory / suite / "runs" / f"{name}-{seed}", model=start, seed=seed,
                        **options, **RL_OPTIONS,
                    )
                    for seed in SEEDS
                ]
                for name, options in variants.items()
            }
            for suite, start in starts.items()
        }  # fmt: skip
        plots = []
        for suite, runs in futures.items():
            metrics = {name: [future.result() for future in seeds] for name, seeds in runs.items()}
            (directory / suite / "table.md").write_text(format_table(metrics))
            paths = [directory / suite / "runs" / f"{name}-{seed}" for name in runs for seed in SEEDS]
            plots.append(
                pool.submit(
                    fairgrid.report_runs, *paths, failures=False, plot=directory / suite / "curves.svg"
                )
            )
        for plot in plots:
            plot.result()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
