"""The oracle finds a hosted state in a cached graph by its node key."""

import json
import random

import numpy as np
import pytest

import custom_worlds
import fairgrid
from fairgrid.errors import FairgridError
from fairgrid.worlds.hosted import explorer
from fairgrid.worlds.hosted.host import Host


def sample_states(suite):
    env, rng = fairgrid.make(suite, observation="view"), random.Random(0)
    states = []
    for index in range(3):
        env.reset(options={"index": index})
        states.append(env.get_state())
        for action in rng.choices([0, 1, 2, 2, 3, 3, 4], k=15):
            is_done = any(env.step(action)[2:4])
            states.append(env.get_state())
            if is_done:
                break
    return states


@pytest.mark.parametrize("env", [custom_worlds.KeyBonus, custom_worlds.Shaped, custom_worlds.Collect])
def test_cached_graph_gives_the_values_of_a_graph_per_state(build_cached_suite, env, monkeypatch):
    suite = build_cached_suite(env)
    states, solver = sample_states(suite), suite.world.solver
    with monkeypatch.context() as patch:  # every state is restored, and is the root of its own graph
        patch.setattr(explorer, "_encode_without_pose", lambda state: None)
        expected_keys = solver.get_node_keys(states)
        expected = [fairgrid.Oracle(suite).batch([state], 0.9) for state in states]
    assert solver.get_node_keys(states) == expected_keys and len(set(expected_keys)) > 10

    oracle = fairgrid.Oracle(suite)
    oracle.batch([state for state in states if state["step_count"] == 0])
    for owner, name in [(solver, "build_graph"), (Host, "get_state"), (Host, "restore")]:
        monkeypatch.setattr(owner, name, lambda *arguments, name=name: pytest.fail(f"{name} was called"))
    for state, values in zip(states, expected, strict=True):
        np.testing.assert_equal(oracle.batch([state], 0.9), values)


def edit_hidden_view(state):
    layers, extra, shapes = json.loads(state["hidden"])
    extra[1][3][3] = "AAAA"
    return {"hidden": json.dumps([layers, extra, shapes])}


@pytest.mark.parametrize(
    "edit_state",
    [
        lambda state: {"agent_dir": (state["agent_dir"] + 1) % 4},
        lambda state: {"agent_pos": [0, 0]},
        lambda state: {"carrying": [5, 4, 0]},
        lambda state: {"hidden": "[]"},
        edit_hidden_view,
    ],
)
def test_an_edited_state_is_rejected_after_its_original_is_cached(build_cached_suite, edit_state):
    suite = build_cached_suite(custom_worlds.KeyBonus)
    oracle, state = fairgrid.Oracle(suite), suite["train"][0].initial_state
    assert oracle.value(state) > 0
    with pytest.raises(FairgridError, match="hidden"):
        oracle.value(state | edit_state(state))
