import asyncio

import pytest

import fairgrid
from fairgrid.adapters.vagen import Environment
from fairgrid.errors import InputError


def test_seeds_wrap_around_in_training_only(doorkey):
    seed = 2**31 - 1
    _, info = asyncio.run(Environment({"split": "train"}).reset(seed))
    assert info["task_id"] == doorkey["train"].task_ids[seed % 2886]
    with pytest.raises(InputError, match="0 to 255, got 256"):
        asyncio.run(Environment({"split": "validation"}).reset(256))


def test_config_requires_a_split():
    with pytest.raises(InputError, match="missing required field `split`"):
        Environment({"suite": "robocourier"})


def test_system_prompt_excludes_examples_of_the_current_task(tmp_path):
    suite = fairgrid.build_suite(
        tmp_path / "suite", "MiniGrid-DoorKey-6x6-v0", seeds=range(2), validation=0, workers=1
    )
    environment = Environment(
        {"suite": suite, "split": "train", "prompting": {"shots": 4}, "text_only": True}
    )
    system_prompts = []
    for seed in range(2):
        asyncio.run(environment.reset(seed))
        system_prompts.append(asyncio.run(environment.system_prompt())["obs_str"])
    assert system_prompts[0] != system_prompts[1]


def test_replies_use_the_answer_tag():
    environment = Environment({"split": "train"})
    asyncio.run(environment.reset(0))
    assert "<answer>NAME</answer>" in asyncio.run(environment.system_prompt())["obs_str"]
    steps = [asyncio.run(environment.step(f"<{tag}>left</{tag}>")) for tag in ("answer", "action")]
    assert [step[3]["is_action_valid"] for step in steps] == [True, False]


def test_placeholder_count_equals_image_count_for_any_reply():
    environment = Environment({"split": "train", "prompting": {"history": 2, "shots": 1}})
    asyncio.run(environment.reset(0))
    observation = asyncio.run(environment.step("<image><video>"))[0]
    for message, count in ((asyncio.run(environment.system_prompt()), 1), (observation, 2)):
        assert message["obs_str"].count("<image>") == len(message["multi_modal_input"]["<image>"]) == count
    assert "Reply: [image][video]\n\n<image>\nMission" in observation["obs_str"]
    assert "Reply: <answer>left</answer>" in asyncio.run(environment.system_prompt())["obs_str"]
