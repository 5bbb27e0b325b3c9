"""Reports

The first table times `report_runs` on random DoorKey episodes, without failure analysis, with it (the
default), and with the HTML page too (best of two).
The second simulates the coverage of the 95% interval of a method's success rate, with 1,000 trials per row on
256 tasks. The log odds of success are the training seed's skill minus the task's difficulty, which is
standard normal. "Tasks only" is the interval that treats the same episodes as one run.
"""

import tempfile
from pathlib import Path

import numpy as np
from scipy import special, stats
from timing import measure_best_seconds, print_section, print_table

import fairgrid
from fairgrid.evaluation.stats.samples import MetricSample, average_samples
from fairgrid.evaluation.stats.seeds import pool_seeds

TRIAL_COUNT, TASK_COUNT = 1000, 256
SKILLS = {
    "all alike, 50%": (0, 0),
    "varied, 50%": (0, 1),
    "varied, 91%": (3, 1),
    "a few collapse, 92%": (4, 2),
}


def measure_speed(directory, rollouts):
    run, page = directory / f"run-{rollouts}", directory / "page.html"
    summary = fairgrid.run_eval(policy="random", rollouts=rollouts, out=run)
    scores_only = measure_best_seconds(lambda: fairgrid.report_runs(run, failures=False), 2)
    seconds = measure_best_seconds(lambda: fairgrid.report_runs(run), 2)
    with_page = measure_best_seconds(lambda: fairgrid.report_runs(run, html=page), 2)
    size = page.stat().st_size / 2**20
    return (
        f"{summary['episodes']:,}",
        f"{summary['turns']:,}",
        f"{scores_only:.2f} s",
        f"{seconds:.2f} s",
        f"{with_page:.2f} s",
        f"{size:.1f} MiB",
    )


def measure_coverage(seeds, skill, skill_std):
    rng, tasks = np.random.default_rng(0), np.arange(TASK_COUNT)
    true_mean = special.expit(
        skill + np.hypot(skill_std, 1) * stats.norm.ppf(np.arange(0.5, 10_000) / 10_000)
    ).mean()
    covered = []
    for _ in range(TRIAL_COUNT):
        probabilities = special.expit(rng.normal(skill, skill_std, (seeds, 1)) - rng.normal(size=TASK_COUNT))
        successes = rng.random(probabilities.shape) < probabilities
        samples = [
            MetricSample(tasks, tasks, row.astype(float), np.ones(TASK_COUNT), (0, 1)) for row in successes
        ]
        covered.append(
            [
                low <= true_mean <= high
                for _, low, high in (pool_seeds(samples), average_samples(samples).estimate())
            ]
        )
    return [f"{fraction:.1%}" for fraction in np.mean(covered, 0)]


if __name__ == "__main__":
    print_section(__doc__)
    with tempfile.TemporaryDirectory() as directory:
        rows = [measure_speed(Path(directory), rollouts) for rollouts in (1, 8, 32)]
    print_table(["Episodes", "Turns", "Scores", "With failures", "With the page", "Page size"], rows)
    rows = [
        (name, seeds, *measure_coverage(seeds, *distribution))
        for name, distribution in SKILLS.items()
        for seeds in (3, 10)
    ]
    print_table(["Seeds' skill and mean success", "Seeds", "Coverage", "Tasks only"], rows)
