"""Seeds, levels and rules at build time."""

import gymnasium
import pytest
from minigrid.core.world_object import Goal
from minigrid.envs import FetchEnv
from minigrid.envs.babyai import GoToLocal
from minigrid.envs.babyai.core import verifier

import fairgrid
from fairgrid.errors import InputError, UnsupportedError
from fairgrid.worlds.base import GenerationAbandonedError
from fairgrid.worlds.grid.source import make_source
from worlds.grid.missions.mission_boards import get_source


class StatefulLevel(GoToLocal):
    def gen_mission(self):
        super().gen_mission()
        self.num_dists += 1


class Hangs(GoToLocal):
    def gen_mission(self):
        while self.np_random_seed in (0, 2):
            self._rand_int(0, 2)
        super().gen_mission()


def test_generation_is_independent_of_the_previous_episode():
    source = make_source(StatefulLevel, {}, None)
    assert source.generate(5) == source.generate(5) == make_source(StatefulLevel, {}, None).generate(5)


def test_hanging_seed_is_abandoned_without_affecting_others():
    source = make_source(Hangs, {}, None)
    with pytest.raises(GenerationAbandonedError, match="random draws"):
        source.generate(2)
    assert source.generate(3) == get_source("BabyAI-GoToLocal-v0").generate(3) | {"env_id": "Hangs"}


def test_done_actions_mode_is_rejected_and_not_hosted(monkeypatch):
    state = get_source("BabyAI-GoToLocal-v0").generate(0)
    monkeypatch.setattr(verifier, "use_done_actions", "0")
    for use in (lambda: make_source("BabyAI-GoToLocal-v0", {}, None), lambda: fairgrid.restore_native(state)):
        with pytest.raises(InputError, match="BABYAI_DONE_ACTIONS") as error:
            use()
        assert not isinstance(error.value, UnsupportedError)


class OwnStep(FetchEnv):
    def step(self, action):
        return super().step(action)


class OwnReward(GoToLocal):
    def _reward(self):
        return 1


class OwnInstruction(GoToLocal):
    class Eager(verifier.GoToInstr):
        def verify_action(self, action):
            return "success"

    def gen_mission(self):
        super().gen_mission()
        self.instrs = self.Eager(self.instrs.desc)


class StrictOrder(GoToLocal):
    def gen_mission(self):
        super().gen_mission()
        self.instrs = verifier.BeforeInstr(self.instrs, verifier.GoToInstr(self.instrs.desc), strict=True)


class WithGoal(GoToLocal):
    def gen_mission(self):
        super().gen_mission()
        self.place_obj(Goal())


def make_wrapped_env():
    return gymnasium.wrappers.TimeLimit(GoToLocal(), 5)


@pytest.mark.parametrize("env", [OwnStep, OwnReward, OwnInstruction, StrictOrder, WithGoal, make_wrapped_env])
def test_custom_rules_raise_unsupported_error(env):
    with pytest.raises(UnsupportedError):
        make_source(env, {}, None)


def test_max_steps_defaults_to_the_minigrid_value():
    source, env = get_source("BabyAI-BossLevel-v0"), gymnasium.make("BabyAI-BossLevel-v0").unwrapped
    limits = [source.generate(seed)["max_steps"] for seed in range(5)]
    assert limits == [env.reset(seed=seed) and env.max_steps for seed in range(5)] and len(set(limits)) > 1
    fixed = make_source("BabyAI-BossLevel-v0", {}, 100)
    assert fixed.generate(3)["max_steps"] == 100 and fixed.world.protocol != source.world.protocol


def test_mix_assigns_seeds_to_levels_round_robin():
    source = get_source("babyai")
    levels = [source.world.columns.get_metadata(source.generate(seed))["level"] for seed in range(16)]
    assert (levels[0], levels[-1], len(set(levels))) == ("GoToLocal", "BossLevel", 16)
    assert source.generate(31) == get_source("BabyAI-BossLevel-v0").generate(31)
    assert make_source("BabyAI", {"levels": ["pickuploc", "GoToLocal"]}, None).world.size == (8, 8)
    with pytest.raises(InputError, match="one or more of GoToLocal"):
        make_source("babyai", {"levels": "Boss"}, None)


def test_balrog_levels_match_their_specification():
    source, kinds = get_source("babyai-balrog"), set()
    for state in map(source.generate, range(200)):
        object_count = sum(cell[0] > 2 for column in state["grid"] for cell in column)
        verbs = " ".join(clause["verb"] for clause in state["clauses"])
        kinds.add((state["env_id"], verbs, state["width"], state["max_steps"], object_count))
        held_out = ("yellow box", "red key", "red door", "green ball", "grey door")
        assert not any(name in state["mission"] for name in held_out)
    assert kinds == {
        ("GoTo", "goto", 8, 64, 1),
        ("Pickup", "pickup", 8, 64, 1),
        ("Open", "open", 15, 128, 2),
        ("PutNext", "putnext", 8, 128, 2),
        ("PickupThenGoTo", "pickup goto", 8, 128, 2),
    }


@pytest.mark.parametrize("env", ["BabyAI-MiniBossLevel-v0", "MiniGrid-GoToDoor-6x6-v0"])
def test_mission_suite_builds_verifies_and_is_solvable(env, tmp_path, cli):
    suite = fairgrid.build_suite(tmp_path / "suite", env, seeds=range(24), validation=4, workers=1)
    assert cli("verify", suite.directory, "--bfs", "--workers", 1).exit_code == 0
    env_under_test = fairgrid.make(suite, split="validation", observation="view")
    env_under_test.reset(seed=0)
    *_, (_, reward, terminated, _, _) = map(
        env_under_test.step, suite.world.solver.solve(env_under_test.get_state())
    )
    assert terminated and reward > 0.1
