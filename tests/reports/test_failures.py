"""Failure analysis, against scripted episodes, a naive implementation and sampled episodes."""

import csv
import io
import json
from collections import Counter

import numpy as np
import pytest

import fairgrid
from fairgrid.oracle import causes
from fairgrid.oracle.episode_failures import EpisodeAnalysis
from fairgrid.oracle.policy_failures import PolicyAnalysis
from fairgrid.oracle.reach import compute_exact_scores
from fairgrid.worlds.base import start_task

WASTED_TYPES = ("invalid_reply", "no_op", "cycle", "detour")


def write_episodes(path, episodes):
    path.write_text(
        "".join(json.dumps({"task_id": task, "actions": actions}) + "\n" for task, actions in episodes)
    )
    return path


def report_run(path, **options):
    return fairgrid.report_runs(path, **options)["runs"][0]


def get_regret_cells(failures):
    regret = failures["regret"]
    by_action = {(row["optimal_action"], row["chosen_action"]): row["regret"] for row in regret["by_action"]}
    return by_action | {row["milestone"]: row["regret"] for row in regret["by_milestone"]}


def analyze_naively(oracle, task, actions, regret):
    """Return the cause, milestone and decisive step from one query per state, and add to `regret`."""
    world, state = oracle.world, task.initial_state
    simulator = world.make_simulator([state], 1, world.spec.cheapest_observation)
    start_task(simulator, 0)
    names, visited, wasted = ("start", *world.spec.milestones), [state | {"step_count": 0}], Counter()
    milestone, decisive_step = max(["start", *world.scorer.get_milestones(state)], key=names.index), None
    for step, action in enumerate(actions, 1):
        advantage, optimal_actions = oracle.advantage(state, action), oracle.optimal_actions(state)
        regret[milestone] -= advantage
        for optimal in optimal_actions:
            regret[optimal, action or "invalid_reply"] -= advantage / len(optimal_actions)
        simulator.step_one((*world.actions, None).index(action))
        state = simulator.get_state(0)
        untimed = state | {"step_count": 0}
        before, after = oracle.distance(visited[-1]), oracle.distance(untimed)
        if after is not None and after >= before:
            matches = action is None, untimed == visited[-1], untimed in visited, True
            wasted[WASTED_TYPES[matches.index(True)]] += 1
        if not decisive_step and (after is None or step + after > state["max_steps"]):
            decisive_step = step
        visited.append(untimed)
        milestone = max([milestone, *world.scorer.get_milestones(state)], key=names.index)
    return (
        "irreversible" if after is None else max(WASTED_TYPES, key=wasted.__getitem__),
        milestone,
        decisive_step,
    )


@pytest.mark.parametrize("suite", ["doorkey-8x8", "lava-crossing", "robocourier"])
def test_losses_and_regret_match_a_naive_implementation(suite, tmp_path):
    oracle = fairgrid.Oracle(suite)
    task_ids = sorted(oracle.suite["validation"].task_ids)[:2]
    rows = [row for policy in ("uniform", "epsilon:0.7") for row in oracle.sample(policy, task_ids, 2).rows()]
    episodes = sorted(((row["task_id"], row["actions"]) for row in rows), key=lambda episode: episode[0])
    run = report_run(write_episodes(tmp_path / "episodes.jsonl", episodes), suite=suite)
    regret, candidates = Counter(), oracle.suite.candidates
    results = [
        (task, *analyze_naively(oracle, candidates[candidates.get_index(task)], actions, regret))
        for task, actions in episodes
    ]
    keys, failures = ("task_id", "cause", "milestone", "decisive_step"), run["failures"]
    assert failures["losses"]
    assert [tuple(map(loss.get, keys)) for loss in failures["losses"]] == [row for row in results if row[-1]]
    expected_regret = {key: total / len(episodes) for key, total in regret.items() if total}
    assert get_regret_cells(failures) == pytest.approx(expected_regret)
    for split in "by_milestone", "by_action":
        total = sum(row["regret"] for row in failures["regret"][split])
        assert total == pytest.approx(run["optimal_reward"] - run["estimates"]["reward"]["mean"], abs=1e-12)


def test_scripted_episodes_get_their_cause_milestone_and_decisive_step(solutions, tmp_path):
    task, solution = solutions[0]
    to_key = solution[: solution.index("pickup") + 1]
    padded = [[None] * 64, to_key + ["pickup"] * 64, solution[:-1] + ["left", "right"] * 32]
    episodes = [(task, actions[:64]) for actions in (*padded, to_key, solution)]
    run = report_run(write_episodes(tmp_path / "episodes.jsonl", episodes), suite="doorkey-8x8")
    losses, slack = run["failures"]["losses"], 64 - len(solution)
    assert [(loss["rollout"], loss["cause"], loss["milestone"]) for loss in losses] == [
        (0, "invalid_reply", "start"),
        (1, "no_op", "key"),
        (2, "cycle", "door"),
        (3, "unfinished", "key"),
    ]
    assert [loss["decisive_step"] for loss in losses[:2]] == [slack + 1, len(to_key) + slack + 1]
    assert losses[3]["decisive_step"] is None
    assert run["failures"]["regret"]["total"] == pytest.approx(run["estimates"]["regret"]["mean"])


def test_a_path_through_new_states_is_a_detour():

    nodes, zeros = np.arange(5), np.zeros(4, int)
    steps = causes.Transitions(zeros, nodes[:-1], nodes[1:], zeros > 0, nodes[:-1])
    distance = np.array([2, 1, 2, 3, 4])
    assert causes.classify_episodes(steps, 1, distance).tolist() == [causes.DETOUR]
    assert causes.find_decisive_steps(steps, 1, distance, 4).tolist() == [3]


@pytest.mark.parametrize(
    ("suite", "policy"), [("doorkey-8x8", "epsilon:0.65"), ("lava-crossing", "epsilon:0.5")]
)
def test_an_exact_run_matches_many_sampled_episodes(suite, policy, tmp_path):

    oracle, rollouts = fairgrid.Oracle(suite), 1500
    world, epsilon = oracle.world, float(policy.partition(":")[2])

    def get_probabilities(state):
        optimal = oracle.optimal_actions(state | {"step_count": 0})
        return [
            epsilon / len(world.actions) + (1 - epsilon) * (name in optimal) / len(optimal)
            for name in world.actions
        ]

    task_ids = oracle.suite["validation"].task_ids[:2]
    tasks = list(map(oracle.suite.candidates.get_index, task_ids))
    table = {}

    def query_policy(keys, states, _):
        table.update(zip(keys, ([*get_probabilities(state), 0.0] for state in states), strict=True))
        return [table[key] for key in keys]

    compute_exact_scores(world, [oracle.suite.candidates[task].initial_state for task in tasks], query_policy)
    exact = PolicyAnalysis(oracle, tasks, table)
    episodes = oracle.sample(get_probabilities, task_ids, rollouts)
    successes = oracle.label_all(episodes).success
    sampled = EpisodeAnalysis(episodes, successes, np.zeros(len(episodes), int), oracle)
    cause_counts = [
        np.bincount([loss.cause for loss in losses], [loss.probability for loss in losses], 7)
        for losses in (exact.losses, sampled.losses)
    ]
    assert 0.2 < cause_counts[0].sum() < 1.9
    assert cause_counts[0] == pytest.approx(cause_counts[1] / rollouts, abs=0.07)
    assert exact.losses_by_milestone.sum() == pytest.approx(cause_counts[0].sum())
    assert exact.regret.sum(0) == pytest.approx(sampled.regret.sum(0) / rollouts, abs=0.04)
    step_total = sum(loss.decisive_step for loss in sampled.losses) / rollouts
    assert exact.decisive_step_total == pytest.approx(step_total, rel=0.08)


def test_the_report_of_an_exact_run_agrees_with_its_scores_and_with_a_sampled_run(tmp_path):
    fairgrid.run_eval(policy="random", tasks=2, exact=True, out=tmp_path / "exact")
    rows = (
        fairgrid.Oracle()
        .sample(
            "uniform",
            [
                row["task_id"]
                for row in map(json.loads, (tmp_path / "exact/scores.jsonl").read_text().splitlines())
            ],
            200,
        )
        .rows()
    )
    path = write_episodes(tmp_path / "episodes.jsonl", ((row["task_id"], row["actions"]) for row in rows))
    run, sampled = report_run(tmp_path / "exact"), report_run(path, suite="doorkey-8x8")["failures"]
    failures = run["failures"]
    assert failures["lost"] == pytest.approx(2 * (1 - run["estimates"]["success"]["mean"]))
    assert failures["regret"]["total"] == pytest.approx(run["estimates"]["regret"]["mean"], abs=1e-12)
    assert failures["milestones"]["start"] == pytest.approx(2 * (1 - run["funnel"][0]["mean"]))
    assert get_regret_cells(failures)["key"] == pytest.approx(get_regret_cells(sampled)["key"], abs=0.06)
    assert failures["is_estimated"]


def test_a_deterministic_exact_run_equals_its_episodes(cli, tmp_path):
    for name, exact in ("exact", True), ("sampled", False):
        fairgrid.run_eval(policy=lambda prompt: "left", tasks=2, exact=exact, out=tmp_path / name)
    exact, sampled = (report_run(tmp_path / name)["failures"] for name in ("exact", "sampled"))
    assert exact["greedy_losses"] == sampled["losses"]
    assert (exact["causes"], exact["regret"]) == (sampled["causes"], sampled["regret"])
    rows = csv.DictReader(
        io.StringIO(cli("report", tmp_path / "sampled", "--table", "failures", "--format", "csv").stdout)
    )
    assert [(row["run"], row["cause"], row["episodes"]) for row in rows] == [("sampled", "cycle", "2")]
    assert "why 2 of 2 episodes were lost" in cli("report", tmp_path / "sampled").stdout


def test_a_world_without_a_solver_gets_the_causes_that_need_none(solutions, tmp_path, monkeypatch):
    monkeypatch.setattr("fairgrid.reports.report.make_oracle", lambda suite: None)
    task, solution = solutions[0]
    episodes = [(task, [None] * 64), (task, ["left"] * 64), (task, solution)]
    failures = report_run(write_episodes(tmp_path / "episodes.jsonl", episodes), suite="doorkey-8x8")[
        "failures"
    ]
    assert [(loss["cause"], loss["decisive_step"]) for loss in failures["losses"]] == [
        ("invalid_reply", None),
        ("cycle", None),
    ]
    assert failures["regret"] is None
    assert "no solver" in failures["notes"][0]


def test_factor_drops_are_paired_with_the_base_tasks_that_were_played(tmp_path):
    oracle = fairgrid.Oracle("doorkey-8x8-shifts")
    tasks = {
        (task.metadata["base_task_id"], task.metadata["factor"]): task for task in oracle.suite["validation"]
    }
    first, second, third = sorted({base for base, _ in tasks})[:3]
    wins = {
        (first, "none"): 1,
        (first, "color"): 0,
        (second, "none"): 0,
        (second, "color"): 0,
        (third, "color"): 1,
    }
    episodes = [
        (tasks[key].task_id, oracle.solution(tasks[key].initial_state) if won else [None] * 64)
        for key, won in wins.items()
    ]
    path = write_episodes(tmp_path / "episodes.jsonl", episodes)
    base, color = fairgrid.report_rows(path, table="factors", suite="doorkey-8x8-shifts")
    assert (base["factor"], base["success"], base["drop"]) == ("none", 0.5, None)
    assert (color["tasks"], color["pairs"], color["success"], color["drop"]) == (
        3,
        2,
        pytest.approx(1 / 3),
        0.5,
    )
    assert color["drop_low"] < 0 < 0.5 < color["drop_high"]


def test_a_gap_across_reward_scales_has_no_reward_and_empty_tables_give_a_reason(cli, tmp_path):
    paths = [tmp_path / suite for suite in ("doorkey-8x8", "robocourier")]
    for path in paths:
        fairgrid.run_eval(path.name, policy="oracle", tasks=2, labels={"method": "oracle"}, out=path)
    (gap,) = fairgrid.report_runs(*paths)["gaps"]
    assert (gap["success"]["mean"], "reward" in gap) == (0, False)
    assert "share no task" in cli("report", *paths, "--table", "comparisons").stderr
    result = cli("report", paths[0], "--table", "failures", "--format", "csv")
    assert (result.exit_code, result.stdout) == (0, "run,cause,episodes\n")


def test_a_world_that_needs_search_is_analyzed_only_on_request(tmp_path):
    suite = fairgrid.load_suite("babyai")
    task = next(task for task in suite["validation"] if task.metadata["level"] == "GoToLocal")
    budget = task.initial_state["max_steps"]
    path = write_episodes(tmp_path / "episodes.jsonl", [(task.task_id, [None] * budget)])
    assert "--table failures" in report_run(path, suite=suite)["no_failures_reason"]
    (loss,) = fairgrid.report_rows(path, table="losses", suite=suite)
    assert (loss["cause"], loss["decisive_step"]) == (
        "invalid_reply",
        budget - task.metadata["shortest_length"] + 1,
    )


def test_a_run_on_chosen_tasks_is_not_pooled_with_the_split(solutions, tmp_path):
    fairgrid.run_eval(policy="oracle", tasks=2, labels={"seed": 0}, out=tmp_path / "split")
    summary = fairgrid.run_eval(
        policy="oracle", task_ids=[solutions[0][0]], labels={"seed": 1}, out=tmp_path / "chosen"
    )
    report = fairgrid.report_runs(tmp_path / "split", tmp_path / "chosen")
    assert [method["seeds"] for method in report["methods"]] == [1, 1]
    assert "1 selected validation task" in report["runs"][1]["setting"]
    assert fairgrid.flat_metrics(summary)["selected/success"] == 1
