"""Reward functions for trainers: the world's rewards or exact advantages, with an early-stop penalty."""

import functools
import logging
from typing import Any

from fairgrid.adapters.config import AdapterConfig
from fairgrid.oracle.policy_names import parse_policy_name
from fairgrid.play.dialogue.game import Game, TurnResult
from fairgrid.suite.mixture import Mixture, get_members
from fairgrid.suite.store import Suite
from fairgrid.user_code import load_object
from fairgrid.worlds.base import World


class WorldRewards:
    """A stateless reward function that returns the world's own rewards."""

    name = "world"

    def play(self, game: Game, reply: str | None, cut_off: bool = False) -> tuple[TurnResult, float]:
        """Play `reply` in `game`, and return the turn's result and its reward."""
        result = game.step(reply, cut_off=cut_off)
        return result, result.reward

    def get_early_stop_reward(self, game: Game) -> float:
        """Compute the reward to add if the trainer stops the episode now.

        Filling the remaining steps with invalid replies would not give a lower bound: a courier that stands
        still empties its battery sooner, and so loses less, than one that wanders onto its charger.

        Returns:
            A lower bound on the return of any continuation, or 0 if the episode has ended.
        """
        return 0.0 if game.done else game.world.scorer.get_lowest_return(game.state)

    def get_withheld_reward(self, game: Game) -> float:
        """Return the amount to withhold from the running total, for a trainer that stops without notice."""
        return -self.get_early_stop_reward(game)


class AdvantageRewards(WorldRewards):
    """Rewards each step with its exact undiscounted advantage. They sum to the return minus V(start)."""

    def __init__(self, suite: Suite | Mixture, policy: Any) -> None:
        from fairgrid.oracle.oracle import Oracle
        from fairgrid.oracle.policies import resolve_known_policy

        parsed_name = parse_policy_name(policy) if isinstance(policy, str) else None
        self._oracles = {member: Oracle(member) for member in get_members(suite)}
        is_callable_name = parsed_name and parsed_name.kind == "callable"
        self._policy = resolve_known_policy(load_object(policy).value if is_callable_name else policy)
        description = f"the policy {parsed_name.name if parsed_name else self._policy}"
        self.name = f"exact advantage of {'optimal play' if self._policy is None else description}"
        logging.getLogger("fairgrid").warning(
            "fairgrid rewards each step with the %s instead of the world's reward. The oracle has "
            "privileged information, so these results are an upper bound.",
            self.name,
        )

    def play(self, game: Game, reply: str | None, cut_off: bool = False) -> tuple[TurnResult, float]:
        states, first_step = [game.state], game.steps
        result = game.step(reply, cut_off=cut_off, watch=lambda played: states.append(played.state))
        steps = zip(states, game.actions[first_step:], strict=False)
        oracle = self._oracles[game.env.task_suite]
        return result, sum((oracle.advantage(*step, policy=self._policy) for step in steps), 0.0)

    def get_early_stop_reward(self, game: Game) -> float:
        if game.done:
            return 0.0
        value = self._oracles[game.env.task_suite].value(game.state, policy=self._policy)
        return super().get_early_stop_reward(game) - value

    def get_withheld_reward(self, game: Game) -> float:
        """Return the maximum loss from the start state. A varying amount would distort the advantages."""
        if game.done:
            return 0.0
        start = (suite := game.env.task_suite).task(game.task_id).initial_state
        return self._oracles[suite].value(start) - game.world.scorer.get_lowest_return(start)


def get_reward_function(config: AdapterConfig) -> WorldRewards:
    """Return the shared reward function for `config`."""
    advantage = config.advantage
    is_named_function = isinstance(advantage, str) and parse_policy_name(advantage).kind == "callable"
    code_sha256 = load_object(advantage).sha256 if is_named_function else None
    worlds = tuple(member.world for member in get_members(config.suite))
    return _make_reward_function(config.suite, worlds, advantage, code_sha256)


@functools.lru_cache(16)
def _make_reward_function(
    suite: Suite | Mixture, worlds: tuple[World, ...], advantage: Any, code_sha256: str | None
) -> WorldRewards:
    """Create and cache a reward function, so that envs share oracles. `worlds` and `code_sha256` are keys."""
    return WorldRewards() if advantage is None else AdvantageRewards(suite, advantage)
