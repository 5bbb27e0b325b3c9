"""The grid's answers against Farama's MiniGrid, and RoboCourier's against playing the action."""

import copy
import re

import numpy as np
import pytest

import fairgrid
from fairgrid.evaluation.probes.states import collect_states

COMPASS = {(0, -1): "north", (1, -1): "northeast", (1, 0): "east", (1, 1): "southeast"}
COMPASS |= {(0, 1): "south", (-1, 1): "southwest", (-1, 0): "west", (-1, -1): "northwest"}
ENVS = (
    "MiniGrid-DoorKey-6x6-v0",
    "MiniGrid-KeyCorridorS3R1-v0",
    "MiniGrid-LavaGapS5-v0",
    "BabyAI-GoToLocalS5N2-v0",
    "MiniGrid-PutNear-6x6-N2-v1",
    "MiniGrid-RedBlueDoors-6x6-v0",
    "MiniGrid-MemoryS7-v0",
)


@pytest.fixture(scope="module", params=ENVS)
def sampled_states(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("suite")
    suite = fairgrid.build_suite(directory, request.param, seeds=range(8), validation=1, workers=1)
    return suite, [candidate.state for candidate in collect_states(suite, "train")[:18]]


def find_named_object(env, wording):
    """Return the position and the object on MiniGrid's board that `wording` names."""
    colour, kind = re.search(r"is the (?:(\w+) )?(key|door|goal|ball|box) ", wording).groups()
    cells = [((x, y), env.grid.get(x, y)) for x in range(env.width) for y in range(env.height)]
    (match,) = [
        (position, cell)
        for position, cell in cells
        if cell and cell.type == kind and colour in (None, cell.color)
    ]
    return match


def compute_minigrid_answer(env, name, wording):
    match name:
        case "facing":
            return COMPASS[tuple(env.dir_vec)]
        case "front":
            return getattr(env.grid.get(*env.front_pos), "type", "nothing")
        case "where":
            return COMPASS[tuple(np.sign(np.subtract(find_named_object(env, wording)[0], env.agent_pos)))]
        case "door":
            door = find_named_object(env, wording)[1]
            return "open" if door.is_open else "locked" if door.is_locked else "closed"
    after = copy.deepcopy(env, {id(env.observation_space): None, id(env.spec): None})
    after.step(env.actions[re.search(r"action (\w+)", wording)[1]])
    return "yes" if tuple(after.agent_pos) != tuple(env.agent_pos) or after.grid != env.grid else "no"


def test_answers_match_minigrid(sampled_states):
    suite, states = sampled_states
    questions = suite.world.questions
    for index, state in enumerate(states):
        state = questions.make_variant(questions.variants[-(index % 2)], state, index) if index % 3 else state
        env = suite.world.restore_native(state).unwrapped
        for name in questions.names:
            for wording, choices, answer in questions.generate(name, state):
                assert answer in choices and answer == compute_minigrid_answer(env, name, wording), (
                    wording,
                    state,
                )


def test_variant_changes_the_state_and_preserves_its_values(sampled_states):
    suite, states = sampled_states
    world, oracle, mirrored_actions = suite.world, fairgrid.Oracle(suite), {"left": "right", "right": "left"}
    for index, state in enumerate(states[:8]):
        mirrored, recoloured = (
            world.questions.make_variant(name, state, index) for name in ("mirrored", "recoloured")
        )
        values = oracle.q_values(state)
        assert oracle.q_values(recoloured) == values
        assert oracle.q_values(mirrored) == {
            mirrored_actions.get(name, name): value for name, value in values.items()
        }
        assert np.array_equal(mirrored["grid"], state["grid"][::-1])
        assert (recoloured == state) == ("lava" in state["mission"])
        for name in world.questions.names:
            assert (
                len({len(world.questions.generate(name, each)) for each in (state, mirrored, recoloured)})
                == 1
            )


def test_a_mission_follows_its_variant(doorkey):
    state = doorkey["train"][0].initial_state | {"mission": "take the red key on your left to the green goal"}
    make_variant = doorkey.world.questions.make_variant
    assert (
        make_variant("recoloured", state, 1)["mission"] == "take the blue key on your left to the green goal"
    )
    assert make_variant("mirrored", state, 1)["mission"] == "take the red key on your right to the green goal"


def test_robocourier_answers_match_the_simulator(tmp_path):
    suite = fairgrid.build_suite(tmp_path, "robocourier", seeds=range(8), validation=1, workers=1)
    env, questions, oracle = fairgrid.make(suite), suite.world.questions, fairgrid.Oracle(suite)
    for candidate in collect_states(suite, "train")[:60]:
        state = questions.make_variant("mirrored", candidate.state, 0)
        assert state != candidate.state and oracle.distance(state) == oracle.distance(candidate.state)
        for wording, _, answer in questions.generate("effect", state):
            env.reset(options={"state": state})
            env.step(suite.world.actions.index(re.search(r"action (\w+)", wording)[1]))
            assert (answer == "yes") == (env.unwrapped.get_state()["robot"] != state["robot"])
        for wording, _, answer in questions.generate("where", state):
            position = state[re.search(r"is the (\w+)", wording)[1].replace("package", "pickup")]
            assert answer == COMPASS[tuple(np.sign(np.subtract(position, state["robot"])))]
