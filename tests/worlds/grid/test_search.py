import random
from collections import deque

import pytest

from boards import make_random_state, parse_board
from fairgrid.errors import LimitError
from fairgrid.worlds.base import SUCCESS
from fairgrid.worlds.grid import explore, lower_bound, native, search
from fairgrid.worlds.grid.world import infer_world


def solve_in_minigrid(world, state):
    """Breadth-first search in which Farama's env takes every step."""
    start = state | {"step_count": 0, "max_steps": 1000}
    queue, visited = deque([(start, [])]), {world.encode_state(start)}
    while queue:
        current, path = queue.popleft()
        for action, native_id in enumerate(world.spec.native_actions):
            env = native.restore_env(current, 1, shared_spaces=True)
            with native.disable_observations(env):
                _, reward, terminated, _, _ = env.step(native_id)
            if reward:
                return [*path, action]
            next_state = native.capture_state(env, state["env_id"], world.schema, state["win"]) | {
                "step_count": 0
            }
            if not terminated and (key := world.encode_state(next_state)) not in visited:
                visited.add(key)
                queue.append((next_state, [*path, action]))
    return None


def test_solutions_match_bfs_in_minigrid():
    rng, solved = random.Random(1), 0
    for _ in range(150):
        state = make_random_state(rng, max_side=5, density=0.6, colour_count=2)
        world = infer_world(state)
        if len(world.solver.build_graph([state]).outcome) < 1500:
            solution = world.solver.solve(state)
            assert solution == solve_in_minigrid(world, state), state
            solved += solution is not None
    assert solved > 25


def test_pruning_preserves_the_solution(monkeypatch):
    rng, compared = random.Random(2), 0
    for _ in range(1200):
        state = make_random_state(rng, max_side=7, density=0.3, colour_count=1 + rng.randrange(2))
        wall = rng.randrange(1, state["width"] - 1)  # a wall with locked doors, so that keys matter
        occupied = [state["agent_pos"], state["target"], *(item["position"] for item in state["contents"])]
        for y in range(1, state["height"] - 1):
            if [wall, y] not in occupied:
                state["grid"][wall][y] = rng.choice([[2, 5, 0], [2, 5, 0], [4, 0, 2], [4, 0, 2], [4, 1, 1]])
        state["contents"] = [item for item in state["contents"] if item["object"][0] in (5, 6, 7)]
        actions = infer_world(state).spec.native_actions
        unpruned = search._BreadthFirstSearch([state], actions, column_count=1)
        status, _ = unpruned.run(None, lower_bound.UNREACHABLE, 2**15)
        if status <= explore.SOLVED:
            with monkeypatch.context() as patch:
                patch.setattr(search, "_MAX_UNPRUNED_NODES", 2**15)
                expected = search.find_shortest_win(state, actions)
                patch.setattr(search, "_MAX_UNPRUNED_NODES", 1)
                assert search.find_shortest_win(state, actions) == expected, state
            compared += expected is not None
    assert compared > 200


def test_blocking_ball_requires_drop():
    state = parse_board("""
        #######
        #K>oLG#
        #..####
        #######
    """)
    with_drop = infer_world(state)
    names = [with_drop.actions[action] for action in with_drop.solver.solve(state)]
    assert " ".join(names) == ("pickup right drop right pickup left left forward toggle forward forward")
    assert (
        infer_world(state, actions=["left", "right", "forward", "pickup", "toggle"]).solver.solve(state)
        is None
    )


def test_graph_shares_nodes_and_matches_the_simulator(doorkey):
    world, states = doorkey.world, [task.initial_state for task in doorkey["train"][:300]]
    graph = world.solver.build_graph(states)
    assert len(graph.outcome) < sum(len(world.solver.build_graph([state]).outcome) for state in states)
    rng, simulator = random.Random(3), world.make_simulator([], 1, "view")
    for state, node in zip(states[:40], graph.roots, strict=False):
        simulator.set_state(0, state)
        for step, action in enumerate(
            [5, *rng.choices(range(2), k=4 * rng.randrange(2)), *world.solver.solve(state)], 1
        ):
            *_, outcome = simulator.step_one(action)
            node = graph.successor[node, action]
            assert graph.get_state(node, step, state) == simulator.get_state(0)
            assert graph.outcome[node] & SUCCESS == outcome & SUCCESS


def test_search_raises_at_its_node_limit():
    # Reaching the key requires moving balls, which have too many configurations.
    crowded = parse_board(
        """
        ############
        #>.o.o.o.oo#
        #.o.o.o.ooo#
        #o.o.o.ooooo
        #.o.o.oooooo
        #o.o.ooooooo
        #oooooooooK#
        #L##########
        #G##########
        ############
    """.replace("o\n", "#\n")
    )
    with pytest.raises(LimitError, match="search passed its limit"):
        infer_world(crowded).solver.solve(crowded)
