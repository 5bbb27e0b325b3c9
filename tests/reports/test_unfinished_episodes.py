"""Trajectory files whose episodes stop before the environment ends them."""

import json

import pytest

import fairgrid


def test_stopping_early_scores_no_higher_than_playing_on(tmp_path):
    suite = fairgrid.build_suite(
        tmp_path,
        "robocourier",
        {"grid_size": 3, "battery_max": 20},
        seeds=range(9),
        validation=1,
        workers=1,
        max_steps=9,
    )
    episodes = [{"task_id": suite["train"].task_ids[0], "actions": [None] * count} for count in (2, 9)]
    stopped, finished = (fairgrid.flat_metrics([episode], suite)["reward"] for episode in episodes)
    assert stopped == pytest.approx(finished) and finished < 0

    returns = []

    def record_returns(rollouts):
        returns.extend([rollouts.rewards[:2].sum(), rollouts.rewards[2:].sum()])
        return rollouts.rewards

    fairgrid.grade_credit(episodes, suite, methods={"record": record_returns})
    assert returns == pytest.approx([finished, finished])


def test_engine_option_selects_the_engine_of_a_trajectory_file(cli, tmp_path):
    suite = fairgrid.load_suite("memory-maze-9x9", engine="fast")
    path = tmp_path / "episodes.jsonl"
    path.write_text(json.dumps({"task_id": suite["validation"].task_ids[0], "actions": ["forward"]}))
    result = cli("report", path, "--suite", "memory-maze-9x9", "--engine", "fast", "--json")
    assert json.loads(result.stdout)["runs"][0]["suite_digest"] == suite.digest
    assert "requires --suite" in cli("report", path, "--engine", "fast").stderr
