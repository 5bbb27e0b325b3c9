"""The prompt text of worlds with missions, compared with the behaviour of Farama's envs."""

import random
from pathlib import Path

import gymnasium
import minigrid  # noqa: F401 (registers the ids)
import pytest

import fairgrid
from fairgrid.worlds.base import start_task
from fairgrid.worlds.registry import make_source

ENVS = [
    "BabyAI-GoToLocalS5N2",
    "MiniGrid-Fetch-5x5-N2",
    "MiniGrid-GoToDoor-5x5",
    "MiniGrid-PutNear-6x6-N2",
    "MiniGrid-RedBlueDoors-6x6",
    "MiniGrid-MemoryS7",
]


def make_latest_source(env):
    """Return the source of the latest version of `env`, which varies between MiniGrid releases."""
    return make_source(
        max(env_id for env_id in gymnasium.registry if env_id.startswith(f"{env}-v")), {}, None
    )


def format_initial_text(env):
    source = make_latest_source(env)
    narrator = source.world.narrator
    return f"# {env}\n{narrator.get_instructions()}\n\n{narrator.describe(source.generate(0))}\n"


def test_mission_text_is_pinned():
    pinned = Path(__file__).with_name("wording") / "missions.txt"
    assert "\n".join(map(format_initial_text, ENVS)) == pinned.read_text("utf-8")


@pytest.mark.parametrize("env", ENVS)
def test_feedback_reports_the_same_outcome_as_minigrid(env):
    source, generator, outcomes = make_latest_source(env), random.Random(0), set()
    world = source.world
    for seed in range(16):
        state = source.generate(seed)
        native, simulator = fairgrid.restore_native(state), world.make_simulator([state], 1, "view")
        start_task(simulator, 0)
        solution, done = world.solver.solve(state) if seed < 2 else [], False
        while not done:
            action = solution.pop(0) if solution else generator.randrange(len(world.actions))
            _, reward, terminated, truncated, _ = native.step(world.spec.native_actions[action])
            simulator.step_one(action)
            before, state, done = state, simulator.get_state(0), terminated or truncated
            feedback = world.narrator.describe_transition(before, action, state)
            if terminated:
                assert feedback == ("completed the mission" if reward else "failed the mission")
                outcomes.add(feedback)
            else:
                assert "mission" not in feedback
                assert feedback != "no effect" or state["grid"] == before["grid"]
    assert len(outcomes) == (1 if env.startswith("BabyAI") else 2)
