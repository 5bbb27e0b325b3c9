"""Stopping early is never rewarded, and exact advantages are used only on request."""

import asyncio
import itertools
import random

import numpy as np
import pytest

import fairgrid
from adapters.drivers import VerifiersDriver, VerlAgentDriver
from fairgrid.adapters import trl, vagen, verl_agent

COURIER = {"suite": "robocourier", "text_only": True}
LOWEST_RETURN = -200 * 0.1 - 5  # recharge for as long as possible, and empty the battery on the last step


def get_task_id(options):
    return fairgrid.load_suite(options["suite"])["train"].task_ids[1]


def collect_trl_rewards(options, replies):
    environment = trl.Environment(**options)
    environment.reset(get_task_id(options))
    for reply in replies:
        environment.act(reply)
    return [environment.get_reward()]


def collect_vagen_rewards(options, replies):
    async def run_episode():
        environment = vagen.Environment(options | {"split": "train"})
        await environment.reset(1)
        return [(await environment.step(reply))[1] for reply in replies]

    return asyncio.run(run_episode())


def collect_verl_agent_rewards(options, replies):
    env = {"seed": 0, "max_steps": len(replies), "rollout": {"n": 1}, "fairgrid": options}
    manager, _ = verl_agent.make_envs({"data": {"train_batch_size": 1}, "env": env})
    manager.reset([{"task_id": get_task_id(options)}])
    return [manager.step([reply])[1].item() for reply in replies]


def collect_verifiers_rewards(options, replies):
    env, answers = (
        VerifiersDriver().make_env(options | {"split": "train"}, max_turns=len(replies)),
        iter(replies),
    )
    return [VerifiersDriver().run_trace(env, get_task_id(options), lambda _: next(answers)).reward]


VERIFIERS = pytest.param(collect_verifiers_rewards, marks=pytest.mark.needs("verifiers"))
every_trainer = pytest.mark.parametrize(
    "collect_rewards", [collect_trl_rewards, collect_vagen_rewards, collect_verl_agent_rewards, VERIFIERS]
)


def sample_replies(options, seed):
    """Return the replies of a complete episode of random play."""
    dialogue, generator = fairgrid.Dialogue(options["suite"]), random.Random(seed)
    dialogue.reset(task_id=get_task_id(options))
    while not dialogue.done:
        dialogue.step(generator.choice(dialogue.world.actions))
    return dialogue.actions


@every_trainer
def test_immediate_stop_gets_the_lowest_possible_return(collect_rewards):
    assert sum(collect_rewards(COURIER, ["up"])) == pytest.approx(LOWEST_RETURN)


@pytest.mark.parametrize(
    "collect_rewards", [collect_trl_rewards, collect_vagen_rewards, collect_verl_agent_rewards]
)
@pytest.mark.parametrize("advantage", [None, "optimal", "random"])
@pytest.mark.parametrize("suite", ["robocourier", "doorkey-8x8"])
def test_no_episode_prefix_earns_more_than_the_full_episode(collect_rewards, advantage, suite):
    options = {"suite": suite, "text_only": True, "advantage": advantage}
    replies = sample_replies(options, 0)
    full_return = sum(collect_rewards(options, replies))
    for count in (1, len(replies) // 2, len(replies) - 1):
        assert sum(collect_rewards(options, replies[:count])) <= full_return + 1e-9


def test_courier_lower_bound_holds_for_the_exact_worst_case():
    suite = fairgrid.load_suite("robocourier")
    start = suite["train"][1].initial_state | {"max_steps": 40}
    graph, generator = suite.world.solver.build_graph([start]), np.random.default_rng(0)
    playing, worst = np.flatnonzero(graph.outcome == 0), np.zeros(len(graph.outcome))
    for step in reversed(range(40)):
        worst = np.where(graph.outcome, 0, (graph.reward + worst[graph.successor]).min(axis=1))
        for node in generator.choice(playing, 20).tolist():
            lower_bound = suite.world.scorer.get_lowest_return(graph.get_state(node, step, start))
            assert lower_bound <= worst[node] + 1e-9
            assert step < 39 or lower_bound == pytest.approx(worst[node])


def test_vagen_last_reward_of_a_failure_is_zero():
    """Its evaluation counts a last reward above 0.99 as a success."""
    for seed in range(20):
        rewards = collect_vagen_rewards(COURIER, sample_replies(COURIER, seed))
        assert sum(rewards) > 0 or rewards[-1] == pytest.approx(0)


@pytest.mark.parametrize("advantage", ["optimal", "epsilon:0.5"])
@pytest.mark.parametrize("collect_rewards", [collect_trl_rewards, collect_vagen_rewards, VERIFIERS])
def test_step_rewards_equal_oracle_advantages(collect_rewards, advantage):
    options = {"suite": "doorkey-8x8", "advantage": advantage}
    oracle = fairgrid.Oracle()
    actions = ["toggle", None, *oracle.solution(oracle.suite.task(get_task_id(options)).initial_state)]
    expected = oracle.label(get_task_id(options), actions, policy=advantage).advantage.tolist()
    replies = [action or "?" for action in actions]
    assert expected[1] < 0
    assert collect_verl_agent_rewards(options, replies) == pytest.approx(expected)
    assert collect_vagen_rewards(options, replies)[1:-1] == pytest.approx(expected[1:-1])
    assert sum(collect_rewards(options, replies)) == pytest.approx(sum(expected))


def test_advantages_are_logged_and_disabled_in_verl_agent_validation(doorkey, caplog):
    network = fairgrid.ArrayPolicy(lambda grids: np.full((len(grids), 5), 0.2), observation="grid")
    options = {"suite": "doorkey-8x8", "advantage": network}
    replies = list(itertools.islice(sample_replies(options, 0), 3))
    assert collect_verl_agent_rewards(options, replies) == pytest.approx(
        collect_verl_agent_rewards(options | {"advantage": "random"}, replies)
    )
    assert "rewards each step with the exact advantage of the policy" in caplog.text
    validation = VerlAgentDriver().make_manager(options)
    validation.reset([{"task_id": doorkey["validation"].task_ids[0]}])
    _, rewards, _, (info,) = validation.step(["?"])
    assert (rewards.item(), info["rewards"]) == (0, "world")


def test_hosted_world_with_only_penalties_charges_for_stopping(tmp_path):
    """Walking into a moving ball has reward -1, which only the user's class defines."""
    name = "MiniGrid-Dynamic-Obstacles-5x5-v0"
    suite = fairgrid.build_suite(tmp_path / "suite", name, seeds=range(6), validation=1, workers=1)
    environment = vagen.Environment({"suite": suite.directory, "split": "train", "env": name})
    asyncio.run(environment.reset(0))
    assert asyncio.run(environment.step("left"))[1:3] == (-1, False)
