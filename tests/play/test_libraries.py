"""The envs under Gymnasium's wrappers, TorchRL, Stable-Baselines3 and Minari."""

import gymnasium
import numpy as np
import pytest

import fairgrid
from fairgrid.errors import InputError
from robocourier import make_env


@pytest.mark.parametrize("observation", ["rgb", "egocentric", "view", "grid"])
def test_frame_stack_has_distinct_frames_after_an_unwrapped_reset(observation):
    env = gymnasium.wrappers.FrameStackObservation(fairgrid.make(observation=observation, copy=False), 3)
    env.reset(seed=0)
    env.unwrapped.reset(seed=0)
    for _ in range(3):
        frames, *_ = env.step(0)
    assert len({frame.tobytes() for frame in frames}) == 3


@pytest.mark.needs("torch", "array_api_compat")
@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
def test_numpy_to_torch_converts_steps_and_keeps_task_ids(mode):
    import torch
    from gymnasium.wrappers.vector import NumpyToTorch

    reference, envs = (fairgrid.make_vec(num_envs=3, observation="view", autoreset_mode=mode) for _ in "ab")
    envs = NumpyToTorch(envs)
    reference.reset(seed=0)
    envs.reset(seed=0)
    expected_task_ids = list(reference.task_ids)
    for _ in range(64):
        expected_views, *_, expected_info = reference.step([0, 1, 0])
        views, _, _, truncated, info = envs.step(torch.tensor([0, 1, 0]))
        assert torch.equal(views, torch.from_numpy(expected_views))
    assert truncated.all()
    assert list(info.get("final_info", info)["task_id"]) == expected_task_ids
    if mode == "same_step":
        assert torch.equal(info["final_obs"][1], torch.from_numpy(expected_info["final_obs"][1]))


def test_comparing_task_ids_gives_a_plain_array():
    task_ids = fairgrid.make_vec(num_envs=2, observation="view", group_size=2).reset()[1]["task_id"]
    matches = task_ids == task_ids[0]
    assert type(matches) is np.ndarray and matches.all() is np.True_


@pytest.mark.parametrize("suite", ["doorkey-8x8", "robocourier", "memory-maze-9x9"])
def test_an_unknown_option_is_a_type_error(suite):
    with pytest.raises(TypeError, match="unexpected keyword argument 'frameskip'") as raised:
        fairgrid.make(suite, frameskip=1)
    assert isinstance(raised.value, InputError)


@pytest.mark.needs("torchrl")
@pytest.mark.parametrize("env_id", ["fairgrid/DoorKey-8x8-v0", "fairgrid/RoboCourier-v0"])
def test_torchrl_makes_an_env_by_id(env_id):
    from torchrl.envs import GymEnv

    assert GymEnv(env_id).rollout(3).batch_size == (3,)


@pytest.mark.needs("torchrl")
def test_torchrl_rolls_out_a_same_step_vector_env_past_an_episode_end():
    from torchrl.envs import GymWrapper

    envs = GymWrapper(fairgrid.make_vec(num_envs=3, observation="view", autoreset_mode="same_step"))
    rollout = envs.rollout(70, break_when_any_done=False)
    assert rollout.batch_size == (3, 70)
    assert rollout["next", "done"].any(1).all()


@pytest.mark.needs("stable_baselines3")
@pytest.mark.parametrize(
    "make", [lambda: fairgrid.make(observation="view"), make_env], ids=["suite", "courier"]
)
def test_stable_baselines3_logs_a_success_rate(make, tmp_path):
    from stable_baselines3 import PPO
    from stable_baselines3.common.logger import configure

    model = PPO("MlpPolicy", make(), n_steps=256, n_epochs=1, seed=0, device="cpu")
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(256)
    assert "rollout/success_rate" in (tmp_path / "progress.csv").read_text()


@pytest.mark.needs("minari")
def test_minari_records_the_info_of_a_won_episode(doorkey, tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(fairgrid.make(observation="view"), record_infos=True)
    env.reset(options={"index": 0})
    for action in doorkey.world.solver.solve(env.unwrapped.get_state()):
        env.step(action)
    with pytest.warns(UserWarning, match="is set to None"):
        episode = env.create_dataset("doorkey/won-v0")[0]
    assert episode.infos["is_success"].tolist() == [False] * len(episode) + [True]
