"""Runs that the first release stored."""

import json
import shutil
from pathlib import Path

import fairgrid
from evaluation.runs.chat_server import ChatServer, make_completion
from evaluation.runs.run_helpers import read_json_lines, read_summary
from fairgrid.evaluation.runs.replay import replay_run

STORED_RUN = Path(__file__).with_name("stored_run_v1")
EARLIER_SPLIT_RUN = Path(__file__).parents[2] / "suite" / "stored_runs_v1" / "layouts"


def test_stored_run_replays_with_its_scores():
    stored, actual = read_summary(STORED_RUN), replay_run(STORED_RUN).summary
    assert {name: actual[name] for name in stored} == stored | {"format": 2}
    assert (
        sum(actual["invalid_causes"].values())
        == sum(each["invalid"] for each in read_json_lines(STORED_RUN))
        > 0
    )


def test_stored_run_resumes_with_its_grammar_and_unfinished_replies(cli, tmp_path):
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    stored_episodes = read_json_lines(run)
    turn = {
        "format": 1,
        "task_id": stored_episodes[0]["task_id"],
        "rollout": 2,
        "step": 0,
        "reply": {"text": "right"},
    }
    (run / "unfinished.jsonl").write_text(json.dumps(turn) + "\n")
    with ChatServer(lambda request_index, body: make_completion("<action>turn left</action>")) as server:
        command = "eval", "-m", "scripted", "-b", server.url, "-t", 16, "-n", 2, "-r", 3, "--out", run
        assert cli(*command).exit_code == 2
        assert cli(*command, "--resume").exit_code == 0
    assert read_json_lines(run)[:4] == stored_episodes and len(server.requests) == 127
    assert {action for episode in read_json_lines(run)[4:] for action in episode["actions"]} == {
        "right",
        None,
    }
    assert replay_run(run).summary == read_summary(run)


def test_stored_run_resumes_on_its_original_split(tmp_path):
    run = shutil.copytree(EARLIER_SPLIT_RUN, tmp_path / "run")
    stored = json.loads((run / "run.json").read_text())
    name, conditions = stored["suite"]["name"], stored["conditions"]
    assert conditions["suite_digest"] != fairgrid.load_suite(name).digest
    options = {"tasks": stored["tasks"] + 1, "rollouts": stored["rollouts"], "seed": conditions["seed"]}
    summary = fairgrid.run_eval(name, policy=conditions["policy"], out=run, resume=True, **options)
    assert summary["complete"] and summary["suite_digest"] == conditions["suite_digest"]
