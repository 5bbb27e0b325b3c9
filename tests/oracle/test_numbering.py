import numpy as np
import pytest

import fairgrid
from fairgrid.oracle.numbering import StateIndexer
from fairgrid.oracle.stepper import Stepper


@pytest.mark.parametrize("name", ["doorkey-8x8", "babyai", "robocourier"])
def test_state_indices_match_a_dict_of_node_keys(name):
    suite, rng = fairgrid.load_suite(name), np.random.default_rng(0)
    envs = fairgrid.make_vec(suite, 64, "validation", suite.world.spec.cheapest_observation)
    envs.reset(options={"index": [0, 1, 2, 3] * 16})
    stepper = Stepper(suite.world, envs.get_state(0))
    indexer, expected = StateIndexer(stepper), {}
    for actions in rng.integers(len(suite.world.actions), size=(40, 64)):
        envs.step(actions)
        snapshot, group_ids = envs.snapshot().simulator_snapshot, rng.integers(2, size=64)
        keys = list(zip(stepper.get_node_keys(snapshot), group_ids.tolist(), strict=True))
        assert indexer.get_indices(snapshot, group_ids=group_ids).tolist() == [
            expected.get(key, -1) for key in keys
        ]
        assert indexer.get_indices(snapshot, True, group_ids).tolist() == [
            expected.setdefault(k, len(expected)) for k in keys
        ]
    assert 64 < len(indexer) == len(expected) < 40 * 64
