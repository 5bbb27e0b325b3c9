import pytest

from fairgrid.play.dialogue.grammar import DOORKEY_ACTIONS, parse_reply

REASONING = "<action>left</action>?"
HARMONY_REASONING = f"<|channel|>analysis<|message|>{REASONING}<|end|>"
HARMONY_FINAL = "<|start|>assistant<|channel|>final<|message|>"
TEMPLATES = [
    HARMONY_REASONING + HARMONY_FINAL + "{}",
    HARMONY_REASONING + HARMONY_FINAL + "{}<|return|>",
    REASONING + "<|end|>" + HARMONY_FINAL + "{}",
    f"analysis{REASONING}assistantfinal{{}}",
    f"<|channel>thought\n{REASONING}<channel|>{{}}",
    f"{REASONING}<channel|>{{}}",
    f"<seed:think>{REASONING}</seed:think>{{}}",
    f"<thought>{REASONING}</thought>{{}}",
    f"<|START_THINKING|>{REASONING}<|END_THINKING|><|START_RESPONSE|>{{}}<|END_RESPONSE|>",
]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("answer", ["forward", "<action>forward</action>"])
def test_a_reasoning_channel_is_not_read_as_the_answer(template, answer):
    assert parse_reply(template.format(answer), DOORKEY_ACTIONS).actions == ("forward",)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (HARMONY_REASONING, "empty"),
        (HARMONY_REASONING.removesuffix("<|end|>"), "unfinished_thought"),
        (f"<|channel|>commentary to=functions.act<|message|>{REASONING}<|call|>", "empty"),
        (f"<|channel>thought\n{REASONING}", "unfinished_thought"),
        (f"<|channel>thought\n</think>{REASONING}", "unfinished_thought"),
    ],
)
def test_a_reply_with_only_a_reasoning_channel_is_invalid(reply, cause):
    assert parse_reply(reply, DOORKEY_ACTIONS).cause == cause


def test_grammar_2_is_unchanged_for_stored_runs():
    assert parse_reply(TEMPLATES[0].format("forward"), DOORKEY_ACTIONS, grammar=2).actions == ("left",)
