"""Turns sampled episodes into `Rollouts`, and applies a credit method to them."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fairgrid.credit.method_lookup import CreditMethod, load_method
from fairgrid.credit.methods import METHODS, Method, checked_credit, reinforce
from fairgrid.credit.networks import Critic
from fairgrid.credit.rollouts import Rollouts
from fairgrid.credit.state_paths import index_state_paths
from fairgrid.errors import InputError, UnsupportedError
from fairgrid.evaluation.policies.local_runner import merge_prompts
from fairgrid.oracle.trajectories import compute_offsets
from fairgrid.training.actor import Actor
from fairgrid.training.config import SFT, TrainingConfig
from fairgrid.training.exact import ActorPolicy
from fairgrid.training.rollout import Episode, sample_branch_returns
from fairgrid.training.tasks import TaskSource


@dataclass(frozen=True, kw_only=True)
class TrainingRollouts(Rollouts):
    """`Rollouts` with a step for each turn. The exact advantages are computed when they are read."""

    compute_advantages: Callable[[bool], np.ndarray] = field(repr=False)

    @property
    def advantages(self) -> np.ndarray:
        return self.compute_advantages(True)

    @property
    def optimal_advantages(self) -> np.ndarray:
        return self.compute_advantages(False)


EXACT_METHODS: dict[str, Method] = {
    "exact": lambda rollouts: rollouts.advantages,
    "optimal": lambda rollouts: rollouts.optimal_advantages,
}


def resolve_method(method: str | Method, config: TrainingConfig) -> CreditMethod:
    """Look up or load `method`, and bind the options of `config` that are its parameters."""
    name, function, sha256 = load_method(method, METHODS | EXACT_METHODS, SFT)
    parameters, keywords = inspect.signature(function).parameters, dict[str, Any]()
    if config.statistics and "over_steps" in parameters:
        keywords["over_steps"] = config.statistics == "steps"
    elif config.statistics == "steps":
        raise InputError(f"statistics='steps' needs a method with the parameter over_steps, got {name}")
    if config.std_epsilon is not None and "epsilon" in parameters:
        keywords["epsilon"] = config.std_epsilon
    return CreditMethod(name, functools.partial(function, **keywords), sha256)


class AdvantageEstimator:
    """Computes the advantage of each turn. It owns the critic, if the method uses one."""

    def __init__(
        self, method: CreditMethod, actor: Actor, config: TrainingConfig, exact_error: str | None
    ) -> None:
        self._method, self._actor, self._config, self._exact_error = method, actor, config, exact_error
        hidden_size = actor.network.get_output_embeddings().weight.shape[1]
        self._critic = Critic(hidden_size) if config.critic or method.name == "gae" else None

    def estimate(self, episodes: Sequence[Episode], rng: np.random.Generator) -> np.ndarray:
        """Return the advantage of each turn of `episodes`."""
        config, turns = self._config, [turn for episode in episodes for turn in episode.turns]
        penalties = config.invalid_penalty * np.array([turn.is_invalid for turn in turns], float)
        rewards = config.reward_scale * np.array([turn.reward for turn in turns])
        is_step_penalty = config.penalty_placement == "step"
        features = self._compute_critic_features(episodes) if self._critic else None
        group_indexes: dict[int, int] = {}
        rollouts = TrainingRollouts(
            offsets=compute_offsets(len(episode.turns) for episode in episodes),
            rewards=rewards if is_step_penalty else rewards - penalties,
            penalties=penalties if is_step_penalty else None,
            groups=np.array(
                [group_indexes.setdefault(id(each.group), len(group_indexes)) for each in episodes]
            ),
            trees=np.array([episode.tree for episode in episodes])
            if self._method.name == "tree-grpo"
            else None,
            successes=np.array([episode.dialogue.success for episode in episodes]),
            truncations=np.array([episode.is_truncated for episode in episodes]),
            values=self._critic.values(features) if self._critic and features is not None else None,
            branch=lambda count: config.reward_scale * self._sample_branches(episodes, count, rng),
            compute_advantages=functools.cache(functools.partial(self._compute_exact_advantages, episodes)),
            **_index_states(episodes),
        )
        advantages = checked_credit(self._method.name, self._method.function, rollouts)
        if self._critic and features is not None:
            self._critic.learn(features, reinforce(rollouts))
        return advantages

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return the critic's arrays, if there is a critic."""
        return (
            {name: torch.from_numpy(array) for name, array in vars(self._critic).items()}
            if self._critic
            else {}
        )

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        """Restore the result of `state_dict`."""
        for name, tensor in state.items():
            setattr(self._critic, name, tensor.numpy())

    def _compute_critic_features(self, episodes: Sequence[Episode]) -> np.ndarray:
        prompts, rows = merge_prompts([turn.prompt for episode in episodes for turn in episode.turns])
        size, runner = self._config.micro_batch_size, self._actor.runner
        hidden_states = self._actor.map_shards(
            lambda shard: [
                row for i in range(0, len(shard), size) for row in runner.embed_prompts(shard[i : i + size])
            ],
            prompts,
        )
        time_left = [
            1 - turn.first_step / episode.group.start.state["max_steps"]
            for episode in episodes
            for turn in episode.turns
        ]
        return Critic.features(torch.stack(hidden_states).numpy()[rows], np.array(time_left))

    def _sample_branches(
        self, episodes: Sequence[Episode], count: int, rng: np.random.Generator
    ) -> np.ndarray:
        if self._exact_error:
            return sample_branch_returns(episodes, count, self._actor, rng)

        def sample_on_graphs(source: TaskSource, played: list[Any]) -> np.ndarray:
            policy, seed = ActorPolicy(self._actor, source), int(rng.integers(2**62))
            return source.oracle.branch_returns(played, policy, count, seed=seed)[0]

        return np.concatenate(_map_sources(episodes, sample_on_graphs))

    def _compute_exact_advantages(self, episodes: Sequence[Episode], is_on_policy: bool) -> np.ndarray:
        if is_on_policy and self._exact_error:
            raise UnsupportedError(f"the model's exact advantages are not available: {self._exact_error}")

        def label_steps(source: TaskSource, played: list[Any]) -> np.ndarray:
            policy = ActorPolicy(self._actor, source) if is_on_policy else None
            return source.oracle.label_all(played, policy=policy).advantage

        # The advantage of a turn with several actions is the sum of theirs.
        turn_advantages = [
            np.add.reduceat(step_advantages, [turn.first_step for turn in episode.turns])
            for episode, step_advantages in zip(episodes, _map_sources(episodes, label_steps), strict=True)
        ]
        return self._config.reward_scale * np.concatenate(turn_advantages)


def _map_sources(
    episodes: Sequence[Episode], compute_steps: Callable[[TaskSource, list[Any]], np.ndarray]
) -> list[np.ndarray]:
    """Call `compute_steps` on each suite's (task id, actions) pairs, and split the results by episode."""
    results: dict[int, np.ndarray] = {}
    for source in dict.fromkeys(episode.group.source for episode in episodes):
        own = {index: episode for index, episode in enumerate(episodes) if episode.group.source is source}
        steps = compute_steps(source, [(each.group.task_id, each.dialogue.actions) for each in own.values()])
        ends = np.cumsum([episode.dialogue.steps for episode in own.values()])
        results.update(zip(own, np.split(steps, ends[:-1]), strict=True))
    return [results[index] for index in range(len(episodes))]


def _index_states(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Return the fields of `Rollouts` that identify and describe states. Groups share no state index."""
    groups = {id(episode.group): episode.group for episode in episodes}

    def iter_state_keys(episode: Episode) -> Iterator[tuple[int, bytes]]:
        yield id(episode.group), episode.group.start.get_node_key()
        yield from ((id(episode.group), turn.next_node_key) for turn in episode.turns)

    def get_milestones(key: tuple[int, bytes]) -> tuple[str, ...]:
        group = groups[key[0]]
        return group.source.suite.world.scorer.get_milestones(group.states[key[1]])

    def describe_state(key: tuple[int, bytes]) -> str:
        group = groups[key[0]]
        return group.source.suite.world.narrator.describe(group.states[key[1]])

    return index_state_paths(map(iter_state_keys, episodes), get_milestones, describe_state)
