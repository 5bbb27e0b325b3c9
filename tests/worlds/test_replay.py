import pytest

from fairgrid.worlds.base import SUCCESS
from fairgrid.worlds.replay import MilestoneTracker, iter_steps


@pytest.fixture
def initial_state(doorkey):
    return doorkey["train"][0].initial_state


@pytest.fixture
def simulator(doorkey, initial_state):
    simulator = doorkey.world.make_simulator([], 1, doorkey.world.spec.cheapest_observation)
    simulator.set_state(0, initial_state)
    return simulator


def test_steps_run_from_the_start_state_to_the_end_of_the_episode(simulator, initial_state):
    solution = simulator.world.solver.solve(initial_state)
    actions, steps = iter([*solution, 0, 1]), []
    for step in iter_steps(simulator, actions):
        assert simulator.get_state(0)["step_count"] == step.action_count
        steps.append(step)
    assert steps[:-1] == [(index, 0, 0) for index in range(len(solution))]
    assert steps[-1].outcome & SUCCESS and steps[-1].reward == pytest.approx(1 - 0.9 * len(solution) / 64)
    assert list(actions) == [0, 1]


def test_milestones_do_not_carry_over_to_the_next_episode(simulator, initial_state):
    world, tracker = simulator.world, MilestoneTracker(simulator)
    solution, milestones = world.solver.solve(initial_state), {"key", "door", "goal"}
    for actions, expected in (solution, milestones), ([0], set()), (solution, milestones):
        simulator.set_state(0, initial_state)
        for _ in iter_steps(simulator, actions):
            tracker.record_state()
        assert tracker.pop_milestones() == expected
