import dataclasses
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import fairgrid
from fairgrid.credit.grading import grade_credit
from fairgrid.credit.methods import CONTROLS
from fairgrid.credit.scores import RankedValues, StepScorer
from fairgrid.errors import InputError

POLICY = "epsilon:0.5"


@pytest.fixture(scope="module")
def oracle(doorkey):
    return fairgrid.Oracle(doorkey)


@pytest.fixture(scope="module")
def episodes(oracle):
    return oracle.sample(POLICY, oracle.suite["validation"].task_ids[:12], rollouts=4)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(("key", "policy"), [("policy", POLICY), ("optimal", None)])
def test_the_exact_advantage_scores_perfectly_despite_rounding(oracle, episodes, key, policy):
    exact = oracle.label_all(episodes, policy=policy).advantage
    noisy = exact + np.random.default_rng(0).normal(scale=1e-16, size=len(exact))
    perfect, opposite, shifted = (
        grade_credit(episodes.with_credit(credit)).targets[key].methods["yours"]
        for credit in (noisy, -exact, exact + 0.25)
    )
    assert perfect.sign_agreement.mean == 1 and perfect.rank_correlation.mean == pytest.approx(1, abs=1e-12)
    assert opposite.rank_correlation.mean == pytest.approx(-1)
    assert shifted.bias.mean == pytest.approx(0.25)


def test_scores_equal_a_naive_computation(oracle, episodes):
    labels = oracle.label_all(episodes)
    credit = np.round(labels.advantage * 50 + np.random.default_rng(0).normal(size=len(labels.value)))
    grade = grade_credit(episodes.with_credit(credit)).targets["optimal"]
    scores, winnable = grade.methods["yours"], labels.value > 0
    assert grade.signed_steps == winnable.sum() < len(winnable)
    assert scores.sign_agreement.mean == pytest.approx(
        ((credit < 0) == (labels.advantage < 0))[winnable].mean()
    )
    assert scores.rank_correlation.mean == pytest.approx(
        stats.spearmanr(credit, labels.advantage.round(9))[0]
    )
    assert scores.bias.mean == pytest.approx((credit - labels.advantage).mean())
    assert scores.zero_credit == (credit == 0).mean()
    constant = grade_credit(episodes.with_credit(np.ones(len(credit)))).targets["optimal"].methods["yours"]
    assert constant.sign_agreement.mean == pytest.approx(grade.constant_agreement)
    assert constant.rank_correlation is None


def test_intervals_cover_the_truth_when_steps_come_in_clusters():
    rng = np.random.default_rng(0)

    def sample_scores(count):
        clusters = np.arange(count).repeat(rng.integers(5, 40, count))
        target = np.round(rng.normal(size=count)[clusters] + rng.normal(size=len(clusters)))
        credit = target + rng.normal(size=count)[clusters] + rng.normal(size=len(clusters)) / 2
        labels = SimpleNamespace(advantage=target, decisive=np.ones(len(target), bool))
        return StepScorer(labels, clusters).score(RankedValues(credit))[:3]

    expected_scores, samples = sample_scores(40_000), [sample_scores(80) for _ in range(400)]
    for expected, estimates in zip(expected_scores, zip(*samples, strict=True), strict=True):
        assert 0.91 <= np.mean([low <= expected.mean <= high for _, low, high in estimates]) <= 0.99


def test_groups(episodes):
    rows = list(episodes.rows())
    assert grade_credit(rows).summary()["groups"] == {"count": 12, "smallest": 4, "largest": 4}
    assert grade_credit(rows, group_size=3).summary()["groups"] == {"count": 24, "smallest": 1, "largest": 3}
    named = [row | {"group": "ab"[index // 2 % 2]} for index, row in enumerate(rows)]
    assert grade_credit(named).summary() == grade_credit(rows, group_size=2).summary()
    assert grade_credit(rows, group_size=1).targets["optimal"].methods == {}
    with pytest.raises(InputError, match=r"baseline must be one of 'grpo', .* got 'ppo'"):
        grade_credit(rows, baselines=["ppo"])


def test_the_command_names_its_targets(cli, oracle, episodes, tmp_path):
    exact = oracle.label_all(episodes, 0.9, POLICY)
    log = write_jsonl(tmp_path / "log.jsonl", episodes.with_credit(exact.advantage).rows())
    assert "Target: A*, the optimal advantage (γ = 1)" in cli("credit", log, "--step-scores").stdout
    assert cli("credit", log).stdout.startswith("Aim and noise need the policy")
    options = "--policy", POLICY, "--step-scores", "--gamma", 0.9, "--labels", tmp_path / "labels.jsonl"
    assert "Target: Aπ, the advantage under π = epsilon:0.5 (γ = 0.9)" in cli("credit", log, *options).stdout
    targets = json.loads(cli("credit", log, *options, "--json").stdout)["targets"]
    assert set(targets["policy"]["methods"]) == {*targets["optimal"]["methods"], *CONTROLS}
    assert set(targets["optimal"]["methods"]) == {"yours", "grpo", "rloo", "gigpo"}
    assert targets["policy"]["methods"]["yours"]["bias"]["mean"] == 0
    assert targets["optimal"]["methods"]["yours"]["bias"]["low"] > 0
    last = json.loads((tmp_path / "labels.jsonl").read_text().splitlines()[-1])
    assert (
        last["policy"]["q_value"] == exact[-1].q_value.tolist() and last["policy"]["target"] == exact.target
    )
    assert cli("credit", log, "--labels", log).exit_code == 2


def test_the_command_takes_a_policy_function(cli, episodes, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_policy.py").write_text(
        "def flat(state): return [0.2] * 5\ndef broken(state): return 1 / 0\n"
    )
    log = write_jsonl(tmp_path / "log.jsonl", list(episodes.rows())[:8])
    custom, uniform = (
        json.loads(cli("credit", log, "--policy", policy, "--json").stdout)["targets"]["policy"]
        for policy in (f"{tmp_path}/own_policy.py:flat", "Uniform")
    )
    assert custom["methods"]["rloo"]["bias"] == pytest.approx(uniform["methods"]["rloo"]["bias"])
    failed = cli("credit", log, "--policy", f"{tmp_path}/own_policy.py:broken")
    assert failed.exit_code == 2 and "broken raised ZeroDivisionError" in failed.stderr


def test_one_unfinished_episode_gives_no_intervals(cli, doorkey, tmp_path):
    row = {"task_id": doorkey["train"].task_ids[0], "actions": ["left", "left"], "credit": [1, -1]}
    output = cli("credit", write_jsonl(tmp_path / "log.jsonl", [row])).stdout
    assert "stop before their end" in output and "No baselines" in output


def test_suite_and_policy_are_inferred_from_a_run_directory(cli, tmp_path):
    suite = fairgrid.build_suite(tmp_path / "suite", "robocourier", seeds=range(20), validation=4, workers=1)
    run = tmp_path / "run"
    assert cli("eval", suite.directory, "--policy", "random", "-r", 4, "--out", run).exit_code == 0
    summary = json.loads(cli("credit", run, "--group-size", 2, "--json").stdout)
    assert summary["episodes"] == 16 and "π = uniform" in summary["targets"]["policy"]["target"]
    lines = (run / "episodes.jsonl").read_text().splitlines(keepends=True)
    (run / "episodes.jsonl").write_text("".join(sorted(lines, key=len)) + lines[0][:50])
    assert json.loads(cli("credit", run / "episodes.jsonl", "--group-size", 2, "--json").stdout) == summary
    assert "not the suite that was played" in cli("credit", run, "--suite", "doorkey-8x8").stderr


def test_command_prints_aim_first_and_rejects_impossible_episodes(cli, oracle, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_net.py").write_text(
        "import fairgrid\nflat = fairgrid.ArrayPolicy(lambda views: [[0.2] * 5] * len(views), 'view')\n"
    )
    log = write_jsonl(tmp_path / "log.jsonl", oracle.sample(POLICY, "validation", rollouts=2).rows())
    output = cli("credit", log, "--policy", POLICY, "--plot", tmp_path / "plot.svg").stdout
    assert output.startswith("Against the exact policy gradient") and "1.000 [1.000, 1.000]" in output
    assert "sign agreement" not in output and "--step-scores" in output
    assert (tmp_path / "plot.svg").read_text().startswith("<svg")
    rejected = cli("credit", log, "--policy", "epsilon:0.0")
    assert rejected.exit_code == 2 and f"{log}:1: action" in rejected.stderr and not rejected.stdout
    mismatched = cli("credit", log, "--policy", f"{tmp_path}/own_net.py:flat")
    assert mismatched.exit_code == 0 and "warning: the episodes do not look like" in mismatched.stderr


def test_an_exact_run_is_a_known_policy(cli, tmp_path):
    options = {"seeds": range(20), "validation": 3, "workers": 1, "max_steps": 8}
    suite = fairgrid.build_suite(
        tmp_path / "suite", "robocourier", {"grid_size": 3, "battery_max": 5}, **options
    )
    probabilities = {"up": 0.1, "down": 0.2, "left": 0.3, "right": 0.3, None: 0.1}
    run = {"policy": lambda prompt: probabilities, "text_only": True}
    fairgrid.run_eval(suite, exact=True, out=tmp_path / "exact", **run)
    fairgrid.run_eval(suite, rollouts=4, out=tmp_path / "sampled", **run)
    summary = json.loads(cli("credit", tmp_path / "exact", "--json").stdout)
    assert summary["tasks"] == 3 and summary["targets"]["policy"]["methods"]["rloo"]["aim"]["high"] > 0.99
    stored, direct = (
        grade_credit(tmp_path / "sampled", policy=policy).targets["policy"].labels.advantage
        for policy in (str(tmp_path / "exact"), lambda state: probabilities)
    )
    assert stored == pytest.approx(direct) and stored.any()
    assert (
        "only a run made with --exact"
        in cli("credit", tmp_path / "sampled", "--policy", tmp_path / "sampled").stderr
    )

    assert "fairgrid eval --exact" in cli("credit", tmp_path / "sampled").stdout
    stateless = {"policy": run["policy"], "prompting": fairgrid.Prompting(text_only=True, stateless=True)}
    fairgrid.run_eval(suite, out=tmp_path / "partial", **stateless)
    assert "An --exact run has them" in grade_credit(tmp_path / "partial").no_policy_target
    fairgrid.run_eval(suite, out=tmp_path / "greedy", **stateless | {"policy": lambda prompt: {"up": 1}})
    assert not grade_credit(tmp_path / "greedy").targets["policy"].labels.advantage.any()


def test_only_complete_runs_are_graded_and_only_against_computable_targets(tmp_path):
    suite = fairgrid.build_suite(tmp_path / "s", "MiniGrid-KeyCorridorS6R3-v0", seeds=range(4), max_steps=90)
    fairgrid.run_eval(suite, policy="random", rollouts=2, out=tmp_path / "run")
    summary = fairgrid.grade_credit(tmp_path / "run").summary()
    assert list(summary["targets"]) == ["optimal"] and "too many states" in summary["no_policy_target"]

    log = tmp_path / "run/episodes.jsonl"
    first, _ = log.read_text().splitlines(keepends=True)
    for lines, message in ((first * 2, "already at"), (first, "1 of its 2 episodes")):
        log.write_text(lines)
        with pytest.raises(InputError, match=message):
            fairgrid.grade_credit(tmp_path / "run")


def test_intervals_treat_a_held_out_layout_as_one_observation():
    episodes = fairgrid.Oracle("doorkey-8x8-layouts").sample("epsilon:0.5", "validation", rollouts=2)
    summary = fairgrid.grade_credit(episodes).summary()
    agreement = summary["targets"]["policy"]["methods"]["grpo"]["sign_agreement"]
    assert summary["cluster_unit"] == "layout" and agreement["high"] - agreement["low"] > 0.2


def test_groups_written_as_floats_are_the_same_groups(doorkey):
    rows = [
        {"task_id": doorkey["train"].task_ids[0], "actions": ["left"], "group": group} for group in (3, 3.0)
    ]
    assert fairgrid.load_trajectories(rows).groups.tolist() == [0, 0]


def test_inconsistent_trajectories_are_rejected(doorkey):
    oracle = fairgrid.Oracle(doorkey)
    episodes = oracle.sample("uniform", doorkey["train"].task_ids[:2])
    for actions in (episodes.actions[:10], episodes.actions + 200):
        with pytest.raises(InputError, match="the trajectories"):
            oracle.label_all(dataclasses.replace(episodes, actions=actions))
    with pytest.raises(InputError, match="pass the limit"):
        oracle.sample("uniform", rollouts=10**6)
