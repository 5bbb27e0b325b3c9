"""The Gymnasium vector env."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from fairgrid.errors import EpisodeError, InputError
from fairgrid.gc_control import disable_gc
from fairgrid.play.anchors import compute_anchors
from fairgrid.play.env import TaskEnv, make_action_error
from fairgrid.play.mixture_simulator import MixtureSimulator
from fairgrid.play.object_array import make_object_array
from fairgrid.play.task_queue import TaskQueue
from fairgrid.play.task_selection import Order, TaskChoice, TaskSelector, set_task_state
from fairgrid.suite.mixture import SuitesLike, load_suites
from fairgrid.suite.shipped import DEFAULT_SUITE
from fairgrid.suite.snapshot import OUTCOME, Snapshot, resolve_indexes
from fairgrid.validation import validate_choice, validate_int
from fairgrid.worlds.base import SUCCESS, TERMINATED, TRUNCATED, EnvLike
from fairgrid.worlds.compiled import compile_kernel

MAX_ENVS = 2**22
_AUTORESET_MODES = {name: mode for mode in AutoresetMode for name in (mode.name.lower(), mode.value.lower())}
_DISABLED, _SAME_STEP = AutoresetMode.DISABLED, AutoresetMode.SAME_STEP
_INT64 = np.dtype(np.int64)


# These two passes are compiled because the overhead of the equivalent NumPy calls exceeds that of a step.
@compile_kernel
def _is_in_range(actions: np.ndarray, action_count: int) -> bool:
    highest = np.uint64(0)
    for slot in range(len(actions)):
        highest = max(highest, np.uint64(actions[slot]))
    return bool(highest < np.uint64(action_count))


@compile_kernel
def _split_outcomes(
    outcomes: np.ndarray, has_task: np.ndarray, running: np.ndarray, flags: np.ndarray
) -> bool:
    """Fill `flags` (terminated, truncated, success) and `running`; return whether any episode ended."""
    for row, bit in enumerate((TERMINATED, TRUNCATED, SUCCESS)):
        for slot in range(len(outcomes)):
            flags[row, slot] = outcomes[slot] & np.uint8(bit) != 0
    ended = np.uint8(0)
    for slot in range(len(outcomes)):
        running[slot] = has_task[slot] & (outcomes[slot] == 0)
        ended = np.uint8(ended | outcomes[slot])
    return bool(ended)


def _validate_out(out: Any, num_envs: int, space: Space[Any]) -> None:
    """Validate the arrays in `out`, which compiled code writes without bounds checks."""
    if not isinstance(space, Box):
        raise InputError(f"out requires a Box observation space, got {type(space).__name__}")
    if (
        not isinstance(out, tuple | list)
        or len(out) != 4
        or not all(isinstance(array, np.ndarray) for array in out)
    ):
        raise InputError(
            "out must be a tuple of 4 NumPy arrays (observations, rewards, terminated, truncated), "
            f"got {out!r:.60}; for a CPU tensor, pass tensor.numpy()"
        )
    observations, shape = out[0], (num_envs, *space.shape)
    if observations.shape != shape or observations.dtype != space.dtype or not observations.flags.carray:
        raise InputError(
            f"out[0] must be a writable C-contiguous {space.dtype} array of shape {shape}, "
            f"got {_format_array(observations)}"
        )
    if out[1].dtype.kind != "f":
        raise InputError(f"out[1] must have a floating-point dtype, got {out[1].dtype}")
    for index, array in enumerate(out[1:], 1):
        if array.shape != (num_envs,) or not array.flags.writeable:
            raise InputError(
                f"out[{index}] must be writable with shape {shape[:1]}, got {_format_array(array)}"
            )


def _format_array(array: np.ndarray) -> str:
    layout = "read-only " * (not array.flags.writeable) + "non-contiguous " * (not array.flags.c_contiguous)
    return f"{layout}{array.dtype} of shape {array.shape}"


class VectorTaskEnv(VectorEnv[Any, Any, Any]):
    """The Gymnasium vector env that `fairgrid.make_vec` returns. It takes the same arguments.

    With `autoreset_mode="disabled"`, an env whose episode has ended repeats its last observation and flags
    with zero reward, until `reset(options={"reset_mask": mask})`.

    With `order="once"`, each task is assigned once, to one group. An env with no task left is idle: its
    reward is zero, its flags are False and its `task_id` is None.
    """

    def __init__(
        self,
        suite: SuitesLike = DEFAULT_SUITE,
        num_envs: int = 1,
        split: str | None = None,
        observation: str | None = None,
        *,
        order: Order = "random",
        group_size: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        copy: bool = True,
        revision: str | None = None,
        env: EnvLike | None = None,
        engine: str | None = None,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        self.num_envs = num_envs = validate_int("num_envs", num_envs, MAX_ENVS + 1, 1)
        self.group_size = validate_int("group_size", group_size, num_envs + 1, 1)
        if num_envs % self.group_size:
            raise InputError(f"num_envs must be a multiple of group_size ({group_size}), got {num_envs}")
        mode = autoreset_mode.value if isinstance(autoreset_mode, AutoresetMode) else autoreset_mode
        self.autoreset_mode = _AUTORESET_MODES[validate_choice("autoreset_mode", mode, _AUTORESET_MODES)]
        self.metadata = TaskEnv.metadata | {"autoreset_mode": self.autoreset_mode}
        self.render_mode = validate_choice("render_mode", render_mode, (None, "rgb_array"))

        suite = load_suites(suite, revision=revision, env=env, engine=engine)
        self._selector = selector = TaskSelector(suite, split, order)
        self.suite, self.world, self.tasks = selector.suite, selector.world, selector.tasks
        self.simulator = selector.make_simulator(num_envs, observation, copy, **options)
        self.action_names = self.world.actions
        self.single_action_space = Discrete(len(self.action_names))
        self.single_observation_space = self.simulator.space
        self.action_space = batch_space(self.single_action_space, num_envs)

        self._queue = TaskQueue(self.tasks.task_ids, selector.sampler, num_envs, self.group_size)
        self._running = np.zeros(num_envs, bool)
        self._pending_outcomes: np.ndarray | None = None  # outcomes of the episodes that await a reset
        self._started = False
        self._slots = np.arange(num_envs)

    @cached_property
    def observation_space(self) -> Any:  # type: ignore[override]
        # Created lazily: a batched Box holds four arrays, each as large as a batch of frames.
        return batch_space(self.single_observation_space, self.num_envs)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start a new episode in every env, or in those that `reset_mask` selects.

        Args:
            seed: One seed for the batch, or a list with one for each env or group. An env with its own seed
                plays the tasks that a single env would with that seed.
            options: `task_id`, `index` and `state` take one value for all envs, or one for each env or group.
                `reset_mask` takes one boolean for each env.

        Returns:
            The observations and `info`.

        Raises:
            InputError: `seed` or `options` is invalid.
            EpisodeError: `order` is "once" and every task has been played, or the first reset is partial.
        """
        options = dict(options or {})
        mask = self._parse_reset_mask(options.pop("reset_mask", None))
        choices = self._select_tasks(options, mask)
        slot_seeds = {}
        if isinstance(seed, Sequence | np.ndarray):
            slot_seeds, seed = self._parse_slot_seeds(seed, mask), None
        elif seed is not None:
            seed = validate_int("seed", seed, 2**128)
        if self._selector.is_single_pass and slot_seeds:  # in a single pass, a seed can only restart the pass
            slot_seeds, seed = {}, next(iter(slot_seeds.values()))
        super().reset(seed=seed)
        if self._selector.should_restart(seed) or not self._started:
            key = None if self._selector.is_single_pass else int(self.np_random.integers(2**63))
            self._queue.restart(key)
        self._queue.set_slot_seeds(slot_seeds)
        if not self._started:  # so that idle envs have an observation
            self.simulator.start(self._slots, np.zeros(self.num_envs, np.int64))
            self._started = True

        ended = self._copy_pending_outcomes() * ~mask
        if choices:
            self._start_selected_tasks(choices, ended)
        else:
            self._queue.synchronize_groups(mask)
            if mask.all() and self._queue.is_exhausted:
                raise self._selector.make_exhausted_error()
            self.simulator.start(*self._queue.assign_tasks(mask.view(np.uint8)))
        return self._resume_episodes(ended)

    def _copy_pending_outcomes(self) -> np.ndarray:
        pending = self._pending_outcomes
        return np.zeros(self.num_envs, np.uint8) if pending is None else pending.copy()

    def _resume_episodes(self, ended: np.ndarray) -> tuple[Any, dict[str, Any]]:
        self._pending_outcomes = ended if ended.any() else None
        self._running = self._queue.has_task & (ended == 0)
        return self.simulator.observe(), self._build_info(ended & SUCCESS != 0)

    def _parse_slot_seeds(self, seed: Any, mask: np.ndarray) -> dict[int, int]:
        seeds = self._broadcast_to_slots("seed", seed)
        if any(item != seeds[slot - slot % self.group_size] for slot, item in enumerate(seeds)):
            raise InputError(f"seed must be equal within each group, got {seeds!r:.80}")
        slots = np.flatnonzero(mask).tolist()
        return {slot: validate_int("seed", seeds[slot], 2**128) for slot in slots if seeds[slot] is not None}

    def _parse_reset_mask(self, mask: Any) -> np.ndarray:
        if mask is None:
            return np.ones(self.num_envs, bool)
        mask = np.array(mask)
        if mask.shape != (self.num_envs,) or mask.dtype != bool:
            raise InputError(f"reset_mask must be {self.num_envs} booleans, got {_format_array(mask)}")
        if not mask.all():
            self._require_reset()
        return mask

    def _broadcast_to_slots(self, name: str, value: Any) -> list[Any]:
        values = list(value) if isinstance(value, list | tuple | range) or np.ndim(value) else [value]
        if len(values) not in (counts := (1, self.num_envs // self.group_size, self.num_envs)):
            raise InputError(f"{name} must have 1 value, or 1 per group or env {counts}, got {len(values)}")
        return [item for item in values for _ in range(self.num_envs // len(values))]

    def _select_tasks(self, options: Mapping[str, Any], mask: np.ndarray) -> dict[int, TaskChoice]:
        columns = {name: self._broadcast_to_slots(name, value) for name, value in options.items()}
        slots = np.flatnonzero(mask).tolist() if options else []
        rows = {slot: {name: values[slot] for name, values in columns.items()} for slot in slots}
        return {slot: self._selector.select(row) for slot, row in rows.items()}

    def _start_selected_tasks(self, choices: dict[int, TaskChoice], ended: np.ndarray) -> None:
        slots = np.array(list(choices))
        indexes = np.array([choice.index for choice in choices.values()])
        self.simulator.start(slots[indexes >= 0], indexes[indexes >= 0])
        for slot, choice in choices.items():
            if choice.state is not None:
                set_task_state(self.simulator, slot, choice.state, choice.suite)
                ended[slot] = choice.suite.world.get_outcome(choice.state)
        self._queue.set_task_ids(slots, [choice.task_id for choice in choices.values()])

    def _build_info(self, success: np.ndarray) -> dict[str, Any]:
        has_task = self._queue.has_task
        info = {"success": success, "_success": has_task, "is_success": success, "_is_success": has_task}
        # TorchRL requires SAME_STEP for autoreset, and then every top-level value must be a tensor.
        if self.autoreset_mode is not _SAME_STEP:
            info["task_id"], info["_task_id"] = self._queue.task_ids, has_task
        return info

    def _validate_actions(self, actions: Any) -> np.ndarray:
        array = np.asarray(actions)
        if array.shape != (self.num_envs,) or array.dtype.kind not in "iu":
            raise InputError(f"actions must be {self.num_envs} integers, got {_format_array(array)}")
        if array.dtype is not _INT64 or not array.flags.carray:
            array = array.astype(np.int64)
        if not _is_in_range(array, len(self.action_names)):
            slot = np.flatnonzero((array < 0) | (array >= len(self.action_names)))[0]
            raise InputError(f"env {slot}: {make_action_error(int(array[slot]), self.action_names)}")
        return array

    def step(
        self, actions: Any, out: Sequence[np.ndarray] | None = None
    ) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Apply one action in each env.

        Args:
            actions: One index into `action_names` for each env.
            out: Four NumPy arrays to fill and return: observations, rewards, terminated and truncated.

        Returns:
            The observations, rewards, terminated, truncated and `info`.

        Raises:
            InputError: `actions` or `out` is invalid. No env is stepped.
            EpisodeError: The env has not been reset.
        """
        self._require_reset()
        if out is not None:
            _validate_out(out, self.num_envs, self.single_observation_space)
        actions, pending_outcomes = self._validate_actions(actions), self._pending_outcomes
        if pending_outcomes is not None and self.autoreset_mode is not _DISABLED:
            # The restarted slots are not in `_running` until after this step, so their actions are ignored.
            self.simulator.start(*self._queue.assign_tasks(pending_outcomes))
            pending_outcomes = self._pending_outcomes = None

        size = self.num_envs
        rewards, outcomes, flags = np.empty(size), np.empty(size, np.uint8), np.empty((3, size), bool)
        if out is None:
            observations = self.simulator.step(actions, self._running, rewards, outcomes)
        else:
            self.simulator.step(actions, self._running, rewards, outcomes, out=(observations := out[0]))
        if pending_outcomes is not None:
            outcomes |= pending_outcomes
        info = self._build_info(flags[2])
        if _split_outcomes(outcomes, self._queue.has_task, self._running, flags):
            if self.autoreset_mode is _SAME_STEP:
                observations, info = self._autoreset_same_step(outcomes, observations, info)
            else:
                self._pending_outcomes = outcomes
        if out is None:
            return observations, rewards, flags[0], flags[1], info
        if observations is not out[0]:
            out[0][...] = observations
        out[1][:], out[2][:], out[3][:] = rewards, flags[0], flags[1]
        return out[0], out[1], out[2], out[3], info

    def _autoreset_same_step(
        self, outcomes: np.ndarray, observations: Any, info: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        ended = outcomes != 0
        final_obs = make_object_array(self.num_envs)
        for slot in np.flatnonzero(ended).tolist():
            final_obs[slot] = deepcopy(observations[slot])
        masks = dict.fromkeys(("_task_id", "_success", "_is_success"), ended)
        final_info = info | {"task_id": self._queue.task_ids} | masks
        self.simulator.start(*self._queue.assign_tasks(outcomes))
        self._running = self._queue.has_task.copy()
        extra = {"final_obs": final_obs, "_final_obs": ended, "final_info": final_info, "_final_info": ended}
        return self.simulator.observe(), self._build_info(np.zeros(self.num_envs, bool)) | extra

    def _require_reset(self) -> None:
        if not self._started:
            raise EpisodeError("call reset first")

    @property
    def task_ids(self) -> np.ndarray:
        """The id of each env's current task, or `None` for an idle env. Later steps do not modify it."""
        return self._queue.task_ids

    @property
    def finished(self) -> bool:
        """Whether, with `order="once"`, every task has been played to its end."""
        return self._queue.is_exhausted and not self._running.any()

    def get_state(self, index: int | None = None) -> Any:
        """Return current states, which `reset(options={"state": ...})` accepts.

        Args:
            index: The index of one env, or None for all.

        Returns:
            The state of env `index`, or a list of all states.

        Raises:
            InputError: `index` is out of range.
            EpisodeError: The env has not been reset.
        """
        self._require_reset()
        if index is not None:
            return self.simulator.get_state(validate_int("index", index, self.num_envs))
        with disable_gc():
            return list(map(self.simulator.get_state, range(self.num_envs)))

    def snapshot(self, slots: Any = None) -> Snapshot:
        """Save episodes for `restore`, by copying packed arrays without building JSON states.

        Args:
            slots: The indexes of the envs to save, or None for all.

        Returns:
            A `Snapshot` with one episode for each slot.

        Raises:
            InputError: An index is out of range.
            EpisodeError: The env has not been reset.
        """
        self._require_reset()
        indexes = self._slots if slots is None else resolve_indexes(slots, self.num_envs)
        metadata = np.empty((len(indexes), 4), np.int64)
        metadata[:, OUTCOME] = 0 if self._pending_outcomes is None else self._pending_outcomes.take(indexes)
        return Snapshot(self.simulator.save_snapshot(indexes), self._queue.save(indexes, metadata), metadata)

    def restore(self, saved: Snapshot, slots: Any = None) -> tuple[Any, dict[str, Any]]:
        """Load saved episodes. An episode that had ended is restored as ended.

        Args:
            saved: A `Snapshot` with one episode for each slot, one for each group, or one for all.
            slots: The indexes of the envs to overwrite, or None for all.

        Returns:
            The observations and `info`, as `reset` returns them.

        Raises:
            InputError: `saved` is from another world, or its length does not fit `slots`.
            EpisodeError: The env has not been reset.
        """
        self._require_reset()
        if not isinstance(saved, Snapshot):
            raise InputError(f"saved must be a Snapshot, got {type(saved).__name__}")
        rules = self.simulator if isinstance(self.simulator, MixtureSimulator) else self.world
        if saved.simulator_snapshot.world_identity != rules.identity:
            raise InputError(f"saved must be a snapshot of {self.world.protocol}, got one of another world")
        indexes = self._slots if slots is None else resolve_indexes(slots, self.num_envs)
        if len(saved) != len(indexes):
            if len(saved) != 1 and len(saved) * self.group_size != len(indexes):
                raise InputError(f"saved must have 1 episode, or 1 per group or slot, got {len(saved):,}")
            saved = saved[np.arange(len(saved)).repeat(len(indexes) // len(saved))]
        self.simulator.load_snapshot(indexes, saved.simulator_snapshot)
        self._queue.restore(indexes, saved)
        ended = self._copy_pending_outcomes()
        ended[indexes] = saved.slot_metadata[:, OUTCOME]
        return self._resume_episodes(ended)

    def anchors(self, time: bool = True) -> Sequence[str | None]:
        """Return the `anchor_key` of each env's task and state.

        Args:
            time: Whether the keys include the step count.

        Returns:
            One key for each env, or None for an idle env.

        Raises:
            EpisodeError: The env has not been reset.
        """
        self._require_reset()
        return compute_anchors(self.simulator, self._slots, self._queue.task_ids.tolist(), time)

    def render(self) -> tuple[Any, ...]:
        self._require_reset()
        return tuple(self.simulator.render(slot) for slot in range(self.num_envs))


def make_vec(
    suite: SuitesLike = DEFAULT_SUITE,
    num_envs: int = 1,
    split: str | None = None,
    observation: str | None = None,
    **options: Any,
) -> VectorTaskEnv:
    """Create a Gymnasium vector env that steps `num_envs` episodes in one compiled call.

    Args:
        suite: As for `make`.
        num_envs: The number of parallel episodes.
        split: As for `make`.
        observation: As for `make`.
        **options: Those of `make`, and `group_size` (that many consecutive envs play the same task sequence)
            and `autoreset_mode` ("next_step", "same_step" or "disabled").

    Returns:
        A `VectorTaskEnv`.

    Raises:
        InputError: An argument is invalid, or the split is empty.
    """
    return VectorTaskEnv(suite, num_envs, split, observation, **options)
