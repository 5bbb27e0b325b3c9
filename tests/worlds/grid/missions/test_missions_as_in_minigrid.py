"""Differential tests of missions against Farama's envs. `--steps 1000000` extends them."""

import collections
import itertools
import random

import numpy as np
import pytest

from fairgrid.errors import CheckError, LimitError
from fairgrid.worlds.base import SUCCESS, TERMINATED, TRUNCATED
from fairgrid.worlds.grid.babyai_search import solutions
from fairgrid.worlds.grid.differential import compare_rollout
from fairgrid.worlds.grid.rules import ACTION_NAMES
from fairgrid.worlds.grid.schema import make_clause
from fairgrid.worlds.grid.world import GridWorld, infer_world
from worlds.grid.missions.mission_boards import IDS, get_source, make_random_mission, parse_mission

pytestmark = pytest.mark.filterwarnings("ignore:.*is out of date")


@pytest.fixture(autouse=True)
def limit_search(monkeypatch):
    monkeypatch.setattr(solutions, "MAX_STATES", 2**14)


def apply_actions(world, state, actions):
    simulator = world.make_simulator([], 1, "view")
    simulator.set_state(0, state)
    for action in actions:
        if simulator.step_one(action)[2]:
            break
    return simulator.get_state(0)


def play_episode(world, state, env, rng):
    """Alternate optimal and random segments, sometimes replacing `env` with a restored one between them."""
    steps = 0
    for _ in range(6):
        try:
            win = world.solver.best_win(state) if rng.random() < 0.6 else None
        except LimitError:
            win = None
        actions = win.actions[: rng.choice([None, -1, 5])] if win else []
        actions = actions or rng.choices(range(len(world.actions) + 1), k=rng.randint(1, 20))
        steps += compare_rollout(world, state, env, actions, frames=rng.random() < 0.1)
        state = apply_actions(world, state, actions)
        world.validate_state(state)
        if world.get_outcome(state):
            break
        env = world.restore_native(state) if rng.random() < 0.5 else env
    return steps, state


def test_every_id_matches_minigrid(request):
    rng, steps, endings = random.Random(0), 0, collections.Counter()
    for seed in itertools.count():
        for name in IDS:
            source = get_source(name)
            world = GridWorld(source.world.config | {"tile_size": 3})
            state = source.generate(seed)
            source._env.highlight = False
            step_count, last = play_episode(world, state, source._env, rng)
            steps += step_count
            endings[last["ending"]] += 1
        if steps >= request.config.getoption("steps"):
            break
    assert len(IDS) >= 114 and endings["won"] > endings["lost"] > 0


def test_random_missions_match_minigrid(request):
    rng, steps, visited = random.Random(0), 0, set()
    while steps < request.config.getoption("steps"):
        state = make_random_mission(rng)
        world = infer_world(state, tile_size=3)
        step_count, last = play_episode(world, state, world.restore_native(state), rng)
        steps += step_count
        visited |= {
            last["ending"],
            *state["quirks"],
            *("stale" for clause in last["clauses"] if clause["cells"]),
        }
    assert visited >= {
        "won",
        "lost",
        None,
        "stale",
        "load_unnoticed",
        "handover_can_fail",
        "any_pickup_fails",
    }


ROOM = """
    #####
    #.b.#
    #>a.#
    #x..#
    #####
"""
DOORS = """
    #####
    #E#.#
    #>D.#
    #####
"""
TARGET_BOX = make_clause("put_near", kinds=[[6, 0, 0], [7, 1, 0]], cells=[[1, 3]])
DESTROY_AND_PUT = "right toggle left pickup drop"


@pytest.mark.parametrize(
    ("state", "actions", "ending"),
    [
        # The cell that an object has left counts until any drop, even one that is blocked.
        (parse_mission(ROOM, "pickup a", "goto a"), "pickup", "won"),
        (parse_mission(ROOM, "goto b", "goto a"), "pickup forward left left forward left left", "won"),
        (parse_mission(ROOM, "goto b", "goto a"), "pickup forward left drop left forward left left", None),
        (parse_mission(ROOM, "pickup a", "goto x"), "right toggle left pickup right", "won"),
        # One action can finish both stages, unless the second is a putnext.
        (parse_mission(ROOM, "pickup a", "pickup ab"), "pickup", "won"),
        (parse_mission(ROOM, "putnext a b", "putnext a b"), "pickup drop", None),
        (parse_mission(ROOM, "putnext a b", "putnext a b"), "pickup drop pickup drop", "won"),
        (parse_mission(ROOM, "putnext b a"), "pickup drop", None),  # moving the anchor is not enough
        (parse_mission(ROOM, "goto b", "pickup a"), "pickup forward left", None),  # nor is holding it already
        (parse_mission(ROOM, "pickup b", strict=True), "pickup", "lost"),
        (parse_mission(ROOM, "putnext a b", strict=True), "pickup drop", "won"),
        (parse_mission(ROOM, "putnext a b", strict=True, quirks=["any_pickup_fails"]), "pickup", "lost"),
        (parse_mission(DOORS, "open D", "open E", strict=True), "toggle left toggle", "won"),
        (
            parse_mission(DOORS, "open D", "open E", strict=True, quirks=["handover_can_fail"]),
            "toggle",
            "lost",
        ),
        (parse_mission(DOORS, "open E", "open D"), "toggle left toggle right toggle", None),
        (parse_mission(DOORS, "open E", "open D"), "toggle left toggle right toggle toggle", "won"),
        (parse_mission(ROOM) | {"clauses": [TARGET_BOX]}, "pickup drop", "won"),
        (parse_mission(ROOM) | {"clauses": [TARGET_BOX]}, DESTROY_AND_PUT, "lost"),
        (
            parse_mission(ROOM, quirks=["absent_target_counts"]) | {"clauses": [TARGET_BOX]},
            DESTROY_AND_PUT,
            "won",
        ),
        (
            parse_mission(ROOM) | {"clauses": [make_clause("stop_beside", cells=[[2, 2]])]},
            "pickup done",
            "won",
        ),
        (
            parse_mission(ROOM) | {"clauses": [make_clause("stop_beside", kinds=[[6, 0, 0]])]},
            "pickup done",
            "lost",
        ),
        (
            parse_mission(ROOM) | {"clauses": [make_clause("stop_beside", kinds=[[6, 0, 0]])]},
            "left done",
            "won",
        ),
    ],
)
def test_quirks_match_under_any_minigrid_version(state, actions, ending):
    world, actions = infer_world(state), list(map(ACTION_NAMES.index, actions.split()))
    assert compare_rollout(world, state, world.restore_native(state), actions, frames=False) == len(actions)
    assert apply_actions(world, state, actions)["ending"] == ending


def test_load_unnoticed_ignores_a_drop_as_the_first_action():
    state = apply_actions(world := infer_world(start := parse_mission(ROOM, "putnext a b")), start, [3])
    assert world.solver.solve(state) == [4]
    state |= {"quirks": ["load_unnoticed"]}
    assert len(world.solver.solve(state)) == 2
    assert compare_rollout(world, state, world.restore_native(state), [4, 3, 4], frames=False) == 3


@pytest.mark.parametrize("name", ["MiniGrid-GoToDoor-5x5-v0", "BabyAI-GoToObjS4-v0"])
def test_an_invalid_reply_only_costs_a_step(name):
    source = get_source(name)
    world, state = source.world, source.generate(0)
    state = apply_actions(world, state, world.solver.solve(state)[:-1])
    assert apply_actions(world, state, [len(world.actions)]) == state | {
        "step_count": state["step_count"] + 1
    }


def test_win_on_the_last_step_is_rewarded_and_sets_both_flags():
    state = parse_mission(ROOM, "pickup a", max_steps=1)
    simulator = infer_world(state).make_simulator([], 1, "view")
    simulator.set_state(0, state)
    _, reward, outcome = simulator.step_one(3)
    assert np.isclose(reward, 0.1) and outcome == SUCCESS | TERMINATED | TRUNCATED


def test_compare_rollout_detects_a_different_mission():
    state = parse_mission(ROOM, "pickup a")
    world = infer_world(state)
    with pytest.raises(CheckError):
        compare_rollout(
            world, state, world.restore_native(parse_mission(ROOM, "pickup b")), [3], frames=False
        )
