"""Chat templates, thoughts and `choose`, on models with known next-token probabilities."""

import json

import pytest

import fairgrid
from fairgrid.errors import InputError

pytestmark = pytest.mark.needs("torch", "transformers")
PROMPT = fairgrid.Prompt("Win the game.", "Move.", None, ("left", "right", "forward", "forward_left"), 0)
MESSAGES = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
THINKING_TEMPLATE = MESSAGES + (
    "{% if add_generation_prompt %}assistant:{{ '<think>' if enable_thinking is not false }}{% endif %}"
)


def build_policy(transitions, *arguments, **options):
    from evaluation.policies.tiny_models import build_bigram_model

    network, tokenizer = build_bigram_model(transitions, *arguments)
    return fairgrid.LocalModel(network, processor=tokenizer, **options)


@pytest.mark.parametrize(
    ("transitions", "expected"),
    [
        ({":": {"turn": 0.9999, "forward": 1e-4}, "turn": {"left": 1}}, [0.9999, 0, 1e-4, 0]),
        ({":": {"Left": 0.5, "left": 0.2, "right": 0.3}}, [0.7, 0.3, 0, 0]),
        ({":": {"forward": 1}, "forward": {"_": 0.75, "<end>": 0.25}, "_": {"left": 1}}, [0, 0, 0.25, 0.75]),
        ({":": {"turn": 0.6, "go": 0.4}, "turn": {"left": 1}, "go": {"forward": 1}}, [0.6, 0, 0.4, 0]),
    ],
)
def test_choose_sums_every_spelling_of_a_name(transitions, expected):
    (reply,) = build_policy(transitions, choose=True).generate_replies([PROMPT])
    assert reply.probabilities == pytest.approx([*expected, 0], abs=1e-5)
    (greedy,) = build_policy(transitions, choose=True, temperature=0).generate_replies([PROMPT])
    assert greedy.probabilities[expected.index(max(expected))] == 1


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("first_token", "second_token"), [("Okay", "so"), ("<think>", "Right")])
def test_negligible_name_probability_is_an_invalid_reply(first_token, second_token, temperature):
    transitions = {":": {first_token: 1, "Right": 1e-7}, first_token: {second_token: 1}}
    (reply,) = build_policy(transitions, choose=True, temperature=temperature).generate_replies([PROMPT])
    assert reply.probabilities == [0, 0, 0, 0, 1] and reply.text == f"{first_token} {second_token}"


def test_choose_uses_the_generation_prompt():
    template = (  # the system prompt is rendered only inside a final user message
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "{{ messages[0].content if loop.last }} {{ m.content }}:{% else %} {{ m.content }}<end>{% endif %}"
        "{% endfor %}"
    )
    (choice,), (text,) = (
        build_policy({":": {"left": 1}}, (), template, choose=choose).generate_replies([PROMPT])
        for choose in (True, False)
    )
    assert choice.prompt_tokens == text.prompt_tokens == 7


def test_choose_continues_after_the_empty_thought_of_a_finished_reply():
    template = (
        "{% for m in messages %}{{ m.role }}:{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}"
        "{% endfor %}{{ 'assistant:<think>' if add_generation_prompt }}"
    )
    transitions = {"<think>": {"right": 1}, "</think>": {"left": 1}}
    (reply,) = build_policy(transitions, ("<think>", "</think>"), template, choose=True).generate_replies(
        [PROMPT]
    )
    assert reply.probabilities[0] == pytest.approx(1)


def test_thought_opened_by_the_template_is_never_an_action():
    arguments = {"<think>": {"right": 1}}, ("<think>",), THINKING_TEMPLATE
    with pytest.raises(InputError, match="inside a thought"):
        build_policy(*arguments, choose=True).generate_replies([PROMPT])
    (reply,) = build_policy(*arguments).generate_replies([PROMPT])
    assert (reply.text, reply.reasoning) == ("", "right")


def test_special_tokens_delimit_thoughts():
    tokens = [":", "[THINK]", "<action>", "left", "</action>", "?", "[/THINK]", "forward"]
    transitions = {token: {tokens[index + 1]: 1} for index, token in enumerate(tokens[:-1])}
    (reply,) = build_policy(transitions, ("[THINK]", "[/THINK]")).generate_replies([PROMPT])
    assert fairgrid.parse_action(reply.text) == "forward"


def test_template_variable_is_applied_and_recorded(cli, tmp_path):
    from evaluation.policies.tiny_models import build_bigram_model

    for part in build_bigram_model({":": {"left": 1}}, ("<think>",), THINKING_TEMPLATE):
        part.save_pretrained(tmp_path / "model")
    command = "eval", "--hf", tmp_path / "model", "--text-only", "-n", 1, "--json", "--out", tmp_path / "run"
    assert "takes ['enable_thinking']" in cli(*command, "-S", '{"thinking": false}').stderr
    assert json.loads(cli(*command, "-S", '{"enable_thinking": false}').stdout)["invalid_rate"] == 0
    conditions = json.loads((tmp_path / "run/run.json").read_text())["conditions"]
    assert conditions["sampling"]["processor_options"] == {"enable_thinking": False}


def test_template_date_is_constant():
    template = "{{ ':' if strftime_now('%Y-%m-%d') == '2026-01-01' else 'today' }}"
    assert build_policy({":": {"left": 1}}, (), template).generate_replies([PROMPT])[0].text == "left"
