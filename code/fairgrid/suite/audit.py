"""Measures the overlap between a validation split and a training split."""

import hashlib
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from fairgrid.errors import InputError
from fairgrid.progress import make_progress_bar
from fairgrid.suite.manifest import SOLUTIONS
from fairgrid.suite.store import Suite
from fairgrid.suite.tasks import Task
from fairgrid.worlds.base import SimilarityLevel, State, World
from fairgrid.worlds.replay import iter_steps

_STATE_LEVELS: tuple[SimilarityLevel, ...] = "group", "scene", "board", "layout"


class Overlap(NamedTuple):
    """The number of validation items that also occur in training, out of all validation items."""

    shared: int
    total: int


class _SimilarityKeys(NamedTuple):
    """The keys of a task at each similarity level, finest first. Field names are output keys."""

    task: str
    picture: str
    group: bytes
    scene: bytes
    board: bytes
    layout: bytes


def _compute_similarity_keys(world: World, task: Task) -> _SimilarityKeys:
    keys = (world.get_similarity_key(task.initial_state, level) for level in _STATE_LEVELS)
    return _SimilarityKeys(task.task_id, task.metadata["image_sha256"], *keys)


def _count_overlap(items: Collection[Hashable], unseen: set[Any]) -> Overlap:
    return Overlap(sum(item not in unseen for item in items), len(items))


def _iter_solution_states(suite: Suite, tasks: Iterable[Task], overrides: State) -> Iterator[bytes]:
    """Yield a hash of each state on the tasks' reference solutions, ignoring the step count."""
    world, solutions = suite.world, suite.reference_solutions()
    simulator = world.make_simulator([], 1, world.spec.cheapest_observation, copy=False)
    for task in tasks:
        if task.task_id not in solutions:
            raise InputError(f"{SOLUTIONS}: task {task.task_id[:12]} has no reference solution")
        simulator.set_state(0, task.initial_state | overrides)
        solution = solutions[task.task_id]
        for _ in zip(solution, iter_steps(simulator, solution), strict=False):
            yield hashlib.sha256(simulator.get_node_key(0)).digest()


def audit_suite(suite: Suite, against: Suite | None = None) -> dict[str, Overlap]:
    """Compare the validation split of `suite` with a training split.

    Args:
        suite: The suite whose validation split is audited.
        against: The suite that supplies the training split. The default is `suite`.

    Returns:
        The overlap of validation tasks at each similarity level, and of "distinct_layouts". If both worlds
            are runnable and have a solver, also that of the "solution_states" on reference solutions.
    """
    train_suite = suite if against is None else against
    train, validation = train_suite["train"], list(suite["validation"])
    task_keys = [_compute_similarity_keys(suite.world, task) for task in validation]
    unseen = {level: {getattr(keys, level) for keys in task_keys} for level in _SimilarityKeys._fields}
    layouts = set(unseen["layout"])
    train_indexes = []  # of tasks with a validation layout; actions never change a layout
    budgets = {task.initial_state["max_steps"] for task in validation}
    with make_progress_bar("Auditing", len(train)) as progress_bar:
        for index, task in enumerate(train):
            train_keys = _compute_similarity_keys(train_suite.world, task)
            for values, value in zip(unseen.values(), train_keys, strict=True):
                values.discard(value)
            if train_keys.layout in layouts:
                train_indexes.append(index)
                budgets.add(task.initial_state["max_steps"])
            progress_bar.update()

    overlaps = {
        level: _count_overlap([getattr(keys, level) for keys in task_keys], unseen[level]) for level in unseen
    }
    overlaps["distinct_layouts"] = _count_overlap(layouts, unseen["layout"])
    if all(world.solver and world.spec.is_runnable for world in (suite.world, train_suite.world)):
        overrides = {"max_steps": max(budgets)} if len(budgets) > 1 else {}
        states = list(_iter_solution_states(suite, validation, overrides))
        train_tasks = (train[index] for index in train_indexes)
        train_states = _iter_solution_states(train_suite, train_tasks, overrides)
        overlaps["solution_states"] = _count_overlap(states, set(states).difference(train_states))
    return overlaps
