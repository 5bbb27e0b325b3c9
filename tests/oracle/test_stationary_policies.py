import numpy as np
import pytest

import fairgrid
from fairgrid.oracle.policies import KnownPolicy
from fairgrid.oracle.probabilities import StationaryProbabilities


class RandomTablePolicy(KnownPolicy):
    fixed = True

    def __init__(self, exposes_table):
        self.exposes_table = exposes_table

    def bind(self, mdp):
        table = np.random.default_rng(0).dirichlet(np.ones(len(mdp.world.actions) + 1), mdp.nodes)
        return StationaryProbabilities(table) if self.exposes_table else lambda nodes, step: table[nodes]


@pytest.mark.parametrize("env", ["MiniGrid-LavaGapS5-v0", "robocourier"])
def test_table_kernels_equal_evaluation_and_sampling_by_step(env, tmp_path):
    suite = fairgrid.build_suite(tmp_path / "suite", env, seeds=range(3), validation=1, workers=1)
    oracle, task_id = fairgrid.Oracle(suite), suite["validation"].task_ids[0]
    policies = RandomTablePolicy(exposes_table=True), RandomTablePolicy(exposes_table=False)
    actual, expected = (oracle.table(task_id, 0.9, policy).values for policy in policies)
    assert expected.any() and np.allclose(actual, expected, rtol=1e-11, atol=1e-13)
    actual, expected = (oracle.sample(policy, [task_id], 32, seed=1) for policy in policies)
    assert actual.offsets.tolist() == expected.offsets.tolist()
    assert actual.actions.tolist() == expected.actions.tolist()
