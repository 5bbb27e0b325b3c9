"""Invariants of every adapter, checked against the core env."""

import random

import pytest

import fairgrid
from adapters.drivers import (
    InspectDriver,
    MinariDriver,
    OpenEnvDriver,
    TrlDriver,
    VagenDriver,
    VerifiersDriver,
    VerlAgentDriver,
    make_model_input,
)
from adapters.verl_driver import VerlDriver
from fairgrid.suite.store import Suite

MODEL_DRIVERS = [
    TrlDriver(),
    VerlDriver(),
    VagenDriver(),
    VerlAgentDriver(),
    VerifiersDriver(),
    OpenEnvDriver(),
    InspectDriver(),
]
REQUIRED_MODULES = {
    VerifiersDriver: ["verifiers"],
    MinariDriver: ["minari"],
    VerlDriver: ["verl"],
    OpenEnvDriver: ["openenv"],
    InspectDriver: ["inspect_ai"],
}
INVALID = ["", "don't go left", "<action>fly</action>", "<action>left</action><action>right</action>"]


def parametrize_drivers(drivers):
    params = [
        pytest.param(
            driver, id=type(driver).__name__, marks=pytest.mark.needs(*REQUIRED_MODULES.get(type(driver), ()))
        )
        for driver in drivers
    ]
    return pytest.mark.parametrize("driver", params)


every_adapter = parametrize_drivers([*MODEL_DRIVERS, MinariDriver()])


@pytest.fixture(params=["doorkey-8x8", "robocourier"])
def options(request):
    return {"suite": request.param, "text_only": request.param == "robocourier"}


def generate_episode(options, index, noise=0.0, invalid=()):
    """Return a task id, an episode's replies starting with `invalid`, its rewards and its success flag."""
    env, generator = fairgrid.make(options["suite"], "validation", "text"), random.Random(index)
    env.reset(options={"index": index})
    replies, steps = list(invalid), [env.skip() for _ in invalid]
    while not steps or not any(steps[-1][2:4]):
        path = env.world.solver.solve(env.get_state())
        action = path[0] if path and generator.random() >= noise else generator.randrange(env.action_space.n)
        replies.append(f"<think>left?</think><action>{env.action_names[action]}</action>")
        steps.append(env.step(action))
    return env.task_id, replies, [step[1] for step in steps], steps[-1][4]["success"]


def is_same_reward(actual, rewards):
    return actual in (rewards, [pytest.approx(sum(rewards), abs=1e-12)])


@every_adapter
@pytest.mark.parametrize(("index", "noise", "wins"), [(1, 0.0, True), (1, 0.2, True), (2, 1.0, False)])
def test_same_actions_give_the_same_rewards(driver, options, index, noise, wins):
    task_id, replies, rewards, success = generate_episode(options, index, noise)
    played = driver.play(options, task_id, replies)
    assert is_same_reward(played.rewards, rewards)
    assert played.success == success == wins


@every_adapter
def test_each_validation_task_appears_exactly_once(driver, options):
    assert (
        sorted(driver.list_task_ids(options)) == fairgrid.load_suite(options["suite"])["validation"].task_ids
    )


@every_adapter
def test_invalid_reply_takes_one_step_and_is_not_echoed(driver, options):
    task_id, replies, rewards, _ = generate_episode(options, 1, invalid=INVALID)
    played = driver.play(options, task_id, replies)
    assert is_same_reward(played.rewards, rewards)
    assert played.success
    assert sum(played.rewards) < sum(generate_episode(options, 1)[2])
    assert not any(reply in model_input.text for model_input in played.seen for reply in INVALID[1:])


@parametrize_drivers(MODEL_DRIVERS)  # Minari refuses such a log: see test_minari.py
@pytest.mark.parametrize(("index", "noise"), [(1, 0.0), (2, 1.0)])
def test_steps_after_the_end_have_no_effect(driver, options, index, noise):
    task_id, replies, rewards, success = generate_episode(options, index, noise)
    played = driver.play(options, task_id, [*replies, replies[-1], "", replies[0]])
    assert is_same_reward(played.rewards, [*rewards, 0, 0, 0])
    assert played.success == success
    assert len(set(played.seen[len(replies) :])) <= 1


@parametrize_drivers(MODEL_DRIVERS)
def test_model_receives_the_dialogue_and_no_oracle_data(driver, options, monkeypatch):
    task_id, replies, *_ = generate_episode(options, 3, 0.2, INVALID[:1])
    dialogue, expected = fairgrid.Dialogue(options["suite"], text_only=options["text_only"]), []
    dialogue.reset(task_id=task_id)
    for reply in replies:
        expected.append(make_model_input(dialogue.prompt().text, dialogue.prompt().image))
        dialogue.step(reply)

    monkeypatch.delattr(Suite, "reference_solutions")
    for method in ("solve", "build_graph"):
        monkeypatch.setattr(type(dialogue.world.solver), method, None)
    played = driver.play(options, task_id, replies)
    assert played.seen[: len(replies)] == expected
    with_tool = (
        f"{dialogue.world.narrator.get_instructions()}\n\nCall the tool act with one of: "
        f"{', '.join(dialogue.world.actions)}. Anything else wastes an action. Go on calling it until the "
        "episode is over."
    )
    assert played.system == (with_tool if isinstance(driver, TrlDriver) else dialogue.system)


@parametrize_drivers(MODEL_DRIVERS)
def test_prompting_is_applied(driver):
    prompting = fairgrid.Prompting(view="egocentric", actions_per_reply=4, system="Find the goal.")
    task_id, *_ = generate_episode({"suite": "doorkey-8x8"}, 1)
    dialogue, expected = fairgrid.Dialogue(prompting=prompting), []
    dialogue.reset(task_id=task_id)
    actions = fairgrid.Oracle().solution(dialogue.state)
    replies = [", ".join(actions[start : start + 4]) for start in range(0, len(actions), 4)]
    for reply in replies:
        expected.append(make_model_input(dialogue.text(), dialogue.prompt().image))
        dialogue.step(reply)
    played = driver.play({"suite": "doorkey-8x8", "prompting": prompting}, task_id, replies)
    assert (played.seen[: len(replies)], played.system) == (expected, "Find the goal.")
    assert (played.success, sum(played.rewards)) == (True, dialogue.reward)
