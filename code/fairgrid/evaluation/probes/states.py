"""The candidate states of a probe: states on a solution, and short random walks from them."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from fairgrid.evaluation.runs.tasks import select_task_ids
from fairgrid.suite.store import Suite
from fairgrid.suite.tasks import Task
from fairgrid.worlds.base import SINGLE_SLOT, Simulator, State, World
from fairgrid.worlds.questions import Question
from fairgrid.worlds.replay import iter_steps
from fairgrid.worlds.solver import require_solver

_MAX_TASKS, _MAX_WALKS_PER_TASK, _WALK_LENGTH = 256, 16, 7
_MAX_TOTAL_BYTES = 2**27  # of all encoded states, so that a large board gets fewer walks


class CandidateState(NamedTuple):
    """An encoded state, with the questions that can be asked about it."""

    task_id: str
    encoded: bytes
    status: tuple[str, ...]  # see `get_status_key`
    questions: dict[str, list[Question]]  # by name; generated eagerly, so most states are never decoded

    @property
    def state(self) -> State:
        """The decoded state, with `step_count` 0."""
        return msgspec.json.decode(self.encoded)


def get_status_key(world: World, state: State) -> tuple[str, ...]:
    """Return the values of the status lines, which are all that a prompt says of `state` beside the board."""
    return tuple(world.narrator.get_status(state).values())


def collect_states(suite: Suite, split: str, question_names: Sequence[str] = ()) -> list[CandidateState]:
    """Return distinct non-terminal states, in a shuffled order that depends only on the suite."""
    world, tasks = suite.world, suite[split]
    candidates: dict[tuple[str, bytes], CandidateState] = {}
    simulator = world.make_simulator([], 1, world.spec.cheapest_observation)
    for task_id in select_task_ids(tasks, _MAX_TASKS):
        for state in _iter_random_walks(simulator, tasks[tasks.get_index(task_id)]):
            state = state | {"step_count": 0}
            if (key := (task_id, world.encode_state(state))) not in candidates:
                questions = {
                    name: world.questions.generate(name, state) for name in question_names if world.questions
                }
                candidates[key] = CandidateState(*key, get_status_key(world, state), questions)
    distinct: dict[bytes, CandidateState] = {}
    for key in sorted(candidates, key=lambda key: hashlib.sha256(key[0].encode() + key[1]).digest()):
        distinct.setdefault(key[1], candidates[key])
    return list(distinct.values())


def _iter_random_walks(simulator: Simulator, task: Task) -> Iterator[State]:
    world, initial_state = simulator.world, task.initial_state
    rng = random.Random(task.task_id)  # only `random()` is stable across Python versions
    simulator.set_state(0, initial_state)
    solution = require_solver(world).best_win(initial_state)
    actions = solution.actions if solution else [0]
    capacity = _MAX_TOTAL_BYTES // (_MAX_TASKS * (1 + _WALK_LENGTH) * len(world.encode_state(initial_state)))
    walk_count = max(1, min(capacity, _MAX_WALKS_PER_TASK))
    starts = sorted(range(len(actions)), key=lambda _: rng.random())[:walk_count]
    steps = iter_steps(simulator, actions)
    for snapshot in [simulator.save_snapshot(SINGLE_SLOT) for step in steps if step.action_count in starts]:
        simulator.load_snapshot(SINGLE_SLOT, snapshot)
        walk = iter_steps(simulator, (int(rng.random() * len(world.actions)) for _ in range(_WALK_LENGTH)))
        yield from (simulator.get_state(0, copy=False) for step in walk if not step.outcome)
