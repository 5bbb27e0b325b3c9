"""Invalid replies and stopping early never earn more than playing on."""

import json

import pytest
from minigrid.envs import EmptyEnv

import fairgrid
from fairgrid.adapters import trl

STEP_COUNT = 30
INVALID_RETURN = -0.1 * 3 - 0.11 * (STEP_COUNT - 3)  # of three left turns and then invalid replies


class UnevenCosts(EmptyEnv):
    def __init__(self):
        super().__init__(size=5, agent_start_pos=None, max_steps=STEP_COUNT)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - (0.11 if action == self.actions.right else 0.1), *rest


def test_invalid_replies_cost_as_much_as_the_costliest_action(build_cached_suite):
    suite = build_cached_suite(UnevenCosts)

    def stop_after_three_turns(prompt):
        return "left" if prompt.step < 3 else "?"

    summary = fairgrid.run_eval(suite, policy=stop_after_three_turns, text_only=True)
    assert summary["mean_reward"] == pytest.approx(INVALID_RETURN)
    advantages = (
        fairgrid.Oracle(suite).label(suite["train"].task_ids[0], ["left"] * 3 + [None] * 27).advantage
    )
    start_value = fairgrid.Oracle(suite).value(suite["train"][0].initial_state)
    assert start_value + advantages.sum() == pytest.approx(INVALID_RETURN)


@pytest.mark.parametrize("invalid_count", [0, 10, 27])
def test_trl_pays_no_more_for_giving_up_than_for_playing_on(build_cached_suite, invalid_count):
    suite = build_cached_suite(UnevenCosts)
    environment = trl.Environment(str(suite.directory), env=f"{__file__}:UnevenCosts", text_only=True)
    environment.reset(suite["train"].task_ids[0])
    for reply in ["left"] * 3 + ["?"] * invalid_count:
        environment.act(reply)
    assert environment.get_reward() == pytest.approx(INVALID_RETURN)


def test_invalid_replies_and_stopping_pay_late_costs_and_the_timeout_penalty(build_cached_suite):
    class LateCosts(EmptyEnv):
        def __init__(self):
            super().__init__(size=5, agent_start_pos=None, max_steps=STEP_COUNT)

        def step(self, action):
            observation, reward, terminated, truncated, info = super().step(action)
            cost = 0.01 * (self.step_count > 20) + (truncated and not terminated)
            return observation, reward - cost, terminated, truncated, info

    suite = build_cached_suite(LateCosts)
    with fairgrid.make(suite, observation="view") as env:
        env.reset(seed=0)
        assert suite.world.scorer.get_lowest_return(env.get_state()) <= -1.1
        assert sum(env.skip()[1] for _ in range(STEP_COUNT)) == pytest.approx(-1.1)


def test_legacy_rewards_keep_the_digest_and_the_stored_invalid_reward(build_cached_suite):
    suite = build_cached_suite(UnevenCosts)
    legacy = suite.with_legacy_rewards()
    assert legacy.digest == suite.digest
    with fairgrid.make(legacy, observation="view") as env:
        env.reset(seed=0)
        assert env.skip()[1] == 0


def test_report_charges_an_unfinished_episode_for_its_remaining_steps(build_cached_suite, cli, tmp_path):
    suite, episodes_file = build_cached_suite(UnevenCosts), tmp_path / "episodes.jsonl"
    episodes_file.write_text(json.dumps({"task_id": suite["train"].task_ids[0], "actions": ["left"] * 3}))
    result = cli("report", episodes_file, "--suite", suite.directory, "--env", f"{__file__}:UnevenCosts")
    assert result.exit_code == 0, result.output
    assert f"{-INVALID_RETURN:.2f}" in result.output
