import importlib
import unittest

import numpy as np
import pytest

from fairgrid.errors import InputError, UnsupportedError

test_utils = pytest.importorskip("dm_env.test_utils", reason="dm_env comes with the maze extra")
dm_env = importlib.import_module("fairgrid.adapters.dm_env")
pytestmark = pytest.mark.needs("memory_maze")


class _ConformanceMixin(test_utils.EnvironmentTestMixin):
    """dm_env's conformance tests, on episodes short enough to end during them."""

    def make_object_under_test(self):
        env = dm_env.make(self.suite, seed=0, **self.options)
        env.reset()
        state, reset = env.env.get_state(), env.env.reset
        env = dm_env.DmEnv(env.env)
        env.env.reset = lambda **_: reset(options={"state": state | {"step_count": state["max_steps"] - 5}})
        return env


def make_conformance_test(suite, **options):
    return type("Conformance", (_ConformanceMixin, unittest.TestCase), {"suite": suite, "options": options})


TestMaze = make_conformance_test("memory-maze-9x9", image_only_obs=False, global_observables=True)
TestContinuousMaze = make_conformance_test("memory-maze-9x9", discrete_actions=False)
TestDoorKey = make_conformance_test("doorkey-8x8", observation="view")


def test_discount_distinguishes_termination_from_truncation(doorkey, maze):
    env, task = dm_env.make(doorkey), doorkey["validation"][0]
    env.reset(task_id=task.task_id)
    *_, last = (env.step(action) for action in doorkey.world.solver.solve(task.initial_state))
    assert last.last() and last.discount == 0 and last.reward > 0

    env = dm_env.make(maze)
    env.reset(state=maze["validation"][0].initial_state | {"step_count": 999})
    last = env.step(0)
    assert last.last() and last.discount == 1
    assert env.step(0).first()


def test_a_seed_fixes_the_sequence_of_tasks(doorkey):
    def sample_task_ids(seed):
        env = dm_env.make(doorkey, seed=seed)
        return [env.reset() and env.env.task_id for _ in range(4)]

    assert sample_task_ids(1) == sample_task_ids(1) != sample_task_ids(2)
    assert len(set(sample_task_ids(1))) == 4


@pytest.mark.parametrize("action", [1, [0.0], [np.nan, 0.0], ["a", "b"], [[0], [0, 1]], None])
def test_invalid_controls_are_rejected(maze, action):
    env = dm_env.make(maze, observation="target", discrete_actions=False)
    env.reset()
    with pytest.raises(InputError, match="2 finite numbers"):
        env.step(action)


def test_a_grid_has_no_continuous_actions(doorkey):
    with pytest.raises(UnsupportedError, match="no continuous actions"):
        dm_env.make(doorkey, discrete_actions=False)
