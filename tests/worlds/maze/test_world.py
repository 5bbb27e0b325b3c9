import copy
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fairgrid
from fairgrid.errors import InputError, UnsupportedError
from fairgrid.worlds.base import SUCCESS, TRUNCATED
from fairgrid.worlds.maze import rendering, rules, upstream
from fairgrid.worlds.registry import infer_world, load_world, make_source
from fairgrid.worlds.solver import require_solver

ENGINES = ["fast", pytest.param("mujoco", marks=pytest.mark.needs("memory_maze"))]


def list_symmetries(cells):
    walls = np.array([list(row) for row in cells]) == "#"
    return [np.rot90(side, turns) for side in (walls, walls.T) for turns in range(4)]


@pytest.mark.parametrize("size", rules.SIZES)
def test_splits_share_no_layout_under_any_symmetry(size):
    suite = fairgrid.load_suite(rules.get_env_id(size))
    held_out = {
        walls.tobytes()
        for task in suite["validation"]
        for walls in list_symmetries(task.initial_state["cells"])
    }
    trained = {
        (np.array(list("".join(task.initial_state["cells"]))) == "#").tobytes() for task in suite["train"]
    }
    assert len(suite["validation"]) == 256 and len(trained) > 2500
    assert not held_out & trained


@pytest.mark.parametrize("size", rules.SIZES)
@pytest.mark.needs("memory_maze")
def test_shipped_tasks_come_from_their_seeds(size):
    source = make_source(rules.get_env_id(size), {}, None)
    for task in list(fairgrid.load_suite(rules.get_env_id(size))["validation"])[:20]:
        generated, stored = source.generate(task.metadata["seed"]), task.initial_state
        # The heading goes through NumPy's trigonometry, whose last bit depends on the processor.
        assert generated["qpos"] == pytest.approx(stored["qpos"], abs=1e-12)
        assert generated | {"qpos": stored["qpos"]} == stored


def test_similarity_key_is_the_layout_up_to_symmetry(maze, get_shipped_state):
    state, get_key = get_shipped_state(9, 1), maze.world.get_similarity_key
    for walls in list_symmetries(state["cells"]):
        transformed = state | {"cells": ["".join(row) for row in np.where(walls, "#", ".")]}
        assert get_key(transformed, "group") == get_key(state, "group")
    layouts = {get_key(task.initial_state, "group") for task in maze.candidates}
    assert len(layouts) == len(
        {
            min(walls.tobytes() for walls in list_symmetries(task.initial_state["cells"]))
            for task in maze.candidates
        }
    )


# Seed 1: the agent is at A, and the target is green.
#   ###########
#   #   #   ###
#   #  A#   ###
#   #      b###    red to green 7, red to blue 5, green to blue 10
#   #   #   ###
#   #   #     #
#   # ##### # #
#   #         #
#   #   #  r  #
#   #  g#     #
#   ###########
def test_metadata_features_and_map(maze, get_shipped_state):
    world, state = maze.world, get_shipped_state(9, 1)
    assert world.columns.get_metadata(state) == {"rooms": 4, "landmark_distance": 7 + 5 + 10}
    features = world.columns.get_features(state)
    assert (features["agent_x"], features["agent_y"], features["target_color"]) == (3, 2, "green")

    frame, tile = world.draw(state), rendering.TILE_SIZE

    def get_pixel(x, y):
        return tuple(frame[int((y + 0.5) * tile), int((x + 0.5) * tile)])

    assert frame.shape == (11 * tile, 11 * tile, 3)
    assert [get_pixel(7, 8), get_pixel(3, 9), get_pixel(7, 3)] == [
        rules.COLORS[name] for name in ("red", "green", "blue")
    ]
    assert max(get_pixel(3.44, 9)) < 30 < min(get_pixel(7.44, 8)), "only the target has a ring"
    angle = math.radians(features["agent_heading"])
    dx, dy = 0.28 * math.cos(angle), -0.28 * math.sin(angle)
    assert max(get_pixel(3 + dx, 2 + dy)) < 30 < min(get_pixel(3 - dx, 2 - dy)), "the arrow points ahead"


def test_success_is_the_published_human_rate(maze, get_shipped_state):
    def get_outcome(score, step_count=1000, max_steps=1000):
        return maze.world.get_outcome(
            get_shipped_state(9, 1) | {"score": score, "step_count": step_count, "max_steps": max_steps}
        )

    assert [get_outcome(40, 999), get_outcome(26), get_outcome(27)] == [0, TRUNCATED, TRUNCATED | SUCCESS]
    assert [get_outcome(2, 100, 100), get_outcome(3, 100, 100)] == [TRUNCATED, TRUNCATED | SUCCESS]


LANDMARKS = [{"color": "red", "x": 7, "y": 8}, {"color": "green", "x": 3, "y": 9}]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schema": "memory-maze-state-v2"}, "schema"),
        ({"size": 11}, "size"),
        ({"extra": 1}, "extra"),
        ({"step_count": 1001}, r"step_count must be <= max_steps \(1000\), got 1001"),
        ({"score": 1}, "score"),
        ({"target": 3}, "target"),
        ({"target": True}, "target"),
        ({"cells": ["#" * 11] * 10}, "11 rows"),
        ({"cells": ["#" * 11, *["#" + "." * 10] * 9, "#" * 11]}, "border of '#'"),
        ({"wall_textures": ["../x"] * 9}, "texture"),
        ({"qpos": [0, 2, 0, 0]}, "qpos"),
        ({"qpos": [-2.0, 8.0, 0, 0, 0]}, "inside a wall"),
        ({"qpos": [50.0, 0, 0, 0, 0]}, r"qpos must be inside the maze, got \[50.0"),
        ({"qvel": [math.nan, 0, 0, 0, 0]}, "qvel"),
        ({"qvel": [50.0, 0, 0, 0, 0]}, "qvel"),
        ({"landmarks": LANDMARKS}, "3 landmarks"),
        (
            {"landmarks": [*LANDMARKS, {"color": "blue", "x": 0, "y": 99}]},
            r"reachable cells, got .*\(0, 99\)",
        ),
        ({"landmarks": [*LANDMARKS, {"color": "blue", "x": 2, "y": 8}]}, "adjacent"),
        ({"middle_touched": True}, "middle"),
        ({"rng_draws": 10**12}, "rng_draws"),
    ],
)
def test_impossible_states_are_rejected(maze, get_shipped_state, change, message):
    with pytest.raises(InputError, match=message):
        maze.world.validate_state(get_shipped_state(9, 1) | change)


ARBITRARY_VALUES = (
    st.none() | st.booleans() | st.integers(-3, 1200) | st.floats() | st.text("#.A", max_size=11)
)


@pytest.mark.parametrize("engine", ENGINES)
@given(data=st.data())
def test_corrupted_state_is_rejected_or_steps(maze, engine, data):
    state = copy.deepcopy(maze["validation"][0].initial_state)
    container, key = state, data.draw(st.sampled_from(sorted(state)))
    while isinstance(container[key], list | dict):
        container = container[key]
        key = data.draw(
            st.sampled_from(sorted(container) if isinstance(container, dict) else range(len(container)))
        )
    container[key] = data.draw(ARBITRARY_VALUES)
    try:
        world = infer_world(state)
        world.validate_state(state)
    except InputError:
        return
    simulator = load_world(world.kind, world.config, engine=engine).make_simulator([], 1, "map")
    simulator.set_state(0, state)
    assert simulator.step_one(world.plan(state))[0] in simulator.space


@pytest.mark.parametrize("config", [{}, {"size": 10}, {"size": 9, "options": {"discrete_actions": False}}])
def test_invalid_configs_are_rejected(config):
    with pytest.raises(InputError, match="Memory Maze config"):
        load_world("memory-maze", config)


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        ("memory-maze-7x7", {}, "memory-maze-15x15"),
        ("memory-maze-9x9", {"colour": 1}, "unknown argument 'colour'"),
        ("memory-maze-9x9", {"max_steps": 0}, "max_steps"),
        ("memory-maze-9x9", {"randomize_colors": "yes"}, "randomize_colors must be True or False, got 'yes'"),
        ("memory-maze-9x9", {"camera_resolution": 9999}, "camera_resolution"),
    ],
)
def test_invalid_build_arguments_are_rejected(env, arguments, message):
    with pytest.raises(InputError, match=message):
        make_source(env, arguments, None)


@pytest.mark.needs("memory_maze")
def test_a_suite_keeps_its_options(tmp_path):
    arguments = {"camera_resolution": 96, "control_freq": 20, "randomize_colors": True}
    suite = fairgrid.build_suite(
        tmp_path / "suite", "memory-maze-11x11", arguments, seeds=range(20), workers=1
    )
    env = fairgrid.make(suite)
    assert env.reset(seed=0)[0].shape == (96, 96, 3)
    assert env.get_state()["max_steps"] == 10_000
    assert {task.initial_state["landmarks"][0]["color"] for task in suite["train"]} > {"red", "green"}


def test_exact_values_are_unsupported(maze, get_shipped_state):
    with pytest.raises(UnsupportedError, match="no exact values"):
        require_solver(maze.world)


@pytest.mark.parametrize("engine", ENGINES)
def test_narrator_names_the_target_but_no_position(maze, get_shipped_state, engine):
    env = fairgrid.make(maze, observation="target", engine=engine)
    env.reset(options={"state": get_shipped_state(9, 68)})
    feedback = []
    for action in [0, 0, 2, 3, 3, 1]:
        before = env.get_state()
        env.step(action)
        feedback.append(maze.world.narrator.describe_transition(before, action, env.get_state()))
    assert re.fullmatch(r"reached the \w+ landmark", feedback[0])
    assert feedback[1:] == ["waited", "turned left", "turned right", "turned right", "moved forward"]
    assert maze.world.narrator.get_status(get_shipped_state(9, 1)) == {
        "Mission": "find the green landmark",
        "Score": "0",
    }


def test_everything_but_mujoco_and_generation_works_without_the_extra(maze, run_python, tmp_path):
    script = """
        import hashlib, importlib.metadata, json, sys

        sys.modules.update(dict.fromkeys(["mujoco", "labmaze", "dm_control", "memory_maze", "gym", "dm_env"]))
        real = importlib.metadata.version
        absent = ("memory-maze", "labmaze")
        importlib.metadata.version = lambda name: real("absent" if name in absent else name)

        import fairgrid
        from fairgrid.suite.verify import verify_suite

        suite = fairgrid.load_suite("memory-maze-9x9")
        assert verify_suite(suite.directory, workers=1).problems == []
        state = suite["validation"][0].initial_state
        row = fairgrid.load_dataset("memory-maze-9x9", split="validation")[0]
        assert row["initial_state"] == state
        assert fairgrid.make(suite, engine="fast").reset(seed=0)[0].shape == (64, 64, 3)
        messages = []
        for attempt in (
            lambda: fairgrid.make(suite),
            lambda: fairgrid.make(suite, engine="fast-v1").reset(),
            lambda: fairgrid.run_eval(suite, policy="oracle", tasks=1, out="run"),
            lambda: fairgrid.build_suite("suite", "memory-maze-9x9", seeds=range(4), workers=1),
            lambda: fairgrid.restore_native(state),
            lambda: verify_suite(suite.directory, native=True, workers=1),
        ):
            try:
                attempt()
            except fairgrid.errors.MissingDependencyError as error:
                messages.append(str(error))
        print(json.dumps([hashlib.sha256(row["image"].tobytes()).hexdigest(), messages]))
    """
    image, messages = json.loads(run_python(script, cwd=tmp_path))
    assert image == maze["validation"][0].metadata["image_sha256"]
    assert len(messages) == 6
    assert all(upstream.INSTALL_COMMAND in message and "--engine fast" in message for message in messages)
    assert upstream.INSTALL_COMMAND in (Path(__file__).parents[3] / "docs/memory-maze.md").read_text("utf-8")
