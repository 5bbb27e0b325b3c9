"""Batched BabyAI search, compared with breadth-first search and with single-state A*."""

import random
from contextlib import suppress

import numpy as np
import pytest

from fairgrid.errors import LimitError
from fairgrid.oracle import search as oracle_search
from fairgrid.oracle.search import SearchCache
from fairgrid.oracle.stepper import Stepper
from fairgrid.worlds.grid import search
from fairgrid.worlds.grid.babyai_search import relaxation, snapshots
from fairgrid.worlds.grid.world import infer_world
from worlds.grid.missions.mission_boards import make_random_mission, parse_mission

ACTIONS = range(6)


def step_state(simulator, state, action):
    if state["ending"]:
        return state
    simulator.set_state(0, state)
    simulator.step_one(action)
    return simulator.get_state(0) | {"step_count": 0}


def compute_bfs_distance(state):
    path = search.find_shortest_win(state, ACTIONS)
    return -1 if path is None else len(path)


@pytest.fixture(scope="module")
def walks(request):
    """A padded world, the states of random walks, and the distances of each state and its successors."""
    rng, states, distances = random.Random(0), [], []
    world = infer_world(make_random_mission(rng), width=7, height=7, view_size=7, mixed_sizes=True)
    simulator = world.make_simulator([], 1, "view")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(search, "MAX_NODES", 2**12)
        while len(states) < request.config.getoption("steps") // 12:
            state = make_random_mission(rng, max_objects=4) | {"view_size": 7}
            with suppress(LimitError):
                for _ in range(10):
                    successors = [step_state(simulator, state, action) for action in ACTIONS]
                    distances.append([*map(compute_bfs_distance, [state, *successors])])
                    states.append(state)
                    state = rng.choice([other for other in successors if other != state] or [state])
    return world, states, np.array(distances)


@pytest.mark.parametrize(
    "limits",
    [
        [],
        [(oracle_search, "_MAX_CACHED_BYTES", 4000), (snapshots, "_MAX_CACHED_BYTES", 2**20)],
        [(snapshots, "_MAX_NODES", 2**5), (snapshots, "_MAX_LENGTH", 6)],
    ],
    ids=["defaults", "eviction", "fallback"],
)
def test_distances_match_bfs_in_any_order(walks, limits, monkeypatch):
    world, states, expected = walks
    for limit in limits:
        monkeypatch.setattr(*limit)
    cache, stepper = SearchCache(world), Stepper(world, states[0])
    snapshot = stepper.pack(states)
    for rows in np.array_split(np.random.default_rng(0).permutation(2 * len(states)) // 2, 9):
        assert cache.compute_distances(snapshot[rows], stepper).tolist() == expected[rows].tolist()
    assert {-1, 0, 10} <= set(expected[:, 0])
    assert {state["ending"] for state in states} == {None, "won", "lost"}


def test_cached_heuristics_give_the_paths_of_single_searches(walks, monkeypatch):
    world, states, _ = walks
    expected, heuristics = [*map(world.solver.solve, states)], []

    def record_heuristic(*arguments, make_heuristic=snapshots.make_heuristic):
        heuristics.append(make_heuristic(*arguments))
        return heuristics[-1]

    monkeypatch.setattr(snapshots, "make_heuristic", record_heuristic)
    actual = world.solver.make_batch_search()(Stepper(world, states[0]).pack(states))
    assert [None if path is None else list(path) for path in actual] == expected
    assert len(heuristics) < len(states) / 2


def test_shared_heuristic_follows_the_agent_between_rooms():
    near = parse_mission("######### #.E.D>.a# #########", "goto a")
    states = [near | {"agent_pos": [x, 1]} for x in (1, 5, 3, 1)]
    world = infer_world(near)
    paths = world.solver.make_batch_search()(Stepper(world, near).pack(states))
    assert [*map(len, paths)] == [7, 1, 4, 7]


def test_oversized_heuristic_raises_limit_error(monkeypatch):
    monkeypatch.setattr(relaxation, "_MAX_TABLE_ENTRIES", 1)
    state = parse_mission("##### #>.a# #####", "goto a")
    with pytest.raises(LimitError, match="found no win"):
        SearchCache(infer_world(state)).get_root(state)


@pytest.mark.parametrize("seed", [27, 63, 68, 79])
def test_solution_does_not_depend_on_earlier_queries(seed):
    state = make_random_mission(random.Random(seed))
    world, suffixes, expected = infer_world(state), [], []
    cache, simulator = SearchCache(world), world.make_simulator([], 1, "view")
    node = cache.get_root(state)
    while node.solution:
        action = node.solution[0]
        node, state = cache.get_child(node, action), step_state(simulator, state, action)
        suffixes.append(list(node.solution))
        expected.append(world.solver.solve(state))
        assert list(cache.get_root(state).solution) == expected[-1]
    assert [*map(len, suffixes)] == [*map(len, expected)]
    assert suffixes != expected  # for these seeds, a cached suffix would have changed a solution
