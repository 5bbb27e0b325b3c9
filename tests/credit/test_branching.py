import pytest

import fairgrid
from fairgrid.errors import FairgridError, InputError

PROBABILITIES = {"up": 0.2, "down": 0.2, "left": 0.25, "right": 0.25, None: 0.1}


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    options = {"seeds": range(12), "validation": 1, "workers": 1, "max_steps": 6}
    arguments = {"grid_size": 3, "battery_max": 5}
    return fairgrid.build_suite(tmp_path_factory.mktemp("courier"), "robocourier", arguments, **options)


def save_dialogues(suite, replies, **prompting):
    dialogue = fairgrid.Dialogue(suite, "train", prompting=fairgrid.Prompting(text_only=True, **prompting))
    dialogue.reset(index=0)
    dialogues = [dialogue.branch()]
    for reply in replies:
        dialogue.step(reply)
        dialogues.append(dialogue.branch())
    return dialogues


def test_estimates_lie_within_their_errors_of_the_exact_values(suite):
    oracle, task = fairgrid.Oracle(suite), suite["train"][0]
    actions = oracle.solution(task.initial_state)
    dialogues = save_dialogues(suite, [f"<action>{action}</action>" for action in actions])
    policy = fairgrid.Batched(lambda prompts: [PROBABILITIES] * len(prompts))
    estimate = fairgrid.branch_advantages(dialogues, policy, 200, gamma=0.9)
    exact = oracle.label(task.task_id, actions, 0.9, lambda state: PROBABILITIES)
    assert (abs(estimate.advantages - exact.advantage) < 3.5 * estimate.advantage_errors).all()
    assert (abs(estimate.values[:-1] - exact.value) < 3.5 * estimate.value_errors[:-1]).all()
    assert estimate.advantage_errors.max() < abs(exact.advantage).max() / 4 and estimate.values[-1] == 0
    assert estimate.rollouts == 200 * len(actions) < estimate.requests
    assert [dialogue.steps for dialogue in dialogues] == list(range(len(actions) + 1))


def test_a_branch_keeps_its_history(suite):
    prompts = []
    dialogues = save_dialogues(suite, ["a secret <action>up</action>"], history=6)
    fairgrid.branch_advantages(
        dialogues[1:], lambda prompt: prompts.append(prompt) or "<action>up</action>", 2
    )
    assert prompts and all("a secret" in prompt.earlier[0].reply for prompt in prompts)


def test_policy_failure_and_unrelated_dialogues_are_rejected(suite):
    dialogues = save_dialogues(suite, ["<action>up</action>"])
    with pytest.raises(FairgridError, match="ZeroDivisionError"):
        fairgrid.branch_advantages(dialogues, lambda prompt: 1 / 0)
    for unrelated in dialogues[::-1], dialogues[:1] * 2:
        with pytest.raises(InputError, match=r"dialogues\[1\] must continue dialogues\[0\]"):
            fairgrid.branch_advantages(unrelated, "random")
