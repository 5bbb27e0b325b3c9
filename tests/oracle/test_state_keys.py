import hashlib
import json

import numpy as np
import pytest

import fairgrid
from fairgrid.oracle import state_keys
from fairgrid.oracle.stepper import Stepper
from fairgrid.worlds.base import TRUNCATED


@pytest.mark.parametrize(
    "suite_name", ["doorkey-8x8-shifts", "lava-crossing", "multiroom", "babyai-balrog", "robocourier"]
)
def test_packed_states_have_the_keys_and_features_of_decoded_states(suite_name, monkeypatch):
    suite, rng = fairgrid.load_suite(suite_name), np.random.default_rng(0)
    world, starts = suite.world, [suite["validation"].states[index] for index in range(6)]
    stepper = Stepper(world, starts[0])
    reader, snapshot = state_keys.SnapshotReader(world, stepper), stepper.pack(starts)[np.arange(48) // 8]
    monkeypatch.setattr(state_keys, "_MAX_CACHED_BYTES", 20_000)
    for _ in range(20):
        snapshot, _, outcomes = stepper.step(snapshot, rng.integers(len(world.actions), size=len(snapshot)))
        outcomes &= ~np.uint8(TRUNCATED)
        keys, features = reader.read_states(snapshot, outcomes)
        expected_keys, expected_features = [], []
        for state in stepper.decode_states(snapshot):
            encoding = json.dumps(state, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
            expected_keys += [hashlib.sha256(encoding).hexdigest()[:32]] * (not world.get_outcome(state))
            flags = [name in world.scorer.get_milestones(state) for name in world.spec.milestones]
            expected_features.append([*flags, *world.scorer.get_metrics(state).values()])
        assert keys == expected_keys and features.tolist() == expected_features
        snapshot = stepper.reset_step_counts(snapshot[(outcomes == 0).nonzero()[0]])
    assert len(set(keys)) > 6
