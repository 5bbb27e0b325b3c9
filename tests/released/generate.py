"""Regenerates the fixtures in `stored/`. Run it with the interpreter of an installation of commit 9ce6d6e.

The working directory must be empty. The runs on suite directories record its absolute path, as that release
did, so use a neutral one such as /tmp/project.
"""

import json
import math
import random
import shutil
import sys
from pathlib import Path

import fairgrid
from fairgrid.cli import main

TESTS_DIRECTORY = Path(__file__).resolve().parents[1]
sys.path.append(str(TESTS_DIRECTORY))

from evaluation.runs.chat_server import ChatServer, make_completion  # noqa: E402

HOSTED_SOURCE = """from minigrid.envs import DoorKeyEnv


class KeyBonus(DoorKeyEnv):
    def __init__(self):
        super().__init__(size=5, max_steps=20)

    def reset(self, **options):
        self.paid = False
        return super().reset(**options)

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if self.carrying and not self.paid:
            self.paid, reward = True, reward + 0.25
        return observation, reward - 0.01 - 0.005 * (action == 1), terminated, truncated, info
"""
POLICY_SOURCE = """import random

generator = random.Random(0)


def reply(prompt):
    actions = ["forward"] * 6 + ["right", "right", "left", "jump"]
    return f"<think>Perhaps left.</think><action>{generator.choice(actions)}</action>"
"""
generator = random.Random(0)


def respond_with_logprobs(request_index, body):
    probabilities = {"forward": 0.6, "right": 0.25, "left": 0.1, "Okay": 0.05}
    candidates = [{"token": token, "logprob": math.log(value)} for token, value in probabilities.items()]
    (sampled,) = generator.choices(candidates[:3], [6, 2.5, 1])
    status, text = make_completion(sampled["token"])
    response = json.loads(text)
    response["choices"][0]["logprobs"] = {"content": [sampled | {"top_logprobs": candidates}]}
    return status, json.dumps(response)


def run_command(command):
    main(command.split(), standalone_mode=False)


def generate_fixtures():
    Path("bonus.py").write_text(HOSTED_SOURCE)
    Path("policy.py").write_text(POLICY_SOURCE)
    run_command("eval doorkey-8x8 --policy epsilon:0.5 -n 2 -r 2 --out runs/sampled")
    run_command("eval babyai --policy epsilon:0.3 -n 3 --out runs/babyai")
    run_command("probe --policy epsilon:0.3 --ask facing,action --variants plain -n 4 --out runs/probe")
    fairgrid.build_suite(
        "empty", "MiniGrid-Empty-Random-5x5-v0", seeds=range(8), validation=2, max_steps=12, workers=1
    )
    run_command("eval empty --text-only --policy policy.py:reply -r 3 --out runs/directory")
    run_command("eval empty --exact --policy epsilon:0.5 --out runs/exact")
    with ChatServer(respond_with_logprobs) as server:
        run_command(f"eval empty --text-only --choose -m scripted -b {server.url} -r 2 --out runs/choose")
    fairgrid.build_suite("bonus", "bonus.py:KeyBonus", seeds=range(6), validation=2, workers=1)
    run_command("eval bonus --env bonus.py:KeyBonus --policy epsilon:0.3 -r 2 --out runs/hosted")
    run_command(
        "eval bonus --env bonus.py:KeyBonus --text-only --policy policy.py:reply --out runs/hosted-invalid"
    )
    run_command("demos demonstrations --suite empty --split validation --noise 0.3 --workers 1")
    ignored = shutil.ignore_patterns("*.lock", "__pycache__")
    shutil.copytree(".", Path(__file__).with_name("stored"), ignore=ignored, dirs_exist_ok=True)


if __name__ == "__main__":
    generate_fixtures()
