"""The fields of `Rollouts` that need a simulator: next states, milestones and the states' texts.

Few methods read them, so they are computed on first access.
"""

import functools
import threading
from typing import Any, NamedTuple

import numpy as np

from fairgrid.credit.rollouts import factorize
from fairgrid.oracle.trajectories import Labels, Trajectories
from fairgrid.suite.store import Suite
from fairgrid.worlds.base import TERMINATED, Simulator, start_task
from fairgrid.worlds.replay import iter_steps

_BEFORE_ACTION = -1


class _StateRecord(NamedTuple):
    node_key: bytes
    milestones: tuple[str, ...]
    text: str


class _Transitions(NamedTuple):
    next_states: np.ndarray
    milestones: np.ndarray
    texts: dict[int, str]  # by state index


class TransitionCache:
    """Replays episodes of one suite, skipping those whose states it has already recorded.

    All labels passed to one cache must come from the same state graphs.
    """

    def __init__(self, suite: Suite) -> None:
        self._suite, self._world, self._lock = suite, suite.world, threading.Lock()
        self._has_text = "text" in suite.world.observations
        # By (task, graph node, action): the state after that action, or with _BEFORE_ACTION the node itself.
        self._records: dict[tuple[int, ...], _StateRecord] = {}

    def get_rollout_fields(
        self, episodes: Trajectories, labels: Labels, states: np.ndarray
    ) -> dict[str, Any]:
        """Return keyword arguments for `Rollouts`. `states` is the state index before each step."""
        compute_once = functools.cache(lambda: self._compute_transitions(episodes, labels, states))

        def get_transitions() -> _Transitions:
            with self._lock:  # methods are graded in several threads
                return compute_once()

        return {
            "states": states,
            "successes": labels.success,
            "truncations": labels.outcome & TERMINATED == 0,
            "next_states": lambda: get_transitions().next_states,
            "milestones": lambda: get_transitions().milestones,
            "describe_state": (lambda state: get_transitions().texts[state]) if self._has_text else None,
        }

    @functools.cached_property
    def _simulator(self) -> Simulator:
        return self._world.make_simulator(
            self._suite.candidates.states, 1, self._world.spec.cheapest_observation
        )

    def _record_episode(self, task: int, nodes: list[int], actions: list[int]) -> None:
        simulator, world = self._simulator, self._world
        start_task(simulator, task)
        keys = [*((task, node, _BEFORE_ACTION) for node in nodes), (task, nodes[-1], actions[-1])]
        for key, _ in zip(keys, iter_steps(simulator, actions), strict=True):
            if key not in self._records:
                state = simulator.get_state(0, copy=False)
                text = world.narrator.describe(state) if self._has_text else ""
                self._records[key] = _StateRecord(
                    simulator.get_node_key(0), world.scorer.get_milestones(state), text
                )

    def _compute_transitions(
        self, episodes: Trajectories, labels: Labels, states: np.ndarray
    ) -> _Transitions:
        lengths, nodes, actions = np.diff(episodes.offsets), labels.situation, episodes.actions
        step_episodes = np.arange(len(lengths)).repeat(lengths)
        tasks, last_steps = episodes.tasks[step_episodes], episodes.offsets[1:][lengths > 0] - 1

        def get_record(step: int, action: int) -> _StateRecord:
            key = tasks.item(step), nodes.item(step), action
            if key not in self._records:
                steps = slice(*episodes.offsets[step_episodes[step] :][:2])
                self._record_episode(key[0], nodes[steps].tolist(), actions[steps].tolist())
            return self._records[key]

        # One record for each distinct (task, node), then one for each episode's final state.
        _, first_steps, rows = np.unique(factorize(tasks, nodes), return_index=True, return_inverse=True)
        records = [get_record(step, _BEFORE_ACTION) for step in first_steps.tolist()]
        records += [get_record(step, actions.item(step)) for step in last_steps.tolist()]
        next_rows = np.roll(rows, -1)
        next_rows[last_steps] = np.arange(len(first_steps), len(records))
        record_tasks = tasks[np.concatenate([first_steps, last_steps])].tolist()
        keys = [(task, record.node_key) for task, record in zip(record_tasks, records, strict=True)]
        indexes = dict(zip(keys, states[first_steps].tolist(), strict=False))
        first_unused = int(states.max(initial=-1)) + 1 - len(indexes)
        record_states = [indexes.setdefault(key, first_unused + len(indexes)) for key in keys]

        milestones = np.zeros(len(actions), bool)
        milestones[last_steps] = labels.success[lengths > 0]
        for name in self._world.spec.milestones:
            holds = np.array([name in record.milestones for record in records], bool)
            held_counts = np.concatenate([[0], holds[rows].cumsum()])
            milestones |= holds[next_rows] & (held_counts[1:] == held_counts[episodes.offsets[step_episodes]])
        next_states = np.array(record_states, np.int64)[next_rows]
        next_states.flags.writeable = milestones.flags.writeable = False
        texts = {state: record.text for state, record in zip(record_states, records, strict=True)}
        return _Transitions(next_states, milestones, texts)
