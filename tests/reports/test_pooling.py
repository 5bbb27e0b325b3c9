"""Labels: seeds pooled, learning curves and generalisation gaps."""

import json
import shutil

import matplotlib
import numpy as np
import pytest

import fairgrid
from fairgrid.errors import InputError
from fairgrid.reports.naming import get_short_names

PATTERN = "{method}-seed{seed}/step{step}"
EPSILONS = {("a", 9): (0.9, 0.9, 0.9), ("a", 100): (0.2, 0.6, 0.8), ("b", 100): (0.1, 0.1, 0.1)}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Each method's three seeds at each step. Each policy is epsilon-optimal."""
    directory, runs = tmp_path_factory.mktemp("sweep"), {}
    for (method, step), epsilons in EPSILONS.items():
        for seed, epsilon in enumerate(epsilons):
            out = runs[method, step, seed] = directory / f"{method}-seed{seed}" / f"step{step}"
            labels = {"method": method, "seed": seed, "step": step}
            fairgrid.run_eval(policy=f"epsilon:{epsilon}", tasks=30, seed=seed, labels=labels, out=out)
    return runs


def get_seed_runs(sweep, method, step):
    return [sweep[method, step, seed] for seed in range(3)]


def copy_with_labels(run, destination, **labels):
    shutil.copytree(run, destination)
    settings = json.loads((destination / "run.json").read_text())
    (destination / "run.json").write_text(json.dumps(settings | {"labels": labels}))
    return destination


def test_pooled_interval_includes_seed_variance(sweep):
    report = fairgrid.report_runs(*get_seed_runs(sweep, "a", 100))
    (method,), rates = report["methods"], [run["success_rate"] for run in report["runs"]]
    assert report["comparisons"] == [] and (method["seeds"], method["tasks"], method["episodes"]) == (
        3,
        30,
        90,
    )
    success = method["estimates"]["success"]
    assert success["mean"] == pytest.approx(np.mean(rates)) and method["seed_success"] == pytest.approx(rates)
    assert 0 <= success["low"] < min(rates) < 0.5 and success["high"] == 1
    assert sum(row["episodes"] for row in method["strata"] if row["by"] == "wall_position") == 90


def test_curves_run_in_step_order_and_methods_are_compared_at_their_last_step(cli, sweep):
    report = fairgrid.report_runs(*reversed(sweep.values()))
    (curve,), (pair,) = report["curves"], report["comparisons"]
    assert curve["method"] == "a" and [(point["step"], point["seeds"]) for point in curve["points"]] == [
        (9, 3),
        (100, 3),
    ]
    assert (pair["run"], pair["baseline"], pair["seeds"]) == ("a, step 100", "b, step 100", 3)
    assert pair["success"]["low"] < pair["success"]["mean"] < 0 < pair["success"]["high"]
    printed = cli("report", *sweep.values()).stdout
    assert "Learning curve of a on doorkey-8x8 validation" in printed and "3 seeds against 3" in printed
    assert len(cli("report", *sweep.values(), "--table", "methods").stdout.splitlines()) == 2 + 3


def test_a_pattern_or_a_mapping_labels_runs_that_have_none(sweep, tmp_path):
    unlabelled = {
        key: copy_with_labels(run, tmp_path / run.parent.name / run.name) for key, run in sweep.items()
    }
    mapping = {
        run: dict(zip(("Method", "step", "seed"), map(str, key), strict=True))
        for key, run in unlabelled.items()
    }
    stored = fairgrid.report_rows(*sweep.values(), table="methods")
    for labels in (PATTERN, mapping):
        assert fairgrid.report_rows(*unlabelled.values(), table="methods", labels=labels) == stored


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("{method}/x{seed}", "matches the end of none"),
        ("plain", "names in braces"),
        ("{a}{a}", "different names"),
        ({"elsewhere": {}}, "not one of the runs"),
    ],
)
def test_invalid_labels_are_rejected(sweep, labels, message):
    with pytest.raises(InputError, match=message):
        fairgrid.report_runs(sweep["a", 9, 0], labels=labels)


def test_runs_that_differ_beyond_the_seed_are_not_pooled(sweep, tmp_path):
    run = sweep["a", 100, 1]
    fairgrid.run_eval(
        policy="oracle", tasks=2, text_only=True, out=tmp_path / "text", labels={"method": "p", "seed": 2}
    )
    partial = copy_with_labels(run, tmp_path / "partial", method="same", seed=2)
    (partial / "summary.json").unlink()
    (partial / "episodes.jsonl").write_text((run / "episodes.jsonl").read_text().splitlines()[0])
    report = fairgrid.report_runs(
        *(copy_with_labels(run, tmp_path / f"lr{lr}", method="m", seed=lr, lr=lr) for lr in (1, 2)),
        *(copy_with_labels(run, tmp_path / f"same{seed}", method="same", seed=seed) for seed in (1, "01")),
        partial,
        copy_with_labels(run, tmp_path / "image", method="p", seed=1),
        tmp_path / "text",
    )
    assert [(method["name"], method["seeds"], method["episodes"]) for method in report["methods"]] == [
        ("m (lr=1)", 1, 30),
        ("m (lr=2)", 1, 30),
        ("same", 1, 60),
        ("p (prompt=fairgrid-vlm-v1)", 1, 30),
        ("p (prompt=fairgrid-text-v1)", 1, 2),
    ]
    alone = report["runs"][0]["estimates"]["success"]
    assert report["methods"][2]["estimates"]["success"] == pytest.approx(alone)


def test_the_gap_is_train_minus_validation_over_the_seeds_that_played_both(sweep, tmp_path):
    for seed in (0, 1):
        labels = {"method": "a", "seed": seed, "step": 9}
        fairgrid.run_eval(policy="oracle", split="train", tasks=30, labels=labels, out=tmp_path / str(seed))
    report = fairgrid.report_runs(*get_seed_runs(sweep, "a", 9), tmp_path / "0", tmp_path / "1")
    (gap,) = report["gaps"]
    assert (gap["from"]["split"], gap["to"]["split"], gap["to"]["seeds"]) == ("train", "validation", 2)
    expected = 1 - np.mean([run["success_rate"] for run in report["runs"][:2]])
    assert gap["success"]["low"] < gap["success"]["mean"] == pytest.approx(expected)
    assert gap["success"]["high"] <= 1 and report["comparisons"] == []


def test_unlabelled_runs_of_one_policy_have_a_gap_between_suites(cli, tmp_path):
    for name, suite, policy in (
        ("a", "doorkey-8x8", "epsilon:0.3"),
        ("b", "lava-crossing", "epsilon:0.3"),
        ("c", "lava-crossing", "random"),
    ):
        fairgrid.run_eval(suite, policy=policy, tasks=12, out=tmp_path / name)
    report = fairgrid.report_runs(*(tmp_path / name for name in "abc"))
    (gap,), (first, second, _) = report["gaps"], report["runs"]
    assert gap["success"]["mean"] == pytest.approx(first["success_rate"] - second["success_rate"])
    assert [(pair["run"], pair["baseline"], pair["tasks"]) for pair in report["comparisons"]] == [
        ("b", "a", 0),
        ("c", "b", 12),
    ]
    assert (
        "doorkey-8x8 validation minus lava-crossing validation"
        in cli("report", tmp_path / "a", tmp_path / "b").stdout
    )


def test_names_are_the_shortest_unique_suffixes(tmp_path):
    paths = [tmp_path / "a" / "run", tmp_path / "b" / "run", tmp_path / "a" / "run"]
    assert get_short_names(paths) == ["a/run", "b/run", "a/run (2)"] and get_short_names(paths[:1]) == ["run"]


@pytest.mark.parametrize(
    ("name", "signature"), [("a.svg", b"<?xml"), ("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF")]
)
def test_plot_format_follows_the_suffix(cli, sweep, tmp_path, name, signature):
    rc_params, path = dict(matplotlib.rcParams), tmp_path / "new" / name
    result = cli("report", sweep["a", 9, 0], sweep["a", 100, 0], "--plot", path)
    assert result.exit_code == 0 and f"Wrote {path}" in result.stderr
    assert path.read_bytes().startswith(signature) and dict(matplotlib.rcParams) == rc_params


def test_plot_draws_method_names_literally(sweep, tmp_path):
    name, runs = r"_cost $\nosuchmacro$", (sweep["a", 9, 0], sweep["a", 100, 0])
    fairgrid.report_runs(*runs, labels={run: {"method": name} for run in runs}, plot=tmp_path / "a.svg")
    svg = (tmp_path / "a.svg").read_text()
    assert name in svg and "Reward on doorkey-8x8 validation" in svg


@pytest.mark.parametrize(
    ("name", "steps", "message"),
    [
        ("a.jpg", (9, 100), "'.svg', '.png', '.pdf'"),
        ("old.svg", (9, 100), "exists"),
        ("a.svg", (9,), "no learning curve"),
    ],
)
def test_invalid_plot_is_rejected_before_replay(sweep, tmp_path, monkeypatch, name, steps, message):
    monkeypatch.setattr("fairgrid.reports.report.read_source", lambda *_: pytest.fail("a run was replayed"))
    (tmp_path / "old.svg").write_text("mine")
    with pytest.raises(InputError, match=message):
        fairgrid.report_runs(*(sweep["a", step, 0] for step in steps), plot=tmp_path / name)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.svg": "mine"}


def test_steps_of_different_methods_give_no_plot_and_no_page(sweep, tmp_path):
    with pytest.raises(InputError, match="no learning curve"):
        fairgrid.report_runs(
            sweep["a", 9, 0], sweep["b", 100, 0], plot=tmp_path / "a.svg", html=tmp_path / "a.html"
        )
    assert not list(tmp_path.iterdir())
