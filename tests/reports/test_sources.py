"""Trajectory files, exact runs, probes and credit grades in a report, and flat metrics of each."""

import json
import math

import numpy as np
import pytest

import fairgrid
from evaluation.runs.run_helpers import read_episodes_by_job
from fairgrid.errors import CheckError


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def epsilon_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("noisy")
    return fairgrid.run_eval(policy="epsilon:0.6", tasks=12, rollouts=3, out=directory), directory


def test_trajectory_file_scores_match_its_source_run(epsilon_run, tmp_path):
    summary, directory = epsilon_run
    rows = [
        {key: episode[key] for key in ("task_id", "actions")} for episode in read_episodes_by_job(directory)
    ]
    report = fairgrid.report_runs(directory, write_jsonl(tmp_path / "mine.jsonl", rows[::-1]))
    run, file = report["runs"]
    for part in ("pass_at_k", "funnel", "tasks", "clusters", "success_rate"):
        assert file[part] == run[part]
    assert report["comparisons"][0]["reward"]["mean"] == pytest.approx(0)
    assert fairgrid.flat_metrics(rows) == pytest.approx(fairgrid.flat_metrics(summary))


def test_a_file_never_mixes_training_with_validation_tasks(cli, doorkey, solutions, tmp_path):
    rows = [{"task_id": task, "actions": win} for task, win in solutions[:2]]
    rows += [{"task_id": task, "actions": ["left", None]} for task in doorkey["train"].task_ids[:3]]
    report = fairgrid.report_runs(write_jsonl(tmp_path / "both.jsonl", rows))
    actual = [(run["name"], run["success_rate"], run["unfinished_episodes"]) for run in report["runs"]]
    assert actual == [("both.jsonl (train)", 0, 3), ("both.jsonl (validation)", 1, 0)]
    assert report["gaps"][0]["success"]["mean"] == -1
    assert "3 of the episodes stop before their end" in cli("report", tmp_path / "both.jsonl").stdout
    assert fairgrid.flat_metrics(rows)["train/invalid_rate"] == 0.5


def test_invalid_files_are_reported_by_name(cli, solutions, tmp_path):
    task, win = solutions[0]
    write_jsonl(
        tmp_path / "long.jsonl",
        [{"task_id": task, "actions": win}, {"task_id": task, "actions": [*win, "left"]}],
    )
    (tmp_path / "grades.json").write_text('{"targets": {"optimal": 3}}')
    messages = {
        "long.jsonl": "long.jsonl:2: the episode ends after",
        "none": "no such run directory",
        "grades.json": "targets",
    }
    for name, message in messages.items():
        result = cli("report", tmp_path / name)
        assert result.exit_code == 2 and message in result.stderr


def test_an_exact_run_reports_and_compares_like_any_other(epsilon_run, tmp_path):
    summary = fairgrid.run_eval(policy="epsilon:0.6", exact=True, tasks=12, out=tmp_path)
    report = fairgrid.report_runs(epsilon_run[1], tmp_path)
    exact, (pair,) = report["runs"][1], report["comparisons"]
    success = exact["estimates"]["success"]
    assert success["low"] < success["mean"] == pytest.approx(summary["success_rate"])
    assert exact["estimates"]["regret"]["mean"] == pytest.approx(
        exact["optimal_reward"] - summary["mean_reward"]
    )
    assert pair["tasks"] == 12 and pair["success"]["low"] < 0 < pair["success"]["high"]
    probabilities = np.array(
        [json.loads(line)["success"] for line in (tmp_path / "scores.jsonl").read_text().splitlines()]
    )
    assert exact["pass_at_k"][1]["mean"] == pytest.approx(np.mean(1 - (1 - probabilities) ** 2))
    assert (
        exact["funnel"][-1]["mean"] == pytest.approx(success["mean"]) and "scored exactly" in exact["setting"]
    )


def test_credit_grades_are_those_of_the_credit_command(cli, epsilon_run, tmp_path):
    directory = epsilon_run[1]
    (tmp_path / "grades.json").write_text(cli("credit", directory, "--json").stdout)
    assert fairgrid.report_runs(directory)["credit"] == []
    graded, saved = (
        fairgrid.report_rows(directory, credit=True, table="credit"),
        fairgrid.report_rows(tmp_path / "grades.json"),
    )
    assert len(graded) == len(saved) > 0 and all(row | {"name": "grades.json"} in saved for row in graded)
    assert (
        "sign agreement" in cli("report", tmp_path / "grades.json", "--html", tmp_path / "page.html").stdout
    )
    assert "Credit grades: grades.json" in (tmp_path / "page.html").read_text()


def test_baseline_option_selects_the_graded_methods(cli, epsilon_run):
    arguments = epsilon_run[1], "--baseline", "graphgpo", "--json"
    (grades,) = json.loads(cli("report", *arguments).stdout)["credit"]
    methods = grades["targets"]["policy"]["methods"]
    assert "graphgpo" in methods and "grpo" not in methods
    assert grades["targets"] == json.loads(cli("credit", *arguments).stdout)["targets"]


def test_flat_metrics_are_finite_floats_under_plain_names(solutions, run_scripted, tmp_path):
    win = solutions[0][1]
    metrics = fairgrid.flat_metrics(run_scripted(tmp_path, ["", "?", "?", *win], tasks=1), prefix="eval/")
    assert all(type(value) is float and math.isfinite(value) for value in metrics.values())
    assert all(name.startswith("eval/") and not set(name) & set(" @,:") for name in metrics)
    expected = {
        "success": 1,
        "success_low": 0.025,
        "regret": 3 * 0.9 / 64,
        "reached/key": 1,
        "invalid/empty": 1 / (len(win) + 3),
    }
    assert {name: metrics[f"eval/{name}"] for name in expected} == pytest.approx(expected)
    assert "eval/steps_low" not in metrics  # one task gives no interval


def test_an_incomplete_run_gives_no_metrics(tmp_path):
    with pytest.raises(fairgrid.IncompleteRunError):
        fairgrid.run_eval(policy=lambda prompt: None, tasks=2, out=tmp_path)
    with pytest.raises(CheckError, match="incomplete"):
        fairgrid.flat_metrics(tmp_path)


def test_probe_is_reported_with_its_own_metrics(cli, tmp_path):
    summary = fairgrid.run_probe(policy="random", ask=["facing", "action"], n=8, out=tmp_path)
    rows = fairgrid.report_rows(tmp_path)
    assert [(row["question"], row["accuracy"], row["constant"]) for row in rows] == [
        (row["question"], row["accuracy"]["mean"], row["constant"]) for row in summary["rows"]
    ]
    assert fairgrid.flat_metrics(summary)["facing/picture/plain/accuracy"] == rows[0]["accuracy"]
    assert "value lost" in cli("report", tmp_path).stdout
