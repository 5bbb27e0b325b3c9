"""The step kernels are specialised by observation, and all specialisations have the same transitions."""

import pickle

import numpy as np
import pytest

from fairgrid.worlds.grid import simulator as grid_simulator

SLOT_COUNT = 3


def make_started_simulator(suite, slot_count, observation):
    tasks = [suite.candidates.states[index] for index in range(slot_count)]
    simulator = suite.world.make_simulator(tasks, slot_count, observation)
    simulator.start(np.arange(slot_count), np.arange(slot_count))
    return simulator


@pytest.mark.parametrize("observation", ["view", "grid", "rgb"])
def test_a_single_env_observes_like_a_batch_without_the_batch_kernel(doorkey, observation, monkeypatch):
    expected = make_started_simulator(doorkey, SLOT_COUNT, observation).observe()[0]
    monkeypatch.delattr(grid_simulator, "_step_batch")
    simulator = make_started_simulator(doorkey, 1, observation)
    assert np.array_equal(simulator.observe()[0], expected)
    assert simulator.get_state(0) == doorkey.candidates.states[0]


def test_disabling_observations_keeps_transitions_and_frames(doorkey):
    reference, simulator = (make_started_simulator(doorkey, 1, "view") for _ in range(2))
    simulator.disable_observations()
    simulator = pickle.loads(pickle.dumps(simulator))
    for action in doorkey.world.solver.solve(doorkey.candidates.states[0]):
        observation, reward, outcome = simulator.step_one(action)
        assert (observation.size, reward, outcome) == (0, *reference.step_one(action)[1:])
        assert simulator.get_state(0) == reference.get_state(0)
    assert reward > 0 and simulator.observe().shape == (1, 0)
    assert np.array_equal(simulator.render(0), reference.render(0))
