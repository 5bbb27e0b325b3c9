"""Shortest wins compared with unpruned searches. `--steps 1000000` compares more states."""

import itertools
import random

import numpy as np
import pytest

from fairgrid.errors import LimitError
from fairgrid.worlds.base import SUCCESS, start_task
from fairgrid.worlds.grid import native, search
from fairgrid.worlds.grid.babyai_search import relaxation, solutions
from fairgrid.worlds.grid.world import infer_world
from fairgrid.worlds.solver import Solution
from worlds.grid.missions.mission_boards import get_latest_id, get_source, make_random_mission, parse_mission


def solve_in_minigrid(world, start):
    """Breadth-first search through Farama's `step`, with no pruning."""
    layer, visited = [start], set()
    for length in itertools.count(1):
        states, layer = layer, []
        for state, action in itertools.product(states, world.spec.native_actions):
            env = native.restore_env(state, 8, shared_spaces=True)
            with native.disable_observations(env):
                _, reward, terminated, _, _ = env.step(action)
            if reward:
                return length
            next_state = native.capture_with_template(env, start) | {"step_count": 0}
            if not terminated and (key := world.encode_state(next_state)) not in visited:
                visited.add(key)
                layer.append(next_state)
        assert layer


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"BabyAI-{level}"
            for level in ("GoToLocal", "PickupLoc", "PickupDistDebug", "PutNextLocalS5N3", "OpenRedDoor")
        ),
        *(
            f"MiniGrid-{env}"
            for env in ("Fetch-6x6-N2", "GoToDoor-6x6", "GoToObject-6x6-N2", "PutNear-6x6-N2")
        ),
        *(f"MiniGrid-{env}" for env in ("RedBlueDoors-6x6", "MemoryS7")),
    ],
)
def test_lengths_match_bfs_in_minigrid(name, request):
    source = get_source(get_latest_id(name))
    for seed in range(2 + request.config.getoption("steps") // 20_000):
        state = source.generate(seed)
        assert len(source.world.solver.solve(state)) == solve_in_minigrid(source.world, state)


@pytest.mark.parametrize("max_entries", [relaxation._MAX_TABLE_ENTRIES, 2**14])
def test_lengths_match_unpruned_search_on_random_missions(request, monkeypatch, max_entries):
    monkeypatch.setattr(search, "MAX_NODES", 2**15)
    monkeypatch.setattr(relaxation, "_MAX_TABLE_ENTRIES", max_entries)  # a small table forces free roles
    rng, unsolvable = random.Random(max_entries), []
    while len(unsolvable) < request.config.getoption("steps") // 30:
        state = make_random_mission(rng, max_side=8, max_objects=6)
        world = infer_world(state)
        simulator = world.make_simulator([], 1, "view")
        simulator.set_state(0, state)
        any(simulator.step_one(rng.randrange(6))[2] for _ in range(rng.choice([0, 20])))
        state = simulator.get_state(0)
        try:
            unpruned, solution = (
                search.find_shortest_win(state, world.spec.native_actions),
                world.solver.solve(state),
            )
        except LimitError:
            continue
        assert (unpruned and len(unpruned)) == (solution and len(solution)), state
        unsolvable.append(unpruned is None)
    assert 0 < np.mean(unsolvable) < 0.3


@pytest.mark.parametrize(
    ("layout", "stages", "length"),
    [
        ("###### #>D.a# ######", ["goto a", "open D"], 7),  # the door has to be shut again
        ("####### #>a..b# #######", ["putnext a b"], 4),
        ("####### #>k..a# #######", ["goto a"], 4),  # the distractor is carried
        ("####### #>k.xa# ##.#### #######", ["pickup a"], 9),  # the distractor must be dropped
    ],
)
def test_wins_that_pruning_could_miss(layout, stages, length):
    state = parse_mission(layout, *stages)
    assert (
        len(infer_world(state).solver.solve(state))
        == len(search.find_shortest_win(state, range(6)))
        == length
    )


def test_mission_without_a_target_is_unsolvable():
    state = parse_mission("#### #>x# ####", "pickup k")
    assert infer_world(state).solver.best_win(state) is None


def test_boss_levels_are_solved_exactly_or_bounded(monkeypatch):
    source = get_source("BabyAI-BossLevel-v0")
    solver, states = source.world.solver, [source.generate(seed) for seed in range(40)]
    proved = [solver.best_win(state) for state in states]
    assert np.mean([win.exact for win in proved]) >= 0.9 and not solver.always_exact

    monkeypatch.setattr(solutions, "MAX_STATES", 2**7)
    limited = [solver.best_win(state) for state in states]
    for state, best, win in zip(states, proved, limited, strict=True):
        assert win.lower_bound <= best.lower_bound <= len(win.actions)
        source.world.verifier.certify(state, win.actions, "cached")
    state, win = next(pair for pair in zip(states, limited, strict=True) if not pair[1].exact)
    assert solver.best_win(state) == Solution(win.actions, win.lower_bound)
    with pytest.raises(LimitError, match=f"from {win.lower_bound} to {len(win.actions)} actions"):
        solver.solve(state)


@pytest.mark.parametrize(("name", "seeds"), [("babyai-balrog", [0, 2]), ("MiniGrid-GoToDoor-5x5-v0", [0, 1])])
def test_graph_matches_the_simulator(name, seeds):
    source = get_source(name)
    world, starts = source.world, [source.generate(seed) for seed in seeds]
    graph, rng = world.solver.build_graph(starts), random.Random(0)
    simulator = world.make_simulator(starts, 1, "view")
    for task, start in enumerate(starts):
        start_task(simulator, task)
        node, solution = graph.roots[task], world.solver.solve(start)
        for steps, action in enumerate([len(world.actions), *solution], 1):
            other = graph.successor[node, rng.randrange(len(world.actions))]
            assert graph.outcome[other] == world.get_outcome(graph.get_state(other, 0, start))
            node = graph.successor[node, action]
            simulator.step_one(action)
            assert graph.get_state(node, steps, start) == simulator.get_state(0)
        assert graph.outcome[node] & SUCCESS
