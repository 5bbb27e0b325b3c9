import inspect

import pytest

from fairgrid.adapters.trl import Environment, prompt_dataset
from fairgrid.errors import InputError


@pytest.fixture
def courier():
    environment = Environment("robocourier", text_only=True)
    environment.reset(**prompt_dataset("robocourier")[0])
    return environment


@pytest.mark.needs("transformers")
def test_the_only_tool_is_act_with_one_string(courier):
    from transformers.utils.chat_template_utils import get_json_schema

    methods = [name for name, _ in inspect.getmembers(Environment, inspect.isfunction) if name[0] != "_"]
    assert methods == ["act", "get_reward", "reset"]
    parameters = get_json_schema(courier.act)["function"]["parameters"]
    assert (parameters["required"], parameters["properties"]["action"]["type"]) == (["action"], "string")


@pytest.mark.parametrize(
    "arguments", [{}, {"action": 0}, {"action": ["up"]}, {"move": "up"}, {"action": "up", "self": 1}]
)
def test_malformed_tool_call_takes_one_step(courier, arguments):
    answer = courier.act(**arguments)
    assert "Actions left: 199" in answer
    assert "invalid reply" in answer


def test_examples_precede_the_first_turn_and_system_role_can_be_disabled():
    options = {"prompting": {"shots": 2, "system_role": False}}
    (message,) = (row := prompt_dataset(**options)[0])["prompt"]
    assert message["role"] == "user"
    assert message["content"].startswith("You control an agent")
    parts = Environment(**options).reset(**row)
    assert [part["type"] for part in parts] == ["image", "text"] * 3
    assert parts[1]["text"].startswith("Example 1")
    assert parts[1]["text"].endswith("Good call: act('left')\n\n")


def test_unknown_keyword_is_named_in_the_error():
    with pytest.raises(InputError, match="txt_only"):
        Environment(txt_only=True)
