"""Train Stable-Baselines3's PPO on a suite's `train` split, then play every `validation` task once.

pip install stable-baselines3
python examples/train_ppo.py [SUITE] [--steps N]
"""

import argparse

import gymnasium
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

import fairgrid

# One-hot rows for a cell's object (11), colour (6) and state (3).
ONE_HOT = np.eye(20, dtype=np.float32)
OFFSETS = np.array([0, 11, 17])


def encode_one_hot(views):
    return ONE_HOT[views + OFFSETS].sum(axis=-2)


class ExtendTimeLimit(gymnasium.Wrapper):
    """Multiply `max_steps` by 10 in training, because 64 random actions almost never earn a reward."""

    def reset(self, **arguments):
        self.env.reset(**arguments)
        state = self.unwrapped.get_state()
        return self.env.reset(options={"state": state | {"max_steps": 10 * state["max_steps"]}})


def make_training_env(suite):
    env = ExtendTimeLimit(fairgrid.make(suite, "train", "view"))
    space = gymnasium.spaces.Box(0, 1, (*env.observation_space.shape[:2], len(ONE_HOT)), np.float32)
    return gymnasium.wrappers.TransformObservation(env, encode_one_hot, space)


def evaluate_model(model, suite):
    envs = fairgrid.make_vec(suite, 64, "validation", "view", order="once")
    views, _ = envs.reset()
    successes = total_reward = 0
    while not envs.finished:
        views, rewards, _, _, info = envs.step(model.predict(encode_one_hot(views))[0])
        successes, total_reward = successes + info["success"].sum(), total_reward + rewards.sum()
    task_count = len(envs.tasks)
    print(f"validation: {successes} of {task_count} tasks won, mean reward {total_reward / task_count:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", default="doorkey-8x8")
    parser.add_argument("--steps", type=int, default=1_500_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    suite = fairgrid.load_suite(arguments.suite)
    envs = VecMonitor(DummyVecEnv([lambda: make_training_env(suite)] * 64))
    model = PPO(
        "MlpPolicy",
        envs,
        1e-3,
        n_steps=128,
        batch_size=512,
        n_epochs=4,
        ent_coef=0.01,
        seed=arguments.seed,
        verbose=1,
    )
    model.learn(arguments.steps, log_interval=10)
    evaluate_model(model, suite)


if __name__ == "__main__":
    main()
