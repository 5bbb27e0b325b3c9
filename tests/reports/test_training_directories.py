"""A training directory stands for its finished evaluations."""

import itertools
import json
import shutil

import pytest

import fairgrid

STEPS = (0, 20, 40, 60, 80, 100)


@pytest.fixture(scope="module")
def training_directories(tmp_path_factory):
    """Five methods with two seeds each. Every evaluation records different weights."""
    root, directories = tmp_path_factory.mktemp("training"), []
    template = root / "template"
    fairgrid.run_eval(policy="oracle", tasks=2, out=template)
    settings = json.loads((template / "run.json").read_text())
    for method, seed in itertools.product("abcde", range(2)):
        directories.append(directory := root / f"{method}-seed{seed}")
        for step in STEPS:
            run = shutil.copytree(template, directory / "evaluations" / f"step-{step}")
            settings["conditions"]["policy_sha256"] = f"{method}{seed}{step}".ljust(64, "f")
            settings["labels"] = {"method": method, "seed": seed, "step": step}
            (run / "run.json").write_text(json.dumps(settings))
        (directory / "evaluations" / "step-120").mkdir()  # still running
        (directory / "training.json").write_text("{}")
    return directories


def test_training_directories_are_pooled_into_curves(training_directories):
    report = fairgrid.report_runs(*training_directories[:4])
    assert [run["name"] for run in report["runs"][:6]] == [f"a-seed0/step-{step}" for step in STEPS]
    assert {
        curve["method"]: [(point["step"], point["seeds"]) for point in curve["points"]]
        for curve in report["curves"]
    } == {method: [(step, 2) for step in STEPS] for method in "ab"}


def test_label_pattern_matches_the_training_directory(training_directories):
    report = fairgrid.report_runs(training_directories[0], labels="{variant}-seed{seed}")
    assert [run["labels"]["variant"] for run in report["runs"]] == ["a"] * len(STEPS)


def test_terminal_output_has_three_rows_per_method(cli, training_directories, tmp_path):
    result = cli("report", *training_directories, "--plot", tmp_path / "curves.svg")
    lines = result.stdout.splitlines()
    assert result.exit_code == 0 and lines[0].startswith("60 runs are pooled") and len(lines) < 35
    assert ["e", *["100.0%"] * len(STEPS)] in [line.split() for line in lines]
    assert sum(line.startswith("e") for line in lines) == 3 and result.stdout.count("Setting:") == 1


def test_training_directory_without_evaluations_is_rejected(cli, tmp_path):
    (tmp_path / "training.json").write_text("{}")
    result = cli("report", tmp_path)
    assert result.exit_code == 2 and "no evaluations/step-*/summary.json" in result.stderr
