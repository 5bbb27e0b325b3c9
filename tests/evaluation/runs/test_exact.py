import functools
import json
import random
from pathlib import Path

import numpy as np
import pytest

import fairgrid
from evaluation.runs.chat_server import ChatServer, make_completion
from evaluation.runs.run_helpers import read_json_lines, read_summary
from fairgrid import Batched, Prompting, run_eval
from fairgrid.errors import CheckError, InputError, LimitError
from fairgrid.evaluation.runs.log import read_probabilities
from fairgrid.evaluation.runs.replay import replay_run
from fairgrid.oracle.reach import state_key
from fairgrid.user_code import load_object


@functools.cache
def derive_weights(text):
    return np.array([random.Random(text + str(column)).random() for column in range(6)])


def get_random_distribution(prompt):
    """Return a different action distribution for each prompt."""
    weights = derive_weights(prompt.text)
    return dict(zip((*prompt.actions, None), weights / weights.sum(), strict=True))


def test_full_support_policy_over_the_state_limit_is_rejected_before_any_request(tmp_path, monkeypatch):
    states = run_eval(policy="epsilon:0.1", exact=True, tasks=3, out=tmp_path / "fits")["states"]
    monkeypatch.setattr("fairgrid.oracle.reach.MAX_STATES", states)  # terminal states count too
    with pytest.raises(LimitError, match="take fewer tasks"):
        run_eval(policy="epsilon:0.1", exact=True, tasks=3, out=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    assert run_eval(policy="oracle", exact=True, tasks=3, out=tmp_path / "greedy")["success_rate"] == 1


def test_exact_scores_are_the_means_of_sampled_rollouts(tmp_path):
    careful_policy = load_object(f"{Path(__file__).parents[3]}/examples/text_policy.py:careful")[0]

    @functools.cache
    def mix_policies(prompt):
        optimal_action = fairgrid.parse_action(careful_policy(prompt))
        return {
            name: 0.65 * probability + 0.35 * (name == optimal_action)
            for name, probability in get_random_distribution(prompt).items()
        }

    options = {"policy": mix_policies, "tasks": 1, "prompting": Prompting(text_only=True, stateless=True)}
    run_eval(**options, exact=True, out=tmp_path / "exact")
    run_eval(**options, rollouts=400, out=tmp_path / "sampled")
    (score,) = read_json_lines(tmp_path / "exact", "scores.jsonl")
    rollouts = replay_run(tmp_path / "sampled").results[0].rollouts
    names = "success", "reward", "steps", "invalid"
    sampled = {name: [getattr(each.episode, name) for each in rollouts] for name in names}
    sampled["door"] = ["door" in each.reached for each in rollouts]
    for name, values in sampled.items():
        expected = (score | score["reached"])[name]
        assert np.mean(values) == pytest.approx(expected, abs=3.5 * np.std(values) / 20 + 0.003), name
    assert 0.1 < score["success"] < 0.9


@pytest.mark.parametrize(("suite", "policy"), [("doorkey-8x8", "epsilon:0.4"), ("robocourier", "random")])
def test_exact_rewards_are_the_oracles_values(tmp_path, suite, policy):
    run_eval(suite, policy=policy, exact=True, tasks=2, out=tmp_path)
    oracle = fairgrid.Oracle(suite)
    for score in read_json_lines(tmp_path, "scores.jsonl"):
        start = oracle.suite.task(score["task_id"]).initial_state
        assert score["reward"] == pytest.approx(oracle.value(start, policy=policy), rel=1e-9)


def test_greedy_policy_matches_its_sampled_score_with_few_requests(tmp_path):
    sampled_summary = run_eval(policy="oracle", tasks=20, out=tmp_path / "played")
    exact = run_eval(policy="oracle", tasks=20, exact=True, out=tmp_path / "exact")
    for name in ("success_rate", "mean_reward", "mean_steps", "invalid_rate"):
        assert exact[name] == pytest.approx(sampled_summary[name])
    assert exact["states"] <= sampled_summary["turns"]
    run = replay_run(tmp_path / "exact")
    for episode in read_json_lines(tmp_path / "played"):
        assert run.build_greedy_episode(episode["task_id"]).episode.actions == episode["actions"]


def test_each_validation_state_is_queried_once(doorkey, tmp_path):
    prompt_texts = []

    def policy(prompts):
        prompt_texts.extend(prompt.text for prompt in prompts)
        return [dict.fromkeys(prompt.actions, 0.2) for prompt in prompts]

    summary = run_eval(policy=Batched(policy, 256), exact=True, out=tmp_path)
    assert len(prompt_texts) == summary["states"] <= 16_960 and summary["episodes"] == 256
    assert not any("Actions left" in text or "Last actions" in text for text in prompt_texts)
    start = doorkey["validation"][0].initial_state
    assert read_probabilities(tmp_path)[state_key(doorkey.world, start)] == pytest.approx([0.2] * 5 + [0])


def test_exact_run_resumes_without_repeating_requests(tmp_path):
    prompt_texts = []

    def policy(prompt):
        if len(prompt_texts) == limit:
            raise ConnectionError
        prompt_texts.append(prompt.text)
        return get_random_distribution(prompt)

    options, limit = {"exact": True, "tasks": 2, "text_only": True}, 50
    with pytest.raises(fairgrid.IncompleteRunError) as raised:
        run_eval(policy=policy, **options, out=tmp_path / "run")
    assert (raised.value.summary["states"], raised.value.summary["success_rate"]) == (50, None)
    assert not replay_run(tmp_path / "run").summary["complete"]
    limit = None
    resumed = run_eval(policy=policy, **options, out=tmp_path / "run", resume=True)
    assert len(prompt_texts) == len(set(prompt_texts)) == resumed["states"]
    run_eval(policy=policy, **options, out=tmp_path / "whole")
    assert replay_run(tmp_path / "run").summary == read_summary(tmp_path / "whole")


@pytest.mark.parametrize(
    ("name", "old", "new", "expected_message"),
    [
        ("answers.jsonl", '"reply":"left"', '"reply":"right"', r"answers\.jsonl:1: probabilities"),
        ("scores.jsonl", '"success":0.0', '"success":1.0', r"scores\.jsonl:1: success"),
        ("summary.json", '"success_rate": 0.0', '"success_rate": 0.5', "success_rate"),
    ],
)
def test_an_edited_exact_run_does_not_replay(tmp_path, name, old, new, expected_message):
    assert run_eval(policy=lambda prompt: "left", exact=True, tasks=1, out=tmp_path)["states"] == 4
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
    with pytest.raises(CheckError, match=expected_message):
        replay_run(tmp_path)


def test_a_models_text_is_exact_only_at_temperature_zero(cli, tmp_path):
    with ChatServer(lambda request_index, body: make_completion("The key is yellow.")) as server:
        command = "eval", "-m", "m", "-b", server.url, "-n", 3, "--exact", "--out", tmp_path
        assert "add --choose, or give -T 0" in cli(*command, "-T", 0.7).stderr and not server.requests
        result = cli(*command, "--json")
    assert [request["body"]["temperature"] for request in server.requests] == [0] * (16 + 2 + 2)
    summary = json.loads(result.stdout)
    assert (summary["success_rate"], summary["invalid_rate"], summary["invalid_causes"]) == (
        0,
        1,
        {"no_action": 3},
    )
    state_count = run_eval(policy="random", exact=True, tasks=3, out=tmp_path / "every")["states"]
    assert (
        f"may take up to {16 + 2 * (state_count - 1):,} requests" in result.stderr
        and "The key is yellow." in result.stderr
    )


def test_log_probabilities_score_a_model_exactly(cli, tmp_path):
    top_logprobs = [
        {"token": name, "logprob": -2} for name in ("left", "right", "forward", "pick", "toggle", "I")
    ]
    choice = {
        "message": {"content": "left"},
        "logprobs": {"content": [top_logprobs[0] | {"top_logprobs": top_logprobs}]},
    }
    with ChatServer(lambda request_index, body: (200, json.dumps({"choices": [choice]}))) as server:
        cli("eval", "-m", "m", "-b", server.url, "-n", 1, "--exact", "--choose", "--out", tmp_path / "model")
    uniform = run_eval(policy="random", exact=True, tasks=1, out=tmp_path / "uniform")
    assert read_summary(tmp_path / "model")["mean_reward"] == pytest.approx(uniform["mean_reward"])
    assert "<action>" not in server.requests[0]["body"]["messages"][0]["content"]


def test_a_function_that_samples_its_text_is_refused(cli, tmp_path):
    example = f"{Path(__file__).parents[3]}/examples/text_policy.py"
    command = "eval", "--text-only", "-n", 16, "--exact", "--policy"
    result = cli(*command, f"{example}:careless", "--out", tmp_path / "careless")
    assert result.exit_code == 2 and "the policy samples" in result.stderr
    assert not result.stdout and not (tmp_path / "careless" / "scores.jsonl").exists()
    assert cli(*command, f"{example}:careful", "--out", tmp_path / "careful").exit_code == 0
    assert read_summary(tmp_path / "careful")["success_rate"] == 1


def test_a_function_that_samples_a_one_hot_distribution_is_refused(tmp_path):
    generator = random.Random(0)
    with pytest.raises(InputError, match="the policy samples"):
        run_eval(
            policy=lambda prompt: {generator.choice(prompt.actions): 1}, exact=True, tasks=1, out=tmp_path
        )


def test_an_endpoint_that_ignores_temperature_zero_is_refused(cli, tmp_path):
    with ChatServer(
        lambda request_index, body: make_completion("left" if request_index % 5 < 4 else "right")
    ) as server:
        result = cli("eval", "-m", "m", "-b", server.url, "-n", 1, "--exact", "--out", tmp_path)
    assert result.exit_code == 2 and "equal prompts gave left and then right" in result.stderr


def test_varying_text_with_a_constant_action_is_scored(tmp_path):
    result = run_eval(
        policy=lambda prompt: f"<think>{prompt.episode}</think>left", exact=True, tasks=1, out=tmp_path
    )
    assert (result["complete"], result["states"]) == (True, 4)
