"""Steps and observes any number of packed states, without converting them to JSON."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fairgrid.worlds.base import (
    SINGLE_SLOT,
    Simulator,
    SimulatorSnapshot,
    State,
    TiledImages,
    TileRenderer,
    World,
)
from fairgrid.worlds.packed import PackedSimulator

_BATCH_BYTES = 2**20
_MIN_SLOTS, _MAX_SLOTS = 16, 2048


def get_text_fields(state: State) -> tuple[str, ...]:
    """Return a state's strings, such as its mission, which policies see but packed states omit."""
    return tuple(state[key] for key in sorted(state) if isinstance(state[key], str))


def concatenate_snapshots(parts: Sequence[SimulatorSnapshot]) -> SimulatorSnapshot:
    """Concatenate snapshots of one world."""
    columns = zip(*(part.columns for part in parts), strict=True)
    return SimulatorSnapshot(parts[0].world_identity, tuple(map(np.concatenate, columns)))


class Stepper:
    """Batched simulation of snapshots. The size of the state `example` determines the batch size.

    `observe` and `get_tiled_observations` require an `observation`.
    """

    def __init__(self, world: World, example: State, observation: str | None = None, **options: Any) -> None:
        self._world, self._options = world, options
        self._observation = observation
        self._simulators: dict[int, Simulator] = {}
        self._single_simulator = self._get_simulator(1)
        slot_count = _BATCH_BYTES // len(self.get_node_keys(self.pack([example]))[0])
        self.width = min(max(1 << slot_count.bit_length() >> 1, _MIN_SLOTS), _MAX_SLOTS)  # needs no padding
        self.space = self._single_simulator.space
        simulator = self._single_simulator
        self.step_count_index = simulator.step_count_index if isinstance(simulator, PackedSimulator) else None

    def _get_simulator(self, size: int) -> Simulator:
        if size not in self._simulators:
            observation = self._observation or self._world.spec.cheapest_observation
            self._simulators[size] = self._world.make_simulator([], size, observation, **self._options)
            if not self._observation:
                self._simulators[size].disable_observations()
        return self._simulators[size]

    def _load_simulator(self, snapshot: SimulatorSnapshot) -> Simulator:
        """Return a simulator with `snapshot` in its first slots, padded with copies to a power of 2."""
        slots = np.arange(1 << (len(snapshot) - 1).bit_length())
        simulator = self._get_simulator(len(slots))
        padded = snapshot if len(slots) == len(snapshot) else snapshot[slots.clip(max=len(snapshot) - 1)]
        simulator.load_snapshot(slots, padded)
        return simulator

    def iter_batches(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return (rows[first : first + self.width] for first in range(0, len(rows), self.width))

    def pack(self, states: Iterable[State]) -> SimulatorSnapshot:
        """Pack one or more states, with their step counts set to 0."""
        parts = []
        for state in states:
            self._single_simulator.set_state(0, state | {"step_count": 0})
            parts.append(self._single_simulator.save_snapshot(SINGLE_SLOT))
        return concatenate_snapshots(parts)

    def get_node_keys(self, snapshot: SimulatorSnapshot) -> list[bytes]:
        return self._single_simulator.get_node_keys(snapshot)[0]

    def get_step_counts(self, snapshot: SimulatorSnapshot) -> list[int]:
        return self._single_simulator.get_node_keys(snapshot)[1].tolist()

    def reset_step_counts(self, snapshot: SimulatorSnapshot) -> SimulatorSnapshot:
        """Return `snapshot` with its step counts set to 0."""
        if self.step_count_index is None:
            states = np.fromiter(self.decode_states(snapshot), object)
            return SimulatorSnapshot(snapshot.world_identity, (states,))
        heads, *others = snapshot.columns
        (heads := heads.copy())[:, self.step_count_index] = 0
        return SimulatorSnapshot(snapshot.world_identity, (heads, *others))

    def decode_states(self, snapshot: SimulatorSnapshot) -> list[State]:
        """Return the states with step counts of 0. They share objects, so they must not be modified."""
        if self.step_count_index is None:  # an unpacked snapshot holds the states themselves
            return [state | {"step_count": 0} for state in snapshot.columns[0]]
        simulator = self._load_simulator(snapshot)
        return [simulator.get_state(slot, copy=False) | {"step_count": 0} for slot in range(len(snapshot))]

    def observe(self, snapshot: SimulatorSnapshot) -> Any:
        return self._load_simulator(snapshot).observe()[: len(snapshot)]

    def get_tiled_observations(self, snapshot: SimulatorSnapshot) -> TiledImages | None:
        """Return `TileRenderer.get_tiled_observations` for these states, or None if unsupported."""
        simulator = self._load_simulator(snapshot)
        tiled = simulator.get_tiled_observations() if isinstance(simulator, TileRenderer) else None
        return tiled and tiled._replace(scenes=tiled.scenes[: len(snapshot)])

    def step(
        self, snapshot: SimulatorSnapshot, actions: np.ndarray
    ) -> tuple[SimulatorSnapshot, np.ndarray, np.ndarray]:
        """Step non-terminal states, and return the next states, the rewards and the outcomes."""
        simulator, count = self._load_simulator(snapshot), len(snapshot)
        size = 1 << (count - 1).bit_length()
        rewards, outcomes = np.empty(size), np.empty(size, np.uint8)
        simulator.step(np.resize(actions.astype(np.int64), size), np.arange(size) < count, rewards, outcomes)
        return simulator.save_snapshot(np.arange(count)), rewards[:count], outcomes[:count]


class DecodedStates(Sequence[State]):
    """The results of `Stepper.decode_states`, which is called on the first access to one of them."""

    def __init__(self, stepper: Stepper, snapshot: SimulatorSnapshot) -> None:
        self._stepper, self._snapshot = stepper, snapshot

    @cached_property
    def _states(self) -> list[State]:
        return self._stepper.decode_states(self._snapshot)

    def __len__(self) -> int:
        return len(self._snapshot)

    def __getitem__(self, index: Any) -> Any:
        return self._states[index]
