"""Outputs of commit 9ce6d6e, written by generate.py, must open with every record and the same scores."""

import json
import shutil
from pathlib import Path

import datasets
import msgspec
import pytest

import fairgrid
from evaluation.runs.run_helpers import read_episodes_by_job, read_json_lines, read_summary
from fairgrid.evaluation.probes.summary import read_probe
from fairgrid.evaluation.runs.replay import replay_run

STORED = Path(__file__).with_name("stored")
SAMPLED_RUNS = ["sampled", "choose", "directory", "babyai", "hosted", "hosted-invalid"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A copy of the fixtures, whose absolute suite paths point into the copy."""
    directory = shutil.copytree(STORED, tmp_path / "project")
    for path in directory.glob("runs/*/run.json"):
        path.write_text(path.read_text().replace("/tmp/project", directory.as_posix()))
    monkeypatch.chdir(directory)
    return directory


def get_env(run_name):
    return "bonus.py:KeyBonus" if run_name.startswith("hosted") else None


def assert_contains(actual, expected):
    """Every stored value is unchanged. `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == (pytest.approx(expected, rel=1e-9) if isinstance(expected, float) else expected)


def read_stored_scores(run_directory):
    return {key: value for key, value in read_summary(run_directory).items() if key != "format"}


@pytest.mark.parametrize("run_name", SAMPLED_RUNS)
def test_sampled_run_replays_with_all_episodes_and_scores(project, run_name):
    run_directory = project / "runs" / run_name
    run = replay_run(run_directory, env=get_env(run_name))
    assert_contains(run.summary, read_stored_scores(run_directory))
    episodes = [rollout.episode for result in run.results for rollout in result.rollouts]
    assert_contains(msgspec.to_builtins(episodes), read_episodes_by_job(run_directory))


def test_exact_run_replays_with_all_answers_and_scores(project):
    run_directory = project / "runs" / "exact"
    run = replay_run(run_directory)
    assert_contains(run.summary, read_stored_scores(run_directory))
    assert_contains(
        msgspec.to_builtins(list(run.answers.values())), read_json_lines(run_directory, "answers.jsonl")
    )
    expected = sorted(read_json_lines(run_directory, "scores.jsonl"), key=lambda score: score["task_id"])
    for score in expected:
        del score["format"]
    assert_contains(msgspec.to_builtins([result.exact for result in run.results]), expected)


def test_probe_run_opens_with_its_scores(project):
    run_directory = project / "runs" / "probe"
    assert_contains(read_probe(run_directory), read_stored_scores(run_directory))


@pytest.mark.parametrize("run_name", [*SAMPLED_RUNS, "exact"])
def test_report_gives_the_stored_scores(project, cli, run_name):
    env_option = ["--env", get_env(run_name)] if get_env(run_name) else []
    result = cli("report", f"runs/{run_name}", *env_option, "--json")
    assert result.exit_code == 0, result.output
    (entry,) = json.loads(result.stdout)["runs"]
    expected = read_summary(project / "runs" / run_name)
    assert entry["estimates"]["success"]["mean"] == pytest.approx(expected["success_rate"])
    assert entry["estimates"]["reward"]["mean"] == pytest.approx(expected["mean_reward"])


@pytest.mark.parametrize(
    ("suite_name", "run_name", "env"), [("empty", "directory", None), ("bonus", "hosted", get_env("hosted"))]
)
def test_suite_keeps_its_digest_and_rows(project, cli, suite_name, run_name, env):
    suite = fairgrid.load_suite(suite_name, env=env)
    assert suite.digest == read_summary(project / "runs" / run_name)["suite_digest"]
    expected = [row["initial_state"] for row in read_json_lines(project / suite_name, "candidates.jsonl")]
    assert [task.initial_state for task in suite.candidates] == expected
    result = cli("verify", suite_name, "--bfs", "--workers", 1, *(["--env", env] if env else []))
    assert result.exit_code == 0, result.output


def test_demonstrations_load_and_equal_regenerated_rows(project, tmp_path):
    cache_directory = str(tmp_path / "cache")
    stored = datasets.load_dataset("demonstrations", split="validation", cache_dir=cache_directory)
    regenerated = fairgrid.load_demonstrations(
        "empty", "validation", noise=0.3, lazy=False, cache_dir=cache_directory
    )
    assert len(stored) == 8
    for stored_row, regenerated_row in zip(stored, regenerated, strict=True):
        assert stored_row.pop("image").tobytes() == regenerated_row["image"].tobytes()
        assert_contains(regenerated_row, stored_row)


def test_another_split_can_be_added_to_stored_demonstrations(project, cli, tmp_path):
    result = cli("demos", "demonstrations", "--suite", "empty", "--workers", 1)
    assert result.exit_code == 0, result.output
    splits = datasets.load_dataset("demonstrations", cache_dir=str(tmp_path / "cache"))
    assert splits.keys() == {"train", "validation"}
