"""The single Gymnasium env."""

import dataclasses
from operator import index
from typing import Any

import gymnasium

from fairgrid.errors import EpisodeError, InputError
from fairgrid.play.anchors import compute_anchors
from fairgrid.play.task_selection import Order, TaskChoice, TaskSelector, set_task_state
from fairgrid.play.wrappers import MiniGridHints, add_minigrid_hints
from fairgrid.registration import ANY_SUITE_ID
from fairgrid.suite.mixture import Mixture, SuitesLike, load_suites, parse_weights
from fairgrid.suite.shipped import DEFAULT_SUITE
from fairgrid.suite.store import Suite
from fairgrid.validation import validate_choice
from fairgrid.worlds.base import SINGLE_SLOT, SUCCESS, TERMINATED, TRUNCATED, EnvLike, State, start_task

Step = tuple[Any, float, bool, bool, dict[str, Any]]

_NOT_STARTED = -1
_OUTCOME_FLAGS = [tuple(bool(bits & flag) for flag in (TERMINATED, TRUNCATED, SUCCESS)) for bits in range(8)]


class TaskEnv(MiniGridHints, gymnasium.Env[Any, Any]):
    """The Gymnasium env that `fairgrid.make` returns. It takes the same arguments.

    `info` holds `task_id`, `success` and `is_success`, and never oracle values. `is_success` equals
    `success`; Stable-Baselines3 reads that key.

    For a mixture, `task_suite` and `world` are those of the current task.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012 (Gymnasium's convention)

    def __init__(
        self,
        suite: SuitesLike = DEFAULT_SUITE,
        split: str | None = None,
        observation: str | None = None,
        *,
        order: Order = "random",
        copy: bool = True,
        revision: str | None = None,
        env: EnvLike | None = None,
        engine: str | None = None,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        suite = load_suites(suite, revision=revision, env=env, engine=engine)
        self._selector = selector = TaskSelector(suite, split, order)
        self.suite, self.world, self.tasks = selector.suite, selector.world, selector.tasks
        self.render_mode = validate_choice("render_mode", render_mode, (None, "rgb_array"))
        self.task_suite = selector.members[0]
        self.simulator = selector.make_simulator(1, observation, copy, **options)
        self.action_names = self.world.actions
        self.action_space = gymnasium.spaces.Discrete(len(self.action_names))
        self.observation_space = add_minigrid_hints(self.simulator.space)
        self.task_id = ""
        self._outcome = _NOT_STARTED
        self._played_count = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start an episode on a random task or, with `order="once"`, on the next task of the split.

        Args:
            seed: The seed of the task sequence.
            options: Selects the task by `task_id` (or a unique prefix), by `index` in the split, or by
                `state`.

        Returns:
            The first observation and `info`.

        Raises:
            InputError: `options` has an unknown key, or names no valid task or state.
            EpisodeError: `order` is "once" and every task has been played.
        """
        super().reset(seed=seed)
        if self._selector.should_restart(seed):
            self._played_count = 0
        choice = self._selector.select(options) if options else self._select_next_task()
        if choice.state is None:
            start_task(self.simulator, choice.index)
            self.task_id, self._outcome = choice.task_id, 0
            self.task_suite, self.world = choice.suite, choice.suite.world
        else:
            self._set_state(choice.task_id, choice.state, choice.suite)
        success = _OUTCOME_FLAGS[self._outcome][2]
        info = {"task_id": self.task_id, "success": success, "is_success": success}
        return self.simulator.observe()[0], info

    def _set_state(self, task_id: str, state: State, suite: Suite) -> None:
        set_task_state(self.simulator, 0, state, suite)
        self.task_suite, self.world = suite, suite.world
        self.task_id, self._outcome = task_id, self.world.get_outcome(state)

    def _select_next_task(self) -> TaskChoice:
        if not self._selector.is_single_pass:
            return self._selector.select_by_index(self._selector.sampler.sample_index(self.np_random))
        if self._played_count == len(self.tasks):
            raise self._selector.make_exhausted_error()
        self._played_count += 1
        return self._selector.select_by_index(self._played_count - 1)

    def step(self, action: Any) -> Step:
        """Apply one action.

        Args:
            action: An index into `action_names`.

        Returns:
            The observation, reward, terminated, truncated and `info`.

        Raises:
            InputError: `action` is not a valid index.
            EpisodeError: The env has not been reset, or the episode has ended.
        """
        return self._advance(validate_action(action, self.action_names))

    def skip(self) -> Step:
        """Spend one step without acting, as an invalid reply does.

        Returns:
            The same tuple as `step`.

        Raises:
            EpisodeError: The env has not been reset, or the episode has ended.
        """
        return self._advance(len(self.action_names))

    def _advance(self, action: int) -> Step:
        if self._outcome:
            self._require_reset()
            raise EpisodeError("the episode has ended; call reset before stepping again")
        observation, reward, self._outcome = self.simulator.step_one(action)
        terminated, truncated, success = _OUTCOME_FLAGS[self._outcome]
        info = {"task_id": self.task_id, "success": success, "is_success": success}
        return observation, reward, terminated, truncated, info

    def _require_reset(self) -> None:
        if self._outcome == _NOT_STARTED:
            raise EpisodeError("call reset first")

    def get_state(self) -> State:
        """Return the current state, in the format of a task's `initial_state`.

        Returns:
            JSON data that `reset` and `restore_native` accept in any process.

        Raises:
            EpisodeError: The env has not been reset.
        """
        self._require_reset()
        return self.simulator.get_state(0)

    def anchor(self, time: bool = True) -> str:
        """Return the `anchor_key` of the current task and state.

        Args:
            time: Whether the key includes the step count.

        Returns:
            A string of 20 hexadecimal characters.

        Raises:
            EpisodeError: The env has not been reset.
        """
        self._require_reset()
        return compute_anchors(self.simulator, SINGLE_SLOT, [self.task_id], time)[0]

    def render(self) -> Any:
        self._require_reset()
        return self.simulator.render(0)

    def png(self) -> bytes:
        """Encode the frame that `render` returns.

        Returns:
            The bytes of a PNG file.

        Raises:
            EpisodeError: The env has not been reset.
        """
        self._require_reset()
        return self.simulator.encode_png(0)


def validate_action(action: Any, names: tuple[str, ...]) -> int:
    """Return `action` as an int, or raise InputError unless it is an index into `names`."""
    try:
        action_index = index(action)
    except TypeError:
        action_index = -1
    if not 0 <= action_index < len(names):
        raise make_action_error(action, names)
    return action_index


def make_action_error(action: Any, names: tuple[str, ...]) -> InputError:
    """Return the error for an `action` that is not an index into `names`."""
    choices = ", ".join(f"{action_index} {name}" for action_index, name in enumerate(names))
    return InputError(f"action must be an integer index ({choices}), got {action!r:.80}")


def make(
    suite: SuitesLike = DEFAULT_SUITE,
    split: str | None = None,
    observation: str | None = None,
    **options: Any,
) -> TaskEnv:
    """Create a Gymnasium env that plays a suite's frozen tasks, one at a time.

    Args:
        suite: A shipped name, a directory, a loaded suite, or a Hub id with `revision`. A list of them,
            or a dict of their weights, is a mixture.
        split: "train" or "validation". If None, tasks are sampled from "train" and any task can be selected
            by id.
        observation: One of the world's `observations`. The default is the first ("rgb" for MiniGrid).
        **options: `order` ("random" or "once"), `copy`, `revision`, `render_mode`, `env` (the class of a
            hosted world), `engine` ("fast" for Memory Maze), and the world's own, such as `tile_size`.

    Returns:
        A `TaskEnv` whose `spec` recreates it.

    Raises:
        InputError: An argument is invalid, the split is empty, or the members of a mixture differ in
            their actions or observation spaces.
    """
    env = TaskEnv(suite, split, observation, **options)
    if not isinstance(env.suite, Mixture):
        ((suite, _),) = parse_weights(suite)
        if isinstance(suite, Suite) and (engine := env.world.config.get("engine")):
            # A config stores version 1 as "fast", but as an argument "fast" selects the latest version.
            options["engine"] = "fast-v1" if engine == "fast" else engine
        if not isinstance(suite, str):  # the resolved directory is already verified and has no revision
            suite = str(env.suite.directory)
            options.pop("revision", None)
    arguments = {"suite": suite, "split": split, "observation": observation}
    env.spec = dataclasses.replace(gymnasium.spec(ANY_SUITE_ID), kwargs=arguments | options)
    return env
