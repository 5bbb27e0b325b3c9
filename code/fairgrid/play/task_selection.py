"""Task selection and argument validation shared by the single, vector and table envs."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

from fairgrid.errors import EpisodeError, InputError
from fairgrid.play.mixture_simulator import MixtureSimulator
from fairgrid.play.task_sampler import TaskSampler
from fairgrid.suite.mixture import Mixture, get_member, get_members
from fairgrid.suite.split import Split
from fairgrid.suite.store import Suite
from fairgrid.suite.tasks import compute_task_id
from fairgrid.validation import validate_choice, validate_int
from fairgrid.worlds.base import Simulator, State

Order = Literal["random", "once"]
_RESET_OPTIONS = ("task_id", "index", "state")


class TaskChoice(NamedTuple):
    """The task that a reset starts: an `index` into the split, or -1 and a `state`."""

    task_id: str
    index: int  # type: ignore[assignment]
    state: State | None
    suite: Suite  # the task's own suite, which in a mixture is a member


def set_task_state(simulator: Simulator, slot: int, state: State, suite: Suite) -> None:
    """Set the state of `slot` to `state`, which belongs to `suite`."""
    if isinstance(simulator, MixtureSimulator):
        simulator.set_state(slot, state, suite)
    else:
        simulator.set_state(slot, state)


class TaskSelector:
    """Resolves reset options to tasks of one split."""

    def __init__(self, suite: Suite | Mixture, split: str | None, order: Order) -> None:
        self.suite = suite
        self.members = get_members(suite)
        self.world = self.members[0].world
        self.tasks: Split = self.suite[split or "train"]
        self.is_single_pass = validate_choice("order", order, get_args(Order)) == "once"
        # An env created for one split must never play a task of another.
        self._allows_any_split = split is None
        self._first_seed: int | None = None
        if not self.tasks:
            raise InputError(f"the {self.tasks.name} split of {self.suite.name} is empty")

    @cached_property
    def sampler(self) -> TaskSampler:
        return TaskSampler(self.tasks, len(self.tasks))

    def make_simulator(self, size: int, observation: str | None, copy: bool, **options: Any) -> Simulator:
        """Create the simulator of the split's tasks. Members with the same rules share their world's own."""
        suite, observation = self.suite, self.resolve_observation(observation)
        if isinstance(suite, Mixture) and len(suite.rule_groups) > 1:
            return MixtureSimulator(suite, suite[self.tasks.name], size, observation, copy, **options)
        return self.world.make_simulator(self.tasks.states, size, observation, copy, **options)

    def should_restart(self, seed: int | None) -> bool:
        """Decide whether a reset with `seed` restarts the task sequence.

        Returns:
            In a single pass, True only if `seed` repeats the first seed, so that a loop with a new seed for
            each episode still advances. Otherwise, True for any seed.
        """
        is_repeated = seed is not None and seed == self._first_seed
        if self._first_seed is None:
            self._first_seed = seed
        return is_repeated if self.is_single_pass else seed is not None

    def make_exhausted_error(self) -> EpisodeError:
        return EpisodeError(
            f"all {len(self.tasks):,} tasks of {self.tasks.name} have been played once "
            "(order='once'); reset with the first seed to restart the pass"
        )

    def resolve_observation(self, name: str | None) -> str:
        name = name or self.world.observations[0]
        for member in self.members:
            label = f"observation (for {member.name})" if len(self.members) > 1 else "observation"
            name = validate_choice(label, name, member.world.observations)
        return str(name)

    def select(self, options: Mapping[str, Any]) -> TaskChoice:
        """Select a task by `task_id`, `index` or `state`. With `state`, `task_id` is only a label."""
        if unknown := options.keys() - _RESET_OPTIONS:
            raise InputError(f"unknown reset option {min(unknown)!r}; expected one of {_RESET_OPTIONS}")
        if "index" in options:
            if len(options) > 1:
                raise InputError(f"give index, or task_id or state, but not both; got {list(options)}")
            return self.select_by_index(validate_int("index", options["index"], len(self.tasks)))
        if "state" in options:
            return self._select_by_state(options)
        return self._select_by_id(options["task_id"])

    def select_by_index(self, index: int) -> TaskChoice:
        suite = self.suite
        member = suite[self.tasks.name].members[index] if isinstance(suite, Mixture) else suite
        return TaskChoice(self.tasks.task_ids[index], index, None, member)

    def _select_by_state(self, options: Mapping[str, Any]) -> TaskChoice:
        state = options["state"]
        if "task_id" in options:
            task_id, _, _, member = self._select_by_id(options["task_id"])
        else:
            task_id = ""
            member = self.suite.infer_member(state) if isinstance(self.suite, Mixture) else self.suite
        member.world.validate_state(state)
        return TaskChoice(task_id or compute_task_id(member.world, state), -1, state, member)

    def _select_by_id(self, task_id: str) -> TaskChoice:
        tasks = self.tasks
        # A prefix must be unique across all selectable splits. A full id in this split needs no such check.
        if self._allows_any_split and not (
            isinstance(task_id, str) and len(task_id) == 64 and tasks.find_by_prefix(task_id)
        ):
            task = (member := get_member(self.suite, task_id)).task(task_id)
            return TaskChoice(task.task_id, -1, task.initial_state, member)
        return self.select_by_index(tasks.get_index(task_id))
