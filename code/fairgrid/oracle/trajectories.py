"""Episodes as flat arrays of actions, and the exact labels of their steps."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from fairgrid.errors import InputError
from fairgrid.oracle.layouts import StepLayoutDetector, check_row_layout
from fairgrid.oracle.policies import KnownPolicy
from fairgrid.oracle.probabilities import convert_to_floats
from fairgrid.suite.store import Suite
from fairgrid.worlds.base import SUCCESS, World

Numbers = Literal["index", "native"]
EpisodeLike = Mapping[str, Any] | tuple[str, Iterable[str | int | None]]
MAX_CREDIT = 1e100  # so that sums of squares stay finite


def _describe_episode(episode: int) -> str:
    return f"episode {episode}"


@dataclass(frozen=True)
class Trajectories:
    """Episode `i` plays `suite.candidates[tasks[i]]` with `actions[offsets[i]:offsets[i + 1]]`."""

    suite: Suite
    tasks: np.ndarray  # int64 [episodes]
    offsets: np.ndarray  # int64 [episodes + 1]
    actions: np.ndarray  # uint8 [steps]: indexes into the world's actions, and one more for an invalid reply
    credit: np.ndarray | None = None  # float64 [steps]
    groups: np.ndarray | None = None  # int64 [episodes]: which rollouts of a task were compared together
    policy: KnownPolicy | None = None  # the behaviour policy, if known
    where: Callable[[int], str] = field(default=_describe_episode, repr=False)  # a location for errors
    unknown_policy_reason: str | None = None  # set if the source names a policy with unknown probabilities

    def __len__(self) -> int:
        return len(self.tasks)

    def check(self) -> None:
        """Raise InputError if the arrays are inconsistent, because compiled kernels do not check bounds."""
        tasks, offsets, actions = self.tasks, self.offsets, self.actions
        if not (
            (tasks.dtype.kind, offsets.dtype, actions.dtype) == ("i", np.int64, np.uint8)
            and (tasks.ndim, actions.ndim, offsets.shape) == (1, 1, (len(tasks) + 1,))
            and (offsets[0], offsets[-1]) == (0, len(actions))
            and (np.diff(offsets) >= 0).all()
        ):
            raise InputError("the trajectories' tasks, offsets and actions do not fit together")
        if actions.max(initial=0) > len(self.suite.world.actions):
            raise InputError(f"the trajectories hold the action {actions.max()}, which the suite lacks")
        if tasks.min(initial=0) < 0 or tasks.max(initial=0) >= len(self.suite.candidates):
            raise InputError("the trajectories name a task that the suite lacks")

    def locate_step(self, step: Any) -> tuple[int, int]:
        """Return the episode of a flat step index, and the step's 1-based number in that episode."""
        episode = int(self.offsets.searchsorted(step, "right")) - 1
        return episode, int(step - self.offsets[episode]) + 1

    def with_credit(self, credit: Any) -> "Trajectories":
        """Attach per-step credit.

        Args:
            credit: One number per step, concatenated over the episodes.

        Returns:
            A copy that has `credit`.

        Raises:
            InputError: `credit` has the wrong shape, or a value is NaN or beyond ±1e100.
        """
        credit = convert_to_floats(credit)
        if credit.shape != self.actions.shape:
            raise InputError(
                f"the credit has shape {credit.shape}, but there are {len(self.actions):,} steps"
            )
        if not (is_in_range := abs(credit) <= MAX_CREDIT).all():
            episode, number = self.locate_step(step := is_in_range.argmin())
            raise InputError(
                f"{self.where(episode)}: the credit of action {number} is {credit[step]}, "
                f"not a number within ±{MAX_CREDIT:g}"
            )
        return dataclasses.replace(self, credit=credit)

    def rows(self) -> Iterable[dict[str, Any]]:
        """Convert the episodes to the rows of a trajectory file.

        Yields:
            A dict with `task_id` and `actions`, and with `group` and `credit` if present.
        """
        names, task_ids = (*self.suite.world.actions, None), self.suite.candidates.task_ids
        for episode, task in enumerate(self.tasks.tolist()):
            start, stop = self.offsets[episode : episode + 2]
            actions = [names[action] for action in self.actions[start:stop].tolist()]
            row: dict[str, Any] = {"task_id": task_ids[task], "actions": actions}
            if self.groups is not None:
                row["group"] = int(self.groups[episode])
            yield row if self.credit is None else row | {"credit": self.credit[start:stop].tolist()}


@dataclass(frozen=True)
class Labels:
    """Exact values for the concatenated steps of some episodes. `labels[i]` selects episode `i`."""

    target: str  # a description of the advantage
    offsets: np.ndarray  # [episodes + 1]
    outcome: np.ndarray  # [episodes]: the bits of `worlds.base`, 0 if the actions stop before the end
    # One entry per step, for the state before the action.
    step_count: np.ndarray = field(repr=False)
    situation: np.ndarray = field(repr=False)  # a state id within one task, ignoring the step count
    distance: np.ndarray = field(repr=False)  # -1 where success is unreachable
    reward: np.ndarray = field(repr=False)
    value: np.ndarray = field(repr=False)
    q_value: np.ndarray = field(repr=False)
    advantage: np.ndarray = field(repr=False)
    decisive: np.ndarray = field(repr=False)  # whether any two replies differ in value here
    # [steps, actions], if `every_action` was set.
    q_values: np.ndarray | None = field(default=None, repr=False)
    advantages: np.ndarray | None = field(default=None, repr=False)

    @property
    def success(self) -> np.ndarray:
        return self.outcome & SUCCESS != 0

    def __len__(self) -> int:
        return len(self.outcome)

    def __getitem__(self, episode: int) -> "Labels":
        episode = range(len(self))[episode]
        start, stop = self.offsets[episode : episode + 2]
        per_step = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)[3:]}
        sliced: Any = {name: array[start:stop] for name, array in per_step.items() if array is not None}
        return Labels(self.target, np.array([0, stop - start]), self.outcome[episode : episode + 1], **sliced)


class ActionCodes(dict[Any, int]):
    """Maps an action's name or number to its index. None is an invalid reply.

    Args:
        world: The world that defines the actions.
        numbers: Whether a number is an "index" or a "native" id. If None, numbers are rejected where the two
            differ.
    """

    def __init__(self, world: World, numbers: Numbers | None) -> None:
        if numbers not in (None, "index", "native"):
            raise InputError(f"numbers must be 'index' or 'native', got {numbers!r}")
        super().__init__({name: index for index, name in enumerate((*world.actions, None))})
        self._world, self._numbers = world, numbers

    def __missing__(self, action: Any) -> int:
        names = self._world.actions
        if is_missing(action):  # a column of numbers has no other way to hold a null
            return len(names)
        if isinstance(action, str):
            if (name := action.strip().lower()) in names:
                self[action] = names.index(name)
                return self[action]
        elif isinstance(action, int | float | np.number):
            self[action] = self._decode_number(action)
            return self[action]
        raise InputError(f"{action!r:.60} is not one of {', '.join(names)}, or null for an invalid reply")

    def _decode_number(self, number: Any) -> int:
        names, native = self._world.actions, self._world.spec.native_actions
        by_index, by_native = tuple(range(len(names))), native
        if self._numbers is None and by_index != by_native:
            mismatch = next(index for index in by_index if native[index] != index)
            raise InputError(
                f"{number} is a number, and {names[mismatch]} is index {mismatch} but native id "
                f"{native[mismatch]}; use names, or say which with --numbers index or --numbers native"
            )
        ids = by_native if self._numbers == "native" else by_index
        if number not in ids:
            known = ", ".join(f"{code} {name}" for code, name in zip(ids, names, strict=True))
            raise InputError(f"{number} is not an action; by {self._numbers or 'index'} they are {known}")
        return ids.index(number)

    def encode(self, actions: Iterable[Any]) -> bytes:
        if isinstance(actions, str | bytes):
            raise InputError("actions must be a list, not a string")
        try:
            return bytes(map(self.__getitem__, actions.tolist() if hasattr(actions, "tolist") else actions))
        except TypeError as error:
            raise InputError(f"actions must be a list of names ({error})") from error


def compute_offsets(lengths: Iterable[int]) -> np.ndarray:
    """Return the start offset of each of `lengths`, followed by their total."""
    return np.cumsum([0, *lengths], dtype=np.int64)


def join_trajectories(
    suite: Suite, tasks: Sequence[int], actions: Sequence[bytes], **fields: Any
) -> Trajectories:
    """Build `Trajectories` from each episode's task index and encoded actions."""
    flat = np.frombuffer(bytearray().join(actions), np.uint8)
    return Trajectories(suite, np.array(tasks, np.int64), compute_offsets(map(len, actions)), flat, **fields)


def parse_trajectories(
    suite: Suite, episodes: Iterable[EpisodeLike], numbers: Numbers | None = None
) -> Trajectories:
    """Parse a data frame, rows with `task_id` and `actions`, or pairs of the two."""
    # Without `numbers`, a number in a pair is an index, as for an env. In a row it is never guessed.
    row_codes, pair_codes = ActionCodes(suite.world, numbers), ActionCodes(suite.world, numbers or "index")
    tasks, actions, detector = [], [], StepLayoutDetector()
    for episode, row in enumerate(iter_table_rows(episodes)):
        check_row_layout(row, _describe_episode(episode))
        try:
            if isinstance(row, Mapping) and row.keys() >= {"task_id", "actions"}:
                task_id, steps, codes = row["task_id"], row["actions"], row_codes
            elif isinstance(row, tuple | list) and len(row) == 2:
                (task_id, steps), codes = row, pair_codes
            else:
                raise InputError("an episode is a dict with `task_id` and `actions`, or a pair of the two")
            tasks.append(suite.candidates.get_index(task_id))
            actions.append(codes.encode(steps))
        except InputError as error:
            raise InputError(f"{_describe_episode(episode)}: {error}") from error
        if isinstance(row, Mapping):
            detector.add_row(row, tasks[-1], len(actions[-1]), _describe_episode(episode))
    detector.check_rows()
    return join_trajectories(suite, tasks, actions)


def iter_table_rows(table: Any) -> Iterable[Any]:
    """Return the rows of a pandas, Polars or Arrow table or a dict of columns, else `table` itself."""
    if isinstance(table, str | os.PathLike) or (
        not hasattr(table, "__iter__") and not hasattr(table, "to_pylist")
    ):
        raise InputError(f"expected episodes, not {table!r:.80}; `fairgrid.load_trajectories` reads files")
    if isinstance(table, Mapping):
        if isinstance(table.get("task_id"), str):
            return [table]
        try:
            columns = [cells.values() if isinstance(cells, Mapping) else cells for cells in table.values()]
            return [dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True)]
        except (TypeError, ValueError) as error:
            raise InputError("an object must be one episode, or columns of one length") from error
    if hasattr(table, "iloc"):
        named_index = any(name and name not in table.columns for name in table.index.names)
        return table.reset_index(drop=not named_index).to_dict("records")
    for method in "to_pylist", "to_dicts":
        if hasattr(table, method):
            return getattr(table, method)()
    return table


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, or a missing-value marker of pandas or NumPy."""
    is_nan = isinstance(value, float | np.floating) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")
