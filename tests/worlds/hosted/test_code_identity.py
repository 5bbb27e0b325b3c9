"""An edit to user code, or to a module that it imports, changes the identity of a world or a policy."""

import pickle
import subprocess
import sys

import pytest

import fairgrid
from custom_worlds import Yard
from fairgrid.adapters import trl
from fairgrid.errors import InputError
from fairgrid.user_code import load_object
from fairgrid.worlds.hosted.code_hash import hash_world_code

WORLD_SOURCE = """
from minigrid.envs import EmptyEnv


class Corridor(EmptyEnv):
    def __init__(self):
        super().__init__(size=5, agent_start_pos=None, max_steps=60)

    def step(self, action):
        from late_costs import get_cost

        observation, reward, *rest = super().step(action)
        return observation, reward - get_cost(self.step_count), *rest
"""
COST_SOURCE = "def get_cost(step_count):\n    return 0.0\n"
EDITED_COST_SOURCE = "def get_cost(step_count):\n    return 0.01 * (step_count > 40)\n"


def test_editing_an_imported_module_changes_the_world_hash_and_the_rewards(tmp_path):
    world_file, cost_file = tmp_path / "corridor.py", tmp_path / "late_costs.py"
    world_file.write_text(WORLD_SOURCE)
    cost_file.write_text(COST_SOURCE)
    env = f"{world_file}:Corridor"
    original = fairgrid.build_suite(tmp_path / "suite", env, seeds=range(6), validation=1, workers=1)
    original_hash = original.world.code_sha256
    assert pickle.loads(pickle.dumps(original.world)).code_sha256 == original_hash

    cost_file.write_text(f"# A comment.\n{COST_SOURCE}")
    assert fairgrid.load_suite(original.directory, env=env).world.code_sha256 == original_hash

    cost_file.write_text(EDITED_COST_SOURCE)
    edited = fairgrid.load_suite(original.directory, env=env)
    assert edited.digest == original.digest
    assert edited.world.code_sha256 not in (None, original_hash)
    with fairgrid.make(edited, observation="view") as task_env:
        task_env.reset(seed=0)
        assert sum(task_env.step(0)[1] for _ in range(60)) == pytest.approx(-0.2)


def test_a_closure_value_is_part_of_the_world_hash(build_cached_suite):
    def create_class(late_cost):
        class LateCost(Yard):
            def step(self, action):
                observation, reward, *rest = super().step(action)
                return observation, reward - late_cost * (self.step_count > 38), *rest

        return LateCost

    suite = build_cached_suite(create_class(0.5), 6)
    assert suite.with_env(create_class(0.5)).world.code_sha256 == suite.world.code_sha256
    assert suite.with_env(create_class(0.25)).world.code_sha256 != suite.world.code_sha256


@pytest.mark.parametrize(
    ("module_name", "policy_source"),
    [
        ("eager_helper", "from eager_helper import ACTION\ndef act(prompt):\n    return ACTION\n"),
        ("lazy_helper", "def act(prompt):\n    import lazy_helper\n    return lazy_helper.ACTION\n"),
    ],
)
def test_resume_is_refused_after_an_edit_to_a_module_that_the_policy_imports(
    module_name, policy_source, tmp_path
):
    (tmp_path / "policy.py").write_text(policy_source)
    (tmp_path / f"{module_name}.py").write_text("ACTION = 'left'\n")
    options = {"policy": f"{tmp_path}/policy.py:act", "out": tmp_path / "run", "text_only": True}
    fairgrid.run_eval("doorkey-8x8", tasks=1, **options)
    assert fairgrid.run_eval("doorkey-8x8", tasks=2, resume=True, **options)["episodes"] == 2
    (tmp_path / f"{module_name}.py").write_text("ACTION = 'forward'\n")
    with pytest.raises(InputError, match="sha256"):
        fairgrid.run_eval("doorkey-8x8", tasks=4, resume=True, **options)
    assert load_object(options["policy"]).value(None) == "forward"


def test_a_script_and_its_import_have_the_same_world_hash(tmp_path):
    (tmp_path / "late_costs.py").write_text(COST_SOURCE)
    script = tmp_path / "corridor.py"
    script.write_text(
        f"{WORLD_SOURCE}\nif __name__ == '__main__':\n"
        "    from fairgrid.worlds.hosted.code_hash import hash_world_code\n"
        "    print(hash_world_code([Corridor]))\n"
    )
    output = subprocess.run([sys.executable, script], check=True, capture_output=True, text=True).stdout
    assert output.split()[-1] == hash_world_code([load_object(f"{script}:Corridor").value])


def test_an_edited_advantage_policy_is_not_served_from_the_cache(tmp_path):
    policy_file, rewards = tmp_path / "baseline.py", []
    for probabilities in ([0.2] * 5, [0.1, 0.1, 0.4, 0.2, 0.2]):
        policy_file.write_text(
            "import fairgrid, numpy\n"
            f"policy = fairgrid.ArrayPolicy(lambda grids: numpy.tile({probabilities}, (len(grids), 1)), "
            "observation='grid')\n"
        )
        environment = trl.Environment("doorkey-8x8", text_only=True, advantage=f"{policy_file}:policy")
        environment.reset(fairgrid.load_suite("doorkey-8x8")["train"].task_ids[0])
        rewards.append(environment.get_reward())
    assert rewards[0] != pytest.approx(rewards[1])
