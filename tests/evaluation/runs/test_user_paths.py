"""A stored run, probe or demonstration contains no path that identifies its user."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import fairgrid
from evaluation.runs.chat_server import ChatServer, make_completion
from evaluation.runs.run_helpers import read_summary
from fairgrid.errors import InputError
from fairgrid.evaluation.runs.replay import replay_run

STORED_SUITE = Path(__file__).parents[2] / "released" / "stored" / "empty"
USER_NAME = "some_user"


@pytest.fixture
def project(tmp_path, monkeypatch):
    directory = tmp_path / USER_NAME / "project"
    shutil.copytree(STORED_SUITE, directory / "suites" / "empty")
    (directory / "left_policy.py").write_text("def reply(prompt): return 'left'")
    monkeypatch.chdir(directory)
    return directory


def assert_no_user_name(directory):
    contents = {path.name: path.read_text() for path in directory.iterdir()}
    assert "run.json" in contents
    assert [name for name, text in contents.items() if USER_NAME in text] == []


@pytest.mark.parametrize("command", [["eval"], ["probe", "--ask", "facing", "--variants", "plain"]])
@pytest.mark.parametrize("prefix", ["", "{project}/", "../../{user}/project/", "~/project/"])
def test_run_directory_contains_no_user_path(project, cli, monkeypatch, command, prefix):
    monkeypatch.setenv("HOME", str(project.parent))
    prefix = prefix.format(project=project, user=USER_NAME)
    result = cli(*command, f"{prefix}suites/empty", "--policy", f"{prefix}left_policy.py:reply", "-n", 1)
    assert result.exit_code == 0, result.output
    (run_directory,) = (project / "runs").iterdir()
    assert USER_NAME not in run_directory.name
    assert_no_user_name(run_directory)
    assert cli("report", run_directory).exit_code == 0


def test_working_directory_above_home_does_not_expose_the_user_name(project, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(project.parent))
    monkeypatch.chdir(tmp_path)
    fairgrid.run_eval(project / "suites/empty", policy="random", out="run")
    assert_no_user_name(tmp_path / "run")


def test_suite_is_found_after_the_project_moves(project, tmp_path, monkeypatch):
    expected = fairgrid.run_eval("suites/empty", policy="oracle", out="runs/first")["mean_reward"]
    monkeypatch.chdir(tmp_path)
    moved_project = project.rename(tmp_path / "moved")
    assert replay_run(moved_project / "runs/first").summary["mean_reward"] == expected


def test_suite_outside_the_working_directory_is_found(project, tmp_path, monkeypatch):
    (working_directory := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(working_directory)
    fairgrid.run_eval(project / "suites/empty", policy="oracle", out="run")
    assert_no_user_name(working_directory / "run")
    assert replay_run(Path("run")).suite.directory == project / "suites/empty"
    shutil.rmtree(project)
    with pytest.raises(InputError, match=r"\./empty.*name it with --suite"):
        replay_run(Path("run"))


def test_nearer_suite_with_another_digest_is_skipped(project):
    fairgrid.run_eval("suites/empty", policy="oracle", out="runs/first")
    shutil.copytree(STORED_SUITE.with_name("bonus"), project / "runs/suites/empty")
    assert replay_run(Path("runs/first")).suite.directory == project / "suites/empty"


def test_models_with_the_same_directory_name_remain_distinct(project):
    with ChatServer(lambda request_index, body: make_completion("left")) as server:
        for method in ("ppo", "grpo"):
            model = f"{project}/{method}/final"
            fairgrid.run_eval(
                "suites/empty", policy=fairgrid.Endpoint(model, server.url), tasks=1, out=method
            )
            assert server.requests[-1]["body"]["model"] == model
            assert_no_user_name(project / method)
    first_name, second_name = (read_summary(project / method)["policy"] for method in ("ppo", "grpo"))
    assert first_name != second_name and first_name.endswith("/final")


def test_run_that_recorded_absolute_paths_resumes(project):
    options = {"policy": f"{project}/left_policy.py:reply", "out": "run"}
    fairgrid.run_eval("suites/empty", tasks=1, **options)
    settings = json.loads((path := project / "run/run.json").read_text())
    settings["conditions"]["policy"] = options["policy"]
    settings["suite"]["location"] = str(project / "suites/empty")
    path.write_text(json.dumps(settings))
    assert fairgrid.run_eval("suites/empty", tasks=2, resume=True, **options)["episodes"] == 2
    assert_no_user_name(project / "run")


def test_demonstrations_contain_no_user_path(project, cli):
    (system_path := project / "system.txt").write_text("Reach the goal.")
    options = "--suite", project / "suites/empty", "--system", system_path, "--text-only", "--workers", 1
    assert cli("demos", project / "demos", *options).exit_code == 0
    table = pq.read_table(project / "demos/train.parquet")
    assert len(table) and USER_NAME not in f"{table.schema.metadata}{table.to_pylist()}"
