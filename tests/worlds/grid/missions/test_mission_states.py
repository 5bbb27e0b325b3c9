"""Validation and similarity keys of mission states, and worlds with mixed board sizes."""

import random

import numpy as np
import pytest

from fairgrid.errors import InputError
from fairgrid.worlds.grid.differential import compare_rollout
from fairgrid.worlds.grid.packing import pack_state, unpack_state
from fairgrid.worlds.grid.schema import make_clause
from fairgrid.worlds.grid.world import GridWorld, infer_world
from worlds.grid.missions.mission_boards import get_source, make_random_mission, parse_mission

ROOM = "##### #.b.# #>a.# #x.D# #####"
GOTO = make_clause("goto", objects=[[2, 2]])


def test_pack_state_round_trips():
    rng = random.Random(0)
    for _ in range(200):
        state = make_random_mission(rng)
        assert unpack_state(*pack_state(state), state | {"grid": None}) == state


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"clauses": []}, "clauses"),
        ({"clauses": [GOTO] * 3}, "then 0 to 2 of stage 1, got stages"),
        ({"clauses": [GOTO | {"stage": 1}]}, "then 0 to 2 of stage 1, got stages"),
        ({"clauses": [GOTO, GOTO | {"stage": 1, "done": True}]}, "done before"),
        ({"clauses": [GOTO | {"done": True}]}, "every clause is done"),
        ({"ending": "won"}, "every clause is done"),
        ({"clauses": [GOTO | {"objects": [[3, 1]]}]}, "not a valid target for goto"),
        ({"clauses": [GOTO | {"objects": [[-1, -1]]}]}, "not a valid target for goto"),
        ({"clauses": [GOTO | {"cells": [[2, 2]]}]}, "not a valid target for goto"),
        ({"clauses": [GOTO | {"objects": [[9, 1]]}]}, "off the 5x5 board"),
        ({"clauses": [GOTO | {"objects": [[2, 2], [2, 1]]}]}, "must be sorted"),
        ({"clauses": [GOTO | {"anchors": [[2, 1]]}]}, "only putnext has anchors"),
        ({"clauses": [GOTO | {"verb": "open"}]}, "not a valid target for open"),
        ({"clauses": [GOTO, make_clause("fetch", kinds=[[6, 0, 0]])]}, "must be the only clause"),
        ({"clauses": [make_clause("fetch")]}, "0 kinds and 0 cells"),
        ({"clauses": [make_clause("fetch", kinds=[[2, 0, 0]])]}, r"kinds\[0\] must be a key, ball or box"),
        (
            {"clauses": [make_clause("open_in_order", cells=[[3, 3], [1, 1]])]},
            r"cells\[1\] must be the position of a door",
        ),
        ({"quirks": ["any_pickup_fails"] * 2}, "once each"),
        ({"contents": [{"position": [1, 3], "object": [8, 1, 0]}]}, "contents must be keys, balls or boxes"),
        ({"grid": parse_mission("##### #.b.# #>a.D #x..# #####")["grid"]}, "do not enclose"),
    ],
)
def test_invalid_states_are_rejected(change, message):
    with pytest.raises(InputError, match=message):
        pack_state(parse_mission(ROOM, "goto a") | change)


def test_world_rejects_other_verbs_and_sizes():
    world = infer_world(parse_mission(ROOM, "goto a"))
    with pytest.raises(InputError, match=r"verb must be one of .* got 'fetch'"):
        world.validate_state(parse_mission(ROOM) | {"clauses": [make_clause("fetch", kinds=[[6, 0, 0]])]})
    with pytest.raises(InputError, match="4x3 board"):
        world.validate_state(parse_mission("#### #>a# ####", "goto a"))


def test_similarity_keys_ignore_the_mission():
    first = parse_mission(ROOM, "goto a")
    second = parse_mission(ROOM, "pickup b", "open D", mission="other", env_id="Other", max_steps=9) | {
        "agent_dir": 2
    }
    world, moved = infer_world(first), first | {"agent_pos": [1, 1]}
    for key in (
        lambda state: world.get_similarity_key(state, "scene"),
        lambda state: world.get_similarity_key(state, "group"),
    ):
        assert key(first) == key(second) != key(moved)


def test_world_supports_mixed_board_sizes():
    source = get_source("babyai")
    world = GridWorld(source.world.config | {"tile_size": 4})
    states = [source.generate(seed) for seed in (0, 9, 15)]
    assert [(state["width"], state["height"]) for state in states] == [(8, 8), (13, 7), (22, 22)]
    simulator = world.make_simulator(states, 3, "rgb")
    simulator.start(np.arange(3), np.arange(3))
    frames = simulator.observe()
    for slot, state in enumerate(states):
        assert simulator.get_state(slot) == state and frames[slot] in simulator.space
        assert np.array_equal(frames[slot], world.draw(state))
        assert world.verifier.certify(state, None, "native") == world.verifier.certify(state, None, "cached")
        compare_rollout(
            world, state, world.restore_native(state), world.solver.solve(state)[:12], frames=True
        )
    assert frames[0, -1, -1].any(), "a single room fills the frame"
