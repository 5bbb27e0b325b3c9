"""The simulator of a mixture whose members have different rules."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from fairgrid.suite.mixture import MixedSplit, Mixture, require_equal
from fairgrid.suite.store import Suite
from fairgrid.worlds.base import SINGLE_SLOT, Simulator, SimulatorSnapshot, State, store_observations


class _StateSubset(Sequence[State]):
    def __init__(self, states: Sequence[State], indexes: np.ndarray) -> None:
        self._states, self._indexes = states, indexes.tolist()

    def __len__(self) -> int:
        return len(self._indexes)

    def __getitem__(self, index: Any) -> Any:
        return self._states[self._indexes[index]]


def _merge_observations(mask: np.ndarray, selected: Any, others: Any) -> Any:
    """Return a batch with the observations of `selected` where `mask` is set, and of `others` elsewhere."""
    if isinstance(selected, dict):
        return {key: _merge_observations(mask, selected[key], others[key]) for key in selected}
    if isinstance(selected, tuple):
        return tuple(selected[slot] if mask[slot] else others[slot] for slot in range(len(mask)))
    merged = others.copy()
    merged[mask] = selected[mask]
    return merged


class MixtureSimulator(Simulator):
    """Holds one simulator of `size` slots for each of `Mixture.rule_groups`, and routes each slot to one."""

    def __init__(
        self, mixture: Mixture, tasks: MixedSplit, size: int, observation: str, copy: bool, **options: Any
    ) -> None:
        self._mixture, self.world = mixture, mixture.members[0].world
        self._task_groups = tasks.rules_indexes
        self._local_indexes = np.empty(len(tasks), np.int64)  # of each task, in its group's simulator
        self._slot_groups = np.zeros(size, np.int64)
        self._simulators: list[Simulator] = []
        for group, member in enumerate(mixture.rule_groups):
            indexes = np.flatnonzero(self._task_groups == group)
            self._local_indexes[indexes] = np.arange(len(indexes))
            states = _StateSubset(tasks.states, indexes) if len(indexes) else [member.candidates.states[0]]
            simulator = member.world.make_simulator(states, size, observation, copy, **options)
            simulator.start(np.arange(size), np.zeros(size, np.int64))  # so that every slot can be observed
            self._simulators.append(simulator)
        self.space = self._get_common_space(observation)
        self.identity = b"".join(member.world.identity for member in mixture.rule_groups)

    def _get_common_space(self, observation: str) -> spaces.Space[Any]:
        groups = self._mixture.rule_groups
        member_spaces = {
            member: simulator.space for member, simulator in zip(groups, self._simulators, strict=True)
        }
        text_spaces = [space for space in member_spaces.values() if isinstance(space, spaces.Text)]
        if len(text_spaces) < len(groups):
            require_equal(f"{observation} observation space", groups, member_spaces.__getitem__)
            return self._simulators[0].space
        return spaces.Text(
            max(space.max_length for space in text_spaces),
            min_length=min(space.min_length for space in text_spaces),
            charset="".join(sorted(set().union(*(space.character_set for space in text_spaces)))),
        )

    def _iter_groups(self, groups: np.ndarray) -> Iterator[tuple[int, Simulator, np.ndarray]]:
        """Yield the index, the simulator and the mask of each group that occurs in `groups`."""
        for group, simulator in enumerate(self._simulators):
            if (mask := groups == group).any():
                yield group, simulator, mask

    def _get_simulator(self, slot: int) -> Simulator:
        return self._simulators[self._slot_groups.item(slot)]

    def start(self, slots: np.ndarray, tasks: np.ndarray) -> None:
        self._slot_groups[slots] = groups = self._task_groups[tasks]
        for _, simulator, mask in self._iter_groups(groups):
            simulator.start(slots[mask], self._local_indexes[tasks[mask]])

    def set_state(self, slot: int, state: State, member: Suite | None = None) -> None:
        """Set the state of `slot`, with the rules of `member` or else the only rules that accept `state`."""
        group = self._mixture.get_rules_index(member or self._mixture.infer_member(state))
        self._simulators[group].set_state(slot, state)
        self._slot_groups[slot] = group

    def get_state(self, slot: int, copy: bool = True) -> State:
        return self._get_simulator(slot).get_state(slot, copy)

    def save_snapshot(self, slots: np.ndarray) -> SimulatorSnapshot:
        """Return a snapshot whose columns are the groups, and then the columns of each simulator."""
        columns = (simulator.save_snapshot(slots).columns for simulator in self._simulators)
        return SimulatorSnapshot(self.identity, (self._slot_groups[slots], *itertools.chain(*columns)))

    def _iter_snapshots(
        self, snapshot: SimulatorSnapshot
    ) -> Iterator[tuple[Simulator, np.ndarray, SimulatorSnapshot]]:
        """Yield each simulator that has rows in `snapshot`, their indexes, and its own snapshot of them."""
        column_counts = (len(simulator.save_snapshot(SINGLE_SLOT).columns) for simulator in self._simulators)
        offsets = list(itertools.accumulate(column_counts, initial=1))
        for group, simulator, mask in self._iter_groups(snapshot.columns[0]):
            rows, columns = np.flatnonzero(mask), snapshot.columns[offsets[group] : offsets[group + 1]]
            yield simulator, rows, SimulatorSnapshot(simulator.world.identity, columns)[rows]

    def load_snapshot(self, slots: np.ndarray, snapshot: SimulatorSnapshot) -> None:
        for simulator, rows, group_snapshot in self._iter_snapshots(snapshot):
            simulator.load_snapshot(slots[rows], group_snapshot)
        self._slot_groups[slots] = snapshot.columns[0]

    def get_node_keys(
        self, snapshot: SimulatorSnapshot, unpadded: bool = False
    ) -> tuple[list[bytes], np.ndarray]:
        keys, step_counts = np.empty(len(snapshot), object), np.empty(len(snapshot), np.int64)
        for simulator, rows, group_snapshot in self._iter_snapshots(snapshot):
            group_keys, step_counts[rows] = simulator.get_node_keys(group_snapshot, unpadded)
            keys[rows] = np.fromiter(group_keys, object)
        return keys.tolist(), step_counts

    def observe(self) -> Any:
        observations = None
        for _, simulator, mask in self._iter_groups(self._slot_groups):
            batch = simulator.observe()
            observations = batch if observations is None else _merge_observations(mask, batch, observations)
        return observations

    def step(
        self,
        actions: np.ndarray,
        active: np.ndarray,
        rewards: np.ndarray,
        outcomes: np.ndarray,
        out: np.ndarray | None = None,
    ) -> Any:
        observations, group_rewards, group_outcomes = None, np.empty_like(rewards), np.empty_like(outcomes)
        for _, simulator, mask in self._iter_groups(self._slot_groups):
            batch = simulator.step(actions, active & mask, group_rewards, group_outcomes)
            observations = batch if observations is None else _merge_observations(mask, batch, observations)
            np.copyto(rewards, group_rewards, where=mask)
            np.copyto(outcomes, group_outcomes, where=mask)
        return store_observations(observations, out)

    def step_one(self, action: int) -> tuple[Any, float, int]:
        return self._get_simulator(0).step_one(action)

    def get_node_key(self, slot: int) -> bytes:
        return self._get_simulator(slot).get_node_key(slot)

    def render(self, slot: int) -> np.ndarray:
        return self._get_simulator(slot).render(slot)

    def encode_png(self, slot: int) -> bytes:
        return self._get_simulator(slot).encode_png(slot)
