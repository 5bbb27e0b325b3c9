"""Exact validation success before and after examples/trl_grpo.py, for several seeds from one SFT model.

python benchmarks/trl_learning.py DIR
fairgrid report DIR/sft/eval DIR/optimal-seed*/eval
"""

import runpy
import time
from pathlib import Path

import click

import fairgrid

EXAMPLE = Path(__file__).parents[1] / "examples" / "trl_grpo.py"
SFT_UPDATES = 36


def evaluate_model(model, directory, method, seed, start_time):
    training_seconds = time.process_time() - start_time
    labels = {"method": method, "seed": seed}
    summary = fairgrid.run_eval(
        policy=fairgrid.LocalModel(model), exact=True, labels=labels, out=directory / "eval"
    )
    print(f"{directory.name}: success {summary['success_rate']:.1%} after {training_seconds:.0f} CPU-seconds")


@click.command(help=__doc__)
@click.argument("output_directory", type=Path)
@click.option("--seeds", default=3, show_default=True, help="The number of seeds.")
@click.option("--reward", default="optimal", show_default=True, help="The example's option.")
def main(output_directory, seeds, reward):
    run_example = runpy.run_path(str(EXAMPLE))["main"]
    if not (sft := output_directory / "sft").exists():
        start_time = time.process_time()
        fairgrid.run_training(method="sft", updates=SFT_UPDATES, eval_tasks=0, out=sft)
        evaluate_model(sft / "model", sft, "sft", 0, start_time)
    for seed in range(seeds):
        if not (grpo := output_directory / f"{reward}-seed{seed}").exists():
            start_time = time.process_time()
            options = ["--reward", reward, "--seed", str(seed), "--out", str(grpo / "model")]
            run_example([str(sft / "model"), *options], standalone_mode=False)
            evaluate_model(grpo / "model", grpo, reward, seed, start_time)


if __name__ == "__main__":
    main()
