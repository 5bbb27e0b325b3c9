import json
import random
from collections import Counter, defaultdict

import pytest

import fairgrid
from evaluation.runs.run_helpers import read_episodes_by_job, read_json_lines, read_summary
from fairgrid import Batched, IncompleteRunError, Prompting, run_eval
from fairgrid.evaluation.runs.replay import replay_run


def choose_random_reply(prompt):
    return random.Random(prompt.text.encode() + prompt.png).choice([*prompt.actions, "hm"])


def test_batches_are_full_and_change_no_episode(tmp_path):
    sizes = []

    def answer_batch(iter_prompts):
        sizes.append(len({prompt.episode for prompt in iter_prompts}))
        return map(choose_random_reply, iter_prompts)

    run_eval(policy=choose_random_reply, tasks=3, rollouts=2, out=tmp_path / "one")
    run_eval(policy=Batched(answer_batch, size=4), tasks=3, rollouts=2, out=tmp_path / "many")
    run_eval(
        policy=Batched(answer_batch, size=2), tasks=3, rollouts=2, concurrency=3, out=tmp_path / "threads"
    )
    assert (
        read_episodes_by_job(tmp_path / "one")
        == read_episodes_by_job(tmp_path / "many")
        == read_episodes_by_job(tmp_path / "threads")
    )
    assert sizes[:128] == [4] * 64 + [2] * 64


@pytest.mark.parametrize(
    "prompting",
    [
        Prompting(),
        Prompting(history=2, shots=1, system_role=False, actions_per_reply=3),
        Prompting(text_only=True, system="Win.", tag="go"),
    ],
)
def test_every_prompt_is_reconstructed_from_the_log(tmp_path, prompting):
    prompts_by_episode = defaultdict(list)

    def policy(iter_prompts):
        for prompt in iter_prompts:
            prompts_by_episode[prompt.episode].append(prompt)
        return ["<action>left, forward</action>" if each.step % 3 else "forward" for each in iter_prompts]

    run_eval(policy=Batched(policy), prompting=prompting, tasks=2, out=tmp_path)
    run = replay_run(tmp_path)
    rebuilt = [list(run.iter_prompts(result.rollouts[0].episode)) for result in run.results]
    assert len(prompts_by_episode) == 2 and all(
        iter_prompts in rebuilt for iter_prompts in prompts_by_episode.values()
    )
    assert (run.settings.prompting, run.settings.conditions.policy_input) == (prompting, "own")
    assert run.settings.first_request == next(iter(prompts_by_episode.values()))[0].messages("transformers")


def test_turns_and_steps_are_logged_separately(tmp_path):
    def policy(prompt):
        return "?" if prompt.step == 0 else "<action>left, left, right, left</action>"

    summary = run_eval(policy=policy, prompting=Prompting(actions_per_reply=4), tasks=1, out=tmp_path)
    (episode,) = read_json_lines(tmp_path)
    assert (episode["turn_steps"], len(episode["replies"]), episode["steps"]) == ([1, *[4] * 15, 3], 17, 64)
    assert (summary["invalid_rate"], summary["invalid_causes"]) == (1 / 17, {"no_action": 1})
    assert replay_run(tmp_path).summary == read_summary(tmp_path)


def test_actions_are_sampled_from_probabilities_by_the_seed(tmp_path):
    def policy(prompt):
        return {"left": 0.6016, "right": 0.3008, None: 0.1001}  # as bfloat16 rounds them

    for name, seed in ("a", 0), ("b", 0), ("c", 1):
        run_eval(policy=policy, tasks=16, seed=seed, out=tmp_path / name)
    assert (
        read_json_lines(tmp_path / "a") == read_json_lines(tmp_path / "b") != read_json_lines(tmp_path / "c")
    )
    counts = Counter(action for episode in read_json_lines(tmp_path / "a") for action in episode["actions"])
    frequencies = {action: count / 1024 for action, count in counts.items()}
    assert frequencies == pytest.approx({"left": 0.6, "right": 0.3, None: 0.1}, abs=0.04)
    assert sum(read_json_lines(tmp_path / "a")[0]["probabilities"][0]) == pytest.approx(1)
    assert replay_run(tmp_path / "a").summary == read_summary(tmp_path / "a")


@pytest.mark.parametrize(
    ("answers", "expected_message"),
    [
        (["left"], "given 2 prompts and returned 1 answers"),
        ("up", "not a list of answers"),
        (None, "not a list of answers"),
        ([None, None], "returned None, not text"),
        ([{"left": 0.5}] * 2, "sum to 1"),
        ([{"left": 1.5, "right": -0.5}] * 2, "at least 0"),
        ([{"left": float("nan")}] * 2, "sum to 1"),
        ([{"left": "most"}] * 2, "not numbers"),
        ([{"jump": 1}] * 2, "'jump', which is not one of left, right"),
    ],
)
def test_malformed_batch_output_is_not_scored(tmp_path, answers, expected_message):
    with pytest.raises(IncompleteRunError, match=expected_message):
        run_eval(policy=Batched(lambda iter_prompts: answers), tasks=2, out=tmp_path)
    assert not read_json_lines(tmp_path)


def test_a_batched_policy_can_be_named(cli, tmp_path):
    (tmp_path / "named_batch.py").write_text(
        "import fairgrid\npolicy = fairgrid.Batched(lambda prompts: [prompts[0].actions[len(prompts)]] * 2)"
    )
    result = cli("eval", "-p", f"{tmp_path}/named_batch.py:policy", "-n", 2, "--out", tmp_path / "run")
    assert read_json_lines(tmp_path / "run")[0]["actions"] == ["forward"] * 64
    assert "may have built its own" in result.stdout


@pytest.mark.parametrize("size", [0, 1.5, "8"])
def test_batch_size_must_be_a_positive_integer(size):
    with pytest.raises(fairgrid.FairgridError, match="size"):
        Batched(print, size)


@pytest.mark.parametrize(("invalid_of_four", "expects_warning"), [(3, True), (1, False)])
def test_mostly_invalid_replies_cause_one_early_warning(tmp_path, capsys, invalid_of_four, expects_warning):
    stderr_outputs = []

    def policy(prompt):
        if prompt.step == 30:
            stderr_outputs.append(capsys.readouterr().err)
        return "The key\x1b is yellow." if prompt.step % 4 >= 4 - invalid_of_four else "left"

    run_eval(policy=policy, tasks=1, out=tmp_path)
    assert (
        "no_action" in stderr_outputs[0] and '"The key is yellow."' in stderr_outputs[0]
    ) == expects_warning
    assert "invalid" not in capsys.readouterr().err
    assert json.loads((tmp_path / "summary.json").read_text())["invalid_causes"] == {
        "no_action": 16 * invalid_of_four
    }
