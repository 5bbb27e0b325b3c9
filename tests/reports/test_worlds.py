"""Reports on worlds with no solver, and on suites whose tasks differ in budget and in what is proved."""

import json

import numpy as np
import pytest

import fairgrid


def report_episodes(directory, suite, episodes):
    lines = (json.dumps({"task_id": task.task_id, "actions": actions}) for task, actions in episodes)
    (directory / "episodes.jsonl").write_text("\n".join(lines))
    return fairgrid.report_runs(directory / "episodes.jsonl", suite=suite, html=directory / "page.html")[
        "runs"
    ][0]


@pytest.mark.needs("mujoco")
def test_intervals_stay_possible_without_a_solver(tmp_path):
    suite = fairgrid.load_suite("memory-maze-9x9")
    first, second = list(suite["validation"])[:2]
    with fairgrid.make(suite, observation="target") as env:
        env.reset(options={"task_id": first.task_id})
        actions, reward = [], 0
        while not reward:
            actions.append(suite.world.plan(env.get_state()))
            reward = env.step(actions[-1])[1]
    run = report_episodes(tmp_path, suite, [(first, actions), (second, ["noop"])])
    estimates = run["estimates"]
    assert (estimates["reward"]["mean"], estimates["reward"]["low"], estimates["share_of_human"]["low"]) == (
        0.5,
        0,
        0,
    )
    assert 1 <= estimates["steps"]["low"] < estimates["steps"]["high"] <= 1000
    assert "regret" not in estimates and run["optimal_reward"] is None


def test_regret_is_by_level_and_only_where_the_optimum_is_proved(tmp_path):
    suite = fairgrid.load_suite("babyai")
    tasks = sorted(suite["validation"], key=lambda task: task.metadata["best_length"])
    near = [
        next(task for task in tasks if task.metadata["level"] == level) for level in ("GoToLocal", "GoTo")
    ]
    unproved = next(task for task in tasks if not task.exact)
    solutions, names = suite.reference_solutions(), suite.world.actions
    delayed_wins = [
        (task, [None] * 3 + [names[step] for step in solutions[task.task_id]]) for task in (*near, unproved)
    ]
    run = report_episodes(tmp_path, suite, delayed_wins)

    regrets = {task.metadata["level"]: 3 * 0.9 / task.initial_state["max_steps"] for task in near}
    assert len(set(regrets.values())) == 2 and (run["success_rate"], run["unproved_tasks"]) == (1, 1)
    assert run["estimates"]["regret"]["mean"] == pytest.approx(np.mean(list(regrets.values())))
    assert run["estimates"]["steps_over_optimal"]["mean"] == 3
    levels = {
        row["value"]: row["regret"]["mean"]
        for row in run["strata"]
        if row["by"] == "level" and "regret" in row
    }
    assert levels == pytest.approx(regrets)
    lower, upper = run["optimal_reward_range"]
    assert run["optimal_reward"] is None and run["mean_reward"] < lower < upper
    assert run["strata"][-1]["value"] == "not proved" and "regret" not in run["strata"][-1]
