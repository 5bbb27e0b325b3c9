import io
import json
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from PIL import Image

import fairgrid
from fairgrid.errors import InputError
from fairgrid.worlds.maze import episode
from fairgrid.worlds.maze.camera import MujocoCamera

pytestmark = pytest.mark.needs("memory_maze")


def make_started_env(maze, index=0, **options):
    env = fairgrid.make(maze, "validation", **options)
    env.reset(options={"index": index})
    return env


@pytest.mark.parametrize("index", range(3))
def test_restoring_at_every_step_changes_nothing(maze, index):
    continuous_env, restored_env = (
        make_started_env(maze, index, observation="target"),
        make_started_env(maze, index, observation="target"),
    )
    rng = np.random.default_rng(index)
    for step in range(200):
        state = json.loads(json.dumps(restored_env.get_state()))
        restored_env.reset(options={"state": state})
        action = maze.world.plan(state) if step % 50 < 35 else int(rng.choice([1, 1, 4]))
        np.testing.assert_equal(continuous_env.step(action)[:4], restored_env.step(action)[:4])
        assert continuous_env.get_state() == restored_env.get_state()
    assert continuous_env.get_state()["score"] >= 2


def test_skipping_contacts_far_from_landmarks_misses_no_touch(maze, monkeypatch):
    def record_states():
        env, states = make_started_env(maze, observation="target", control_freq=1), []
        for _ in range(120):
            states.append(env.get_state())
            env.step(maze.world.plan(states[-1]))
        return states

    expected_states = record_states()
    monkeypatch.setattr(episode, "_MAX_CONTACT_DISTANCE", 1000)
    assert record_states() == expected_states and expected_states[-1]["score"] >= 2


@pytest.mark.parametrize("options", [{}, {"global_observables": True}, {"observation": "map"}])
def test_vector_env_matches_single_envs(maze, options):
    envs = fairgrid.make_vec(maze, 3, "validation", **options)
    envs.reset(options={"index": [0, 1, 2]})
    singles = [make_started_env(maze, index, **options) for index in range(3)]
    for actions in np.random.default_rng(0).integers(6, size=(8, 3)):
        observation = envs.step(actions)[0]
        assert observation in envs.observation_space
        for slot, env in enumerate(singles):
            np.testing.assert_equal(observation[slot], env.step(actions[slot])[0])


def test_target_observation_renders_only_on_demand(maze, monkeypatch):
    full = make_started_env(maze, global_observables=True).step(4)[0]
    with monkeypatch.context() as patch:
        patch.delattr(MujocoCamera, "render_async")
        env = make_started_env(maze, observation="target")
        vector = env.step(4)[0]
    parts = [full[key] for key in ("agent_pos", "agent_dir", "target_pos", "target_vec")]
    np.testing.assert_equal(vector, np.concatenate(parts))
    np.testing.assert_equal(np.array(Image.open(io.BytesIO(env.png()))), full["image"])


def test_pickled_copies_render_identically_on_other_threads(maze):
    env = make_started_env(maze)
    env.step(4)
    copies = [pickle.loads(pickle.dumps(env)) for _ in range(3)]
    expected = env.step(1)[0]
    with ThreadPoolExecutor(3) as pool:
        for observation in pool.map(lambda copy: copy.step(1)[0], copies):
            np.testing.assert_equal(observation, expected)


def test_returned_observations_and_states_are_copies(maze):
    env = make_started_env(maze)
    observation, state = env.step(1)[0], env.get_state()
    before, serialized = observation.copy(), json.dumps(state)
    observation[:], state["landmarks"][0]["x"], state["cells"][0] = 0, 0, ""
    np.testing.assert_equal(env.render(), before)
    assert json.dumps(env.get_state()) == serialized


def test_env_passes_gymnasium_check_env():
    check_env(gymnasium.make("fairgrid/MemoryMaze-9x9-v0").unwrapped)


def test_control_freq_keeps_the_time_limit(maze):
    env = make_started_env(maze, observation="target", control_freq=40)
    for _ in range(10):
        env.step(1)
    converted_env = fairgrid.make(maze, observation="target", control_freq=4)
    converted_env.reset(options={"state": env.get_state()})
    default_env = make_started_env(maze, observation="target")
    default_env.step(1)
    assert env.get_state()["max_steps"] == 10_000 and converted_env.get_state() == default_env.get_state()
    env.step(1)
    with pytest.raises(
        InputError, match=r"control_freq=4 must give an integer step_count .* got step 1\.1 of 1,000"
    ):
        converted_env.reset(options={"state": env.get_state()})
    assert converted_env.get_state() == default_env.get_state()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile_size": 8}, "unexpected keyword argument 'tile_size'"),
        ({"control_freq": 3}, "must divide"),
        ({"control_freq": 0}, "control_freq"),
        ({"camera_resolution": 32}, "camera_resolution"),
        ({"top_camera": "yes"}, "top_camera"),
        ({"target_color_in_image": False}, "image_only_obs=False"),
        ({"discrete_actions": False}, "ContinuousEnv"),
        ({"randomize_colors": True}, "build a suite"),
    ],
)
def test_invalid_options_are_rejected(maze, options, message):
    with pytest.raises(InputError, match=message):
        fairgrid.make(maze, **options)


def test_forked_workers_render_after_the_parent_has_rendered(run_python):
    script = """
        import gymnasium, fairgrid

        image, _ = gymnasium.make("fairgrid/MemoryMaze-9x9-v0").reset(seed=1)
        envs = gymnasium.make_vec("fairgrid/MemoryMaze-9x9-v0", 2, "async", {"context": "fork"})
        print((envs.reset(seed=0)[0][1] == image).all())
        envs.close()
    """
    assert run_python(script) == "True\n"


@pytest.mark.parametrize("backend", ["egl", "osmesa"])
def test_missing_gl_library_error_names_the_packages(run_python, backend):
    script = """
        import ctypes, re
        import fairgrid

        load = ctypes.CDLL.__init__

        def load_without_gl(self, name, *arguments, **options):
            if re.search("EGL|OSMesa|libGL|OpenGL", str(name)):
                raise OSError(f"{name}: cannot open shared object file")
            load(self, name, *arguments, **options)

        ctypes.CDLL.__init__ = load_without_gl
        try:
            fairgrid.make("memory-maze-9x9").reset()
        except fairgrid.errors.MissingDependencyError as error:
            print(error)
    """
    message = run_python(script, env=os.environ | {"MUJOCO_GL": backend, "PYOPENGL_PLATFORM": backend})
    assert "apt install libegl1" in message and "apt install libosmesa6" in message
