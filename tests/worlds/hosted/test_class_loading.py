"""A hosted suite runs only the class that the user names, and only while that class is the same."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import custom_worlds
import fairgrid
from fairgrid.errors import InputError
from fairgrid.worlds.registry import load_world

SOURCE = Path(custom_worlds.__file__).read_text()
OBSTACLES = "MiniGrid-Dynamic-Obstacles-Random-6x6-v0"


def test_rows_and_images_load_without_the_class(build_cached_suite, cli, tmp_path):
    suite = build_cached_suite(custom_worlds.Inventory)
    assert cli("export", tmp_path / "hub", "--suite", suite.directory).exit_code == 0
    script = (
        "import datasets, fairgrid, hashlib, json, sys\n"
        "for rows in datasets.load_dataset('hub')['train'], fairgrid.load_dataset('hub')['train']:\n"
        "    for row in rows:\n"
        "        pixels = hashlib.sha256(row['image'].tobytes()).hexdigest()\n"
        "        assert pixels == row['metadata']['image_sha256']\n"
        "assert 'custom_worlds' not in sys.modules\n"
        "print(json.dumps(row['initial_state']))"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, stdout=subprocess.PIPE)
    assert json.loads(result.stdout) == suite["train"][-1].initial_state


def test_playing_needs_the_class_to_be_named(build_cached_suite, cli, tmp_path):
    directory = build_cached_suite(custom_worlds.KeyBonus).directory
    with pytest.raises(InputError, match="--env"):
        fairgrid.make(directory)
    result = cli("eval", directory, "--policy", "random", "--out", tmp_path / "run")
    assert (result.exit_code, "--env" in result.output) == (2, True)
    fairgrid.make(directory, env=f"{custom_worlds.__file__}:KeyBonus").reset()
    fairgrid.make(build_cached_suite(OBSTACLES).directory).reset()


@pytest.mark.parametrize("name", ["planted:Env", "planted:Env-v0", "planted.py:Env", "CartPole-v1", "Grid"])
def test_a_manifest_cannot_choose_code(build_cached_suite, name, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("open('ran', 'w').close()")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    world = load_world("hosted", build_cached_suite(OBSTACLES).world.config | {"env_id": name})
    with pytest.raises(InputError, match="--env"):
        world.make_simulator([], 1, "view")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "attributes",
    [
        {"step": ["name", "os:system"]},
        {"thing": ["name", "builtins:eval"]},
        {"thing": ["function", "def MiniGridEnv.render", None, ["tuple"]]},
        {"thing": ["generator", "seed", ""]},
        {"thing": ["array", "O", [1], "AAAAAAAAAAA="]},
        {"render_mode": "human"},
        {"agent_dir": 7},
    ],
)
def test_a_state_cannot_choose_code_and_a_rejected_one_changes_nothing(build_cached_suite, attributes):
    env = fairgrid.make(build_cached_suite(OBSTACLES), observation="view")
    env.reset(seed=0)
    state = env.get_state()
    hidden = json.loads(state["hidden"])
    hidden[0][0] |= attributes
    with pytest.raises(InputError, match="hidden"):
        env.reset(options={"state": state | {"hidden": json.dumps(hidden)}})
    assert env.get_state() == state


def test_a_manifest_cannot_ask_minigrid_for_a_huge_board(build_cached_suite):
    world = load_world("hosted", build_cached_suite(OBSTACLES).world.config | {"arguments": {"size": 200}})
    with pytest.raises(InputError, match="past the limit"):
        world.make_simulator([], 1, "view")


@pytest.mark.parametrize(
    ("name", "old_text", "new_text"),
    [
        ("KeyBonus", "BONUS = 0.25", "BONUS = 0.26"),
        ("KeyBonus", "self.is_bonus_paid, reward = True,", "self.is_bonus_paid, reward = False,"),
        ("KeyBonus", "width=6, height=5, max_steps=40", "width=6, height=5, max_steps=41"),
        ("RightPickup", "else -1", "else -2"),
        ("FaceTarget", "if action == self.actions.toggle", "if action == self.actions.done"),
        ("Inventory", "0, 200, 200", "0, 200, 100"),
        ("Wanderers", "random.random() < 0.5", "random.random() < 0.1"),
    ],
)
def test_a_changed_class_is_refused(build_cached_suite, tmp_path, name, old_text, new_text):
    directory, file = build_cached_suite(getattr(custom_worlds, name)).directory, tmp_path / "moved.py"
    file.write_text(f"# Only a comment, another file name and other line numbers.\n{SOURCE}")
    fairgrid.make(directory, env=f"{file}:{name}").reset(seed=0)
    assert old_text in SOURCE
    file.write_text(SOURCE.replace(old_text, new_text))
    with pytest.raises(InputError, match="does not reproduce"):
        fairgrid.make(directory, env=f"{file}:{name}")


def test_a_change_to_one_task_is_refused_when_that_task_is_played(build_cached_suite):
    suite = build_cached_suite(custom_worlds.TwoCells)
    task = max(suite.candidates, key=lambda task: task.metadata["seed"])

    class Changed(custom_worlds.TwoCells):
        def reset(self, *, seed):
            return super().reset(seed=seed + (seed == task.metadata["seed"]))

    env = fairgrid.make(suite.directory, env=Changed)
    with pytest.raises(InputError, match=f"does not reproduce.*seed {task.metadata['seed']} gives"):
        env.reset(options={"task_id": task.task_id})


def test_an_env_pickles_in_the_middle_of_an_episode(build_cached_suite):
    env = fairgrid.make(build_cached_suite(custom_worlds.Wanderers), observation="text")
    env.reset(seed=0), env.step(0)
    clone = pickle.loads(pickle.dumps(env))
    assert [clone.step(1) for _ in range(5)] == [env.step(1) for _ in range(5)]
