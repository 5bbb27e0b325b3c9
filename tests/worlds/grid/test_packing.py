import json
import pickle
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fairgrid
from boards import make_random_state, parse_board
from fairgrid.errors import InputError
from fairgrid.worlds.base import encode_canonical_json
from fairgrid.worlds.grid.cells import CODES
from fairgrid.worlds.grid.packing import pack_state, unpack_state
from fairgrid.worlds.grid.triples import get_triples
from fairgrid.worlds.grid.world import infer_world

ROOM = parse_board("""
    #####
    #>.K#
    #..G#
    #####
""")
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=6,
)


def test_pack_state_round_trips():
    rng = random.Random(0)
    for _ in range(300):
        state = make_random_state(rng)
        assert unpack_state(*pack_state(state), state | {"grid": None}) == state


@given(st.text())
def test_encode_state_equals_canonical_json(mission):
    state = ROOM | {"mission": mission}
    assert infer_world(ROOM).encode_state(state) == encode_canonical_json(state)


def replace_cell(x, y, cell):
    grid = json.loads(json.dumps(ROOM["grid"]))
    grid[x][y] = cell
    return {"grid": grid}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"agent_pos": [5, 1]}, "off the 5x4 board"),
        ({"agent_pos": [-1, 1]}, "off the 5x4 board"),
        ({"agent_pos": [0, 0]}, "stands on a grey wall"),
        ({"agent_dir": 4}, "agent_dir"),
        ({"agent_dir": True}, "agent_dir"),
        ({"carrying": [4, 0, 0]}, r"carrying must be a key, ball or box, got \[4, 0, 0\]"),
        ({"step_count": 65}, r"step_count must be <= max_steps \(64\), got 65"),
        ({"max_steps": 0}, "max_steps"),
        ({"width": 100_000}, "<= 128"),
        ({"height": 5}, "not 5 columns of 5 cells"),
        ({"mission": "\ud800"}, "mission"),
        ({"extra": 1}, "unknown field `extra`"),
        ({"schema": "minigrid-semantic-state-v9"}, "schema"),
        (replace_cell(2, 2, [10, 0, 0]), r"grid\[2\]\[2\] is \[10, 0, 0\]"),
        (replace_cell(2, 2, [5, 0, 1]), "not a MiniGrid object"),
        (replace_cell(2, 2, [True, 0, 0]), r"grid\[2\]\[2\]\[0\]"),
        (replace_cell(2, 2, [np.int64(1), 0, 0]), r"grid\[2\]\[2\]\[0\]"),
        (replace_cell(2, 2, [2**70, 0, 0]), r"grid\[2\]\[2\]\[0\]"),
        (replace_cell(4, 3, [2, 5, 0, 0]), r"grid\[4\]\[3\]"),
        (replace_cell(2, 2, "\1\0\0"), r"grid\[2\]\[2\]"),
        *((replace_cell(*at, [1, 0, 0]), "walls do not enclose") for at in [(2, 0), (2, 3), (0, 1), (4, 1)]),
    ],
)
def test_invalid_states_are_rejected(change, message):
    with pytest.raises(InputError, match=message):
        fairgrid.restore_native(ROOM | change)


@given(st.integers(0, 50), st.data())
def test_mutated_state_is_rejected_or_round_trips(seed, data):
    state = make_random_state(random.Random(seed), max_side=5)
    world = infer_world(state)
    container, key = state, data.draw(st.sampled_from(sorted(state)))
    while isinstance(container[key], list | dict) and container[key] and data.draw(st.booleans()):
        container = container[key]
        key = data.draw(
            st.sampled_from(sorted(container) if isinstance(container, dict) else range(len(container)))
        )
    container[key] = data.draw(JSON | st.integers(-2, 12))
    simulator = world.make_simulator([], 1, "view")
    try:
        simulator.set_state(0, state)
    except InputError:
        return
    assert simulator.get_state(0) == state


def test_restore_native_returns_a_farama_env_that_resets_to_the_state(doorkey):
    state = doorkey["validation"][3].initial_state
    env = fairgrid.restore_native(state)
    assert type(env).__name__ == "DoorKeyEnv" and type(env).__module__.startswith("minigrid.")
    env.step(0)
    assert env.render().shape == (448, 448, 3)
    for candidate in (pickle.loads(pickle.dumps(env)), env):
        observation, _ = candidate.reset(seed=5)
        assert candidate.observation_space.contains(observation)
        assert candidate.grid.encode().tolist() == state["grid"]
        assert (list(candidate.agent_pos), candidate.agent_dir, candidate.step_count) == (
            state["agent_pos"],
            state["agent_dir"],
            0,
        )


def test_restore_native_does_not_import_env_id(tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    assert fairgrid.restore_native(ROOM | {"env_id": "trap:Env-v0"}).width == 5


@pytest.mark.parametrize(("width", "height"), [(3, 15), (15, 16), (16, 15), (128, 17)])
def test_grid_decodes_with_both_msgpack_array_headers(width, height):
    rng, triples = random.Random(width), [list(triple) for triple in CODES]
    grid = [
        [
            rng.choice(triples) if 0 < x < width - 1 and 0 < y < height - 1 else [2, 5, 0]
            for y in range(height)
        ]
        for x in range(width)
    ]
    grid[1][1] = [1, 0, 0]
    state = ROOM | {"width": width, "height": height, "grid": grid}
    assert get_triples(state).tolist() == grid
    assert unpack_state(*pack_state(state), state) == state
    for malformed in (
        grid[:-1],
        [*grid, grid[0]],
        [*grid[:-1], grid[-1][:-1]],
        [*grid[:-1], [*grid[-1], grid[0][0]]],
    ):
        with pytest.raises(InputError, match=f"not {width} columns of {height} cells"):
            pack_state(state | {"grid": malformed})
