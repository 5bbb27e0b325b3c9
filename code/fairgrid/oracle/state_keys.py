"""Stable keys of states, and the keys, milestones and metrics of packed states in bulk."""

import hashlib
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from fairgrid.oracle.stepper import Stepper
from fairgrid.worlds.base import SimulatorSnapshot, State, World
from fairgrid.worlds.poses import PoseSplitter

_MAX_CACHED_BYTES = 2**25  # of encodings


def _hash_encoding(encoding: bytes) -> str:
    return hashlib.sha256(encoding).hexdigest()[:32]


def state_key(world: World, state: State) -> str:
    """Hash a state, ignoring its step count.

    Args:
        world: The state's world.
        state: The state.

    Returns:
        32 hexadecimal digits. They are stable across versions, so logs may store them.
    """
    return _hash_encoding(world.encode_state(state | {"step_count": 0}))


class _BoardRecord(NamedTuple):
    """What the states with one board key and one outcome have in common."""

    suffix: bytes  # of the encoding, after the pose
    features: list[float]
    snapshot: SimulatorSnapshot  # keeps the board key valid


class SnapshotReader:
    """Reads packed states. In a `PoseSplitter` world it decodes only one state for each board."""

    def __init__(self, world: World, stepper: Stepper) -> None:
        self._world, self._stepper = world, stepper
        self._splitter = world if isinstance(world, PoseSplitter) else None
        self._records: dict[tuple[Hashable, int], _BoardRecord] = {}
        self._cached_bytes = 0

    def read_states(self, snapshot: SimulatorSnapshot, outcomes: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Return the `state_key` of each non-terminal state, and all states' milestone flags and metrics."""
        active = (outcomes == 0).nonzero()[0].tolist()
        if not self._splitter:
            states = self._stepper.decode_states(snapshot)
            features = np.array(list(map(self._get_features, states)), np.float64)
            return [state_key(self._world, states[row]) for row in active], features
        if self._cached_bytes > _MAX_CACHED_BYTES:
            self._records, self._cached_bytes = {}, 0
        prefixes, board_keys = self._splitter.split_poses(snapshot)
        keys = list(zip(board_keys, outcomes.tolist(), strict=True))
        if missing := {key: row for row, key in enumerate(keys) if key not in self._records}:
            examples = snapshot[np.array(list(missing.values()))]
            for (key, row), state in zip(missing.items(), self._stepper.decode_states(examples), strict=True):
                suffix = self._world.encode_state(state)[len(prefixes[row]) :]
                self._records[key] = _BoardRecord(suffix, self._get_features(state), examples)
                self._cached_bytes += len(suffix)
        records = list(map(self._records.__getitem__, keys))
        features = np.array([record.features for record in records], np.float64)
        return [_hash_encoding(prefixes[row] + records[row].suffix) for row in active], features

    def _get_features(self, state: State) -> list[float]:
        scorer = self._world.scorer
        reached = scorer.get_milestones(state)
        return [
            *(name in reached for name in self._world.spec.milestones),
            *scorer.get_metrics(state).values(),
        ]
