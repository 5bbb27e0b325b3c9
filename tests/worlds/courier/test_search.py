import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings

from fairgrid.errors import CheckError, LimitError
from fairgrid.worlds.base import SUCCESS, TRUNCATED
from robocourier import make_env
from worlds.courier.layouts import iter_symmetries, make_env_with_layout, seeds, small_arguments
from worlds.courier.reference import restore_reference


def sample_episode_states(env, seed):
    """Return the states of an episode of random actions."""
    env.reset(seed=seed)
    rng, states = random.Random(seed), [env.get_state()]
    while not env.world.get_outcome(states[-1]):
        env.step(rng.randrange(env.action_space.n))
        states.append(env.get_state())
    return states


def test_counts_of_default_layouts_that_need_charging_or_are_unsolvable():
    env = make_env()
    env.reset(seed=0)
    world, start = env.world, env.get_state()
    cells = list(itertools.product(range(10), repeat=2))
    # By reflection symmetry, the pickups in one quadrant account for exactly a quarter of the layouts.
    routes = [
        route
        for robot, pickup, dropoff in itertools.permutations(cells, 3)
        if max(pickup) < 5
        and world.columns.get_metadata(
            start | (route := {"robot": robot, "pickup": pickup, "dropoff": dropoff})
        )["needs_charge"]
    ]
    paths = [
        world.solver.solve(
            start | {name: list(cell) for name, cell in (route | {"charger": charger}).items()}
        )
        for route in routes
        for charger in cells
        if charger not in route.values()
    ]
    assert 4 * len(paths) == 141_232
    assert 4 * paths.count(None) == 5_784


@settings(max_examples=150)
@given(small_arguments, seeds)
def test_solve_matches_unpruned_search(arguments, seed):
    env = make_env(**arguments)
    for state in sample_episode_states(env, seed)[:-1][:6]:
        reference = restore_reference(state)
        assert env.world.solver.solve(state) == reference.solve()
        reference.charger = None
        assert env.world.columns.get_metadata(state)["needs_charge"] == (reference.solve() is None)


def test_a_route_may_use_the_charger_twice():
    # . C . . P     The pickup is 7 steps from the robot and 9 from the dropoff, on a battery of 7.
    # . . . . .
    # . . . . .
    # R . . . .     The dropoff is 6 cells below the charger.
    env = make_env_with_layout((0, 3), (4, 0), (1, 6), (1, 0), battery_max=7, grid_size=7)
    visits = 0
    for action in env.world.solver.solve(env.get_state()):
        info = env.step(action)[4]
        visits += env.get_state()["robot"] == [1, 0]
    assert (visits, info["success"], info["steps"]) == (2, True, 16)


def test_terminal_states_and_invalid_solutions():
    env = make_env_with_layout((0, 0), (1, 0), (2, 0), (5, 5))
    world, start = env.world, env.get_state()
    assert world.solver.solve(start | {"robot": [2, 0], "has_package": True}) == []
    assert world.solver.solve(start | {"robot": [2, 0], "has_package": True, "battery": 0}) is None
    assert world.verifier.certify(start, [3, 3], "fresh") == world.verifier.certify(start, [3, 3], "native")
    for invalid_solution in ([3], [3, 3, 0]):
        with pytest.raises(CheckError):
            world.verifier.certify(start, invalid_solution, "fresh")


@settings(max_examples=30)
@given(small_arguments, seeds)
def test_every_graph_edge_matches_the_reference(arguments, seed):
    env = make_env(**arguments)
    starts = [*sample_episode_states(env, seed), *sample_episode_states(env, seed + 1)]
    random.Random(seed).shuffle(starts)
    graph = env.world.solver.build_graph(starts)
    for root, start in zip(graph.roots, starts, strict=True):
        assert graph.get_state(root, start["step_count"], start) == start

    stack, visited = list(zip(graph.roots.tolist(), starts, strict=True)), {}
    while stack:
        node, start = stack.pop()
        if node in visited:
            continue
        visited[node] = state = graph.get_state(node, 0, start)
        if graph.outcome[node]:
            assert (graph.successor[node] == node).all()
            assert not graph.reward[node].any()
            continue
        for column, successor in enumerate(graph.successor[node].tolist()):
            reference = restore_reference(state)
            reward, delivered, empty = reference.move(min(column, 4))
            moved = {
                "robot": list(reference.robot),
                "has_package": reference.has_package,
                "battery": reference.battery,
            }
            assert graph.get_state(successor, 0, start) == state | moved
            assert graph.reward[node, column] == reward
            assert (bool(graph.outcome[successor] & SUCCESS), graph.outcome[successor] == TRUNCATED) == (
                delivered,
                empty,
            )
            stack.append((successor, start))
    distinct = {env.world.encode_state(state | {"step_count": 0}) for state in visited.values()}
    assert len(distinct) == len(graph.outcome)
    assert graph.successor.shape[1] == env.action_space.n + 1
    assert (graph.successor.dtype, graph.outcome.dtype) == (np.int32, np.uint8)


def test_largest_world_is_solved_but_exceeds_the_graph_limit():
    env = make_env_with_layout((0, 0), (127, 127), (0, 1), (127, 0), grid_size=128, battery_max=400)
    assert len(env.world.solver.solve(env.get_state())) == 507
    with pytest.raises(LimitError, match="8,388,608"):
        env.world.solver.build_graph([env.get_state()])


def test_groups_are_exactly_the_layouts_up_to_mirror_and_rotation():
    env = make_env_with_layout((0, 0), (1, 0), (2, 0), (0, 1), grid_size=3)
    start, pairs = env.get_state(), set()
    for cells in itertools.permutations(itertools.product(range(3), repeat=2), 4):
        state = start | dict(zip(("robot", "pickup", "dropoff", "charger"), map(list, cells), strict=True))
        pairs.add((min(iter_symmetries(cells, 2)), env.world.get_similarity_key(state, "group")))
    assert len(pairs) == len({orbit for orbit, _ in pairs}) == len({group for _, group in pairs}) == 378
