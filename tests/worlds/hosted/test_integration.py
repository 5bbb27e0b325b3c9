"""A hosted suite through eval, reports, credit, prompts and the adapters."""

import json

import pytest

import custom_worlds
import fairgrid
from adapters.drivers import TrlDriver, VagenDriver, VerlAgentDriver

OBSTACLES = "MiniGrid-Dynamic-Obstacles-Random-6x6-v0"


def get_env_spec(env):
    return f"{custom_worlds.__file__}:{env.__name__}"


def test_a_run_is_played_reported_and_graded(build_cached_suite, cli, tmp_path):
    directory, env = (
        build_cached_suite(custom_worlds.KeyBonus).directory,
        ["--env", get_env_spec(custom_worlds.KeyBonus)],
    )
    for name, policy in (("best", "oracle"), ("noisy", "epsilon:0.3")):
        result = cli("eval", directory, *env, "--policy", policy, "--rollouts", 4, "--out", tmp_path / name)
        assert result.exit_code == 0, result.output
    assert json.loads((tmp_path / "best" / "summary.json").read_text())["success_rate"] == 1
    for command in (["report", "--html", tmp_path / "page.html"], ["credit"]):
        result = cli(*command, tmp_path / "noisy")
        assert (result.exit_code, "--env" in result.output) == (2, True), result.output
        result = cli(*command, tmp_path / "noisy", *env)
        assert result.exit_code == 0, result.output


def test_a_stochastic_run_replays_to_its_score(build_cached_suite, cli, tmp_path):
    directory = build_cached_suite(OBSTACLES).directory
    assert (
        cli("eval", directory, "--policy", "random", "--rollouts", 3, "--out", tmp_path / "run").exit_code
        == 0
    )
    result = cli("report", tmp_path / "run", "--html", tmp_path / "page.html")
    assert result.exit_code == 0, result.output


def test_exact_scores_equal_rollout_scores(build_cached_suite):
    suite = build_cached_suite(custom_worlds.Shaped)
    played, exact = (
        fairgrid.run_eval(suite, policy=lambda prompt: "<action>forward</action>", split="train", exact=exact)
        for exact in (False, True)
    )
    assert exact["mean_reward"] == pytest.approx(played["mean_reward"]) != 0
    assert exact["success_rate"] == pytest.approx(played["success_rate"])


def test_the_prompt_describes_visible_effects(build_cached_suite):
    suite = build_cached_suite(custom_worlds.Inventory)
    dialogue = fairgrid.Dialogue(suite, "train", text_only=True)
    dialogue.reset(index=0)
    texts = []
    for action in suite.reference_solutions()[dialogue.task_id][:-1]:
        dialogue.step(f"<action>{suite.world.actions[action]}</action>")
        texts.append(dialogue.text())
    assert "The gate takes both keys." in dialogue.system
    assert any("picked up the red key" in text for text in texts)
    assert any(
        "Carrying: red key, green key" in text or "Carrying: green key, red key" in text for text in texts
    )
    assert "no longer carrying the" in texts[-1] and "Ob" in texts[-1]


def test_the_egocentric_view_uses_the_hosted_observation(build_cached_suite):
    suite = build_cached_suite(custom_worlds.Trail)
    board_dialogue, egocentric_dialogue = (
        fairgrid.Dialogue(suite, "train", prompting=fairgrid.Prompting(view=view, text_only=True))
        for view in ("board", "egocentric")
    )
    for index in range(len(suite["train"])):
        board_dialogue.reset(index=index), egocentric_dialogue.reset(index=index)
        assert (
            "Gg" in board_dialogue.text()
            and "Gg" not in egocentric_dialogue.text()
            and "^^" in egocentric_dialogue.text()
        )


@pytest.mark.parametrize(
    "driver", [TrlDriver(), VagenDriver(), VerlAgentDriver()], ids=lambda driver: type(driver).__name__
)
def test_adapters_return_the_hosted_rewards_and_images(build_cached_suite, driver):
    suite = build_cached_suite(custom_worlds.Shaped)
    task, env = suite["validation"][0], fairgrid.make(suite, "validation")
    first_image = env.reset(options={"index": 0})[0]
    actions = suite.reference_solutions()[task.task_id]
    rewards = [env.skip()[1], *(env.step(action)[1] for action in actions)]
    replies = ["?", *(f"<action>{env.action_names[action]}</action>" for action in actions)]
    played = driver.play(
        {"suite": str(suite.directory), "env": get_env_spec(custom_worlds.Shaped)}, task.task_id, replies
    )
    assert played.success and sum(played.rewards) == pytest.approx(sum(rewards))
    assert played.seen[0].pixels == first_image.tobytes()
