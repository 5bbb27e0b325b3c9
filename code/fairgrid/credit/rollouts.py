"""The input of a credit method: episodes as flat arrays, independent of any world."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from fairgrid.errors import InputError
from fairgrid.oracle.probabilities import convert_to_floats
from fairgrid.oracle.trajectories import compute_offsets


class _DeferredArray:
    """A dataclass field that defaults to None, and holds an array or a function that returns it on access."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        value = None if instance is None else vars(instance)[self._name]
        return value() if callable(value) else value

    def __set__(self, instance: Any, value: np.ndarray | Callable[[], np.ndarray] | None) -> None:
        vars(instance)[self._name] = value


@dataclass(frozen=True, kw_only=True)
class Rollouts:
    """A batch of episodes with their steps concatenated. Build one from lists with `Rollouts.of`.

    A credit method is a function from `Rollouts` to an array with one advantage estimate per step.

    Attributes:
        offsets: Episode `i` has the steps from `offsets[i]` up to `offsets[i + 1]`.
        rewards: Per step, the reward.
        groups: Per episode, the index of its group: the rollouts that it is compared with.
        states: Per step, the index of the state before it, excluding the step count.
        values: Per step, a critic's value of the state before it.
        branch: `branch(count)` samples `count` new rollouts from the state before each step, and returns
            their returns with shape [steps, count].
        next_states: Per step, the index of the state after it, numbered like `states`.
        successes: Per episode, whether it succeeded.
        truncations: Per episode, whether the step limit ended it.
        milestones: Per step, whether it reached a milestone for the first time in its episode.
        describe_state: Maps a state index to the text of its observation.
        trees: Per episode, the index of the rollout tree of which it is a leaf.
        penalties: Per step, a number >= 0, such as an invalid-action penalty. The built-in methods subtract
            it from that step's copy of the episode return and from its step return, before normalisation.
    """

    offsets: np.ndarray
    rewards: np.ndarray
    groups: np.ndarray
    states: np.ndarray | None = None
    values: np.ndarray | None = None
    branch: Callable[[int], Any] | None = field(default=None, repr=False)
    next_states: _DeferredArray = _DeferredArray()
    successes: np.ndarray | None = None
    truncations: np.ndarray | None = None
    milestones: _DeferredArray = _DeferredArray()
    describe_state: Callable[[int], str] | None = field(default=None, repr=False)
    trees: np.ndarray | None = None
    penalties: np.ndarray | None = None

    @staticmethod
    def of(
        rewards: Iterable[Sequence[float]],
        groups: Iterable[Hashable] | None = None,
        states: Iterable[Sequence[Hashable]] | None = None,
        values: Iterable[Sequence[float]] | None = None,
        branch: Callable[[int], Any] | None = None,
        *,
        next_states: Iterable[Sequence[Hashable]] | None = None,
        successes: Iterable[bool] | None = None,
        truncations: Iterable[bool] | None = None,
        milestones: Iterable[Sequence[bool]] | None = None,
        describe_state: Callable[[Any], str] | None = None,
        trees: Iterable[Hashable] | None = None,
        penalties: Iterable[Sequence[float]] | None = None,
    ) -> "Rollouts":
        """Build `Rollouts` from one list or value per episode.

        Args:
            rewards: Per episode, the reward of each step.
            groups: Per episode, any hashable key, such as its task id. By default there is one group.
            states: Per episode, a hashable key for the state before each step: `env.anchor(time=False)`.
            values: Per episode, a critic's value before each step.
            branch: See the attribute of this name.
            next_states: Per episode, the key of the state after each step.
            successes: Per episode, whether it succeeded.
            truncations: Per episode, whether the step limit ended it.
            milestones: Per episode, whether each step reached a new milestone.
            describe_state: Maps a key from `states` to text. If the keys are the texts, pass `str`.
            trees: Per episode, a hashable key for its rollout tree.
            penalties: Per episode, a number >= 0 for each step.

        Returns:
            The rollouts, with the keys replaced by indexes in order of first occurrence.

        Raises:
            InputError: A length differs from that of `rewards`, or an entry is invalid.
        """
        episode_rewards = [_parse_floats("rewards", episode) for episode in rewards]
        lengths = list(map(len, episode_rewards))
        arrays: dict[str, Any] = {"groups": np.zeros(len(lengths), np.int64)}
        for name, keys in {"groups": groups, "trees": trees}.items():
            if keys is not None:
                arrays[name] = _index_keys(name, _to_list(keys), {})
        for name, flags in {"successes": successes, "truncations": truncations}.items():
            if flags is not None:
                arrays[name] = _parse_floats(name, _to_list(flags)) != 0
        for name, array in arrays.items():
            if len(array) != len(lengths):
                raise InputError(
                    f"{name} must have {len(lengths):,} entries, one per episode, got {len(array):,}"
                )

        state_indexes: dict[Hashable, int] = {}
        for name, state_keys in {"states": states, "next_states": next_states}.items():
            if state_keys is not None:
                flat_keys = _concatenate_steps(name, list(map(_to_list, state_keys)), lengths)
                arrays[name] = _index_keys(name, flat_keys, state_indexes)
        for name, numbers in {"values": values, "milestones": milestones, "penalties": penalties}.items():
            if numbers is not None:
                episodes = [_parse_floats(name, episode) for episode in numbers]
                dtype = bool if name == "milestones" else float
                arrays[name] = np.array(_concatenate_steps(name, episodes, lengths), dtype)
        if penalties is not None and (minimum := arrays["penalties"].min(initial=0)) < 0:
            raise InputError(f"penalties must be >= 0, got {minimum}")
        keys_by_index = list(state_indexes)
        return Rollouts(
            offsets=compute_offsets(lengths),
            rewards=np.concatenate([np.zeros(0), *episode_rewards]),
            branch=branch,
            describe_state=(lambda index: describe_state(keys_by_index[index])) if describe_state else None,
            **arrays,
        )

    def __len__(self) -> int:
        """Return the number of episodes."""
        return len(self.groups)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """Each episode's number of steps."""
        return np.diff(self.offsets)

    @functools.cached_property
    def returns(self) -> np.ndarray:
        """Each episode's total reward, without `penalties`."""
        return np.bincount(self.each_step(np.arange(len(self))), self.rewards, len(self))

    @functools.cached_property
    def times(self) -> np.ndarray:
        """Each step's index within its episode."""
        return np.arange(len(self.rewards)) - self.each_step(self.offsets[:-1])

    @functools.cached_property
    def is_last_step(self) -> np.ndarray:
        """Whether each step is the last of its episode."""
        return self.times == self.each_step(self.lengths - 1)

    def each_step(self, per_episode: np.ndarray) -> np.ndarray:
        """Repeat each episode's entry for each of its steps.

        Args:
            per_episode: An array with one entry per episode.

        Returns:
            An array with one entry per step.
        """
        return per_episode.repeat(self.lengths)

    def split(self, per_step: np.ndarray) -> list[np.ndarray]:
        """Split an array by episode.

        Args:
            per_step: An array with one entry per step.

        Returns:
            One array per episode.
        """
        return np.split(per_step, self.offsets[1:-1]) if len(self) else []

    def require(self, name: str, method: str) -> Any:
        """Return an optional attribute that a method needs.

        Args:
            name: The attribute's name.
            method: The method's name, for the error message.

        Returns:
            The attribute's value.

        Raises:
            InputError: The attribute is None.
        """
        if (value := getattr(self, name)) is None:
            raise InputError(f"{method} needs `{name}`, got rollouts with {name}=None")
        return value


@dataclass(frozen=True, kw_only=True)
class ExactRollouts(Rollouts):
    """`Rollouts` with the oracle's per-step data. Methods receive these when the policy is known.

    Attributes:
        actions: Indexes into the world's actions; the index after the last is an invalid reply.
        probabilities: The policy's probabilities, with shape [steps, actions + 1].
        exact_values: Vπ of the state before the step.
        advantages: Aπ.
        optimal_advantages: A*.
        changed: Whether the step changed the state, excluding the step count.
        closer: Whether the step reduced the distance to a success.
    """

    actions: np.ndarray
    probabilities: np.ndarray
    exact_values: np.ndarray
    advantages: np.ndarray
    optimal_advantages: np.ndarray
    changed: np.ndarray
    closer: np.ndarray


def factorize(*keys: np.ndarray) -> np.ndarray:
    """Return consecutive indexes that are equal where all `keys` (arrays of integers >= 0) are equal."""
    combined = np.ravel_multi_index(keys, [int(key.max(initial=0)) + 1 for key in keys])
    return np.unique(combined, return_inverse=True)[1]


def _to_list(keys: Any) -> list[Any]:
    return keys.tolist() if hasattr(keys, "tolist") else list(keys)


def _concatenate_steps(name: str, episodes: list[Any], lengths: list[int]) -> list[Any]:
    if (actual := list(map(len, episodes))) != lengths:
        raise InputError(
            f"{name} must have the episode lengths of rewards, {lengths!r:.60}, got {actual!r:.60}"
        )
    return list(chain.from_iterable(episodes))


def _parse_floats(name: str, sequence: Any) -> np.ndarray:
    message = f"{name} must contain flat lists of finite numbers, got "
    try:
        numbers = convert_to_floats(sequence)
    except (TypeError, ValueError) as error:
        raise InputError(f"{message}{sequence!r:.60} ({error})") from error
    if numbers.ndim != 1 or not np.isfinite(numbers).all():
        raise InputError(f"{message}{sequence!r:.60}")
    return numbers


def _index_keys(name: str, keys: list[Hashable], indexes: dict[Hashable, int]) -> np.ndarray:
    """Return the index of each key, adding new keys to `indexes`."""
    try:
        return np.array([indexes.setdefault(key, len(indexes)) for key in keys], np.int64)
    except TypeError as error:
        raise InputError(f"{name} must contain hashable keys, such as strings or bytes ({error})") from error
