import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairgrid import parse_action
from fairgrid.errors import InputError
from fairgrid.play.dialogue.grammar import CAUSES, DOORKEY_ACTIONS, parse_reply

VALID = [
    ("<action>left</action>", "left"),
    ("<ACTION>\r\n Forward\t</Action>\n", "forward"),
    ("  Toggle\n", "toggle"),
    ("Don't go left. <action>right</action> That is all.", "right"),
    ("<think>try <action>left</action>? no</think><action>pickup</action>", "pickup"),
    ("<THINK>\nleft\n</THINK>\nright", "right"),
    ("<think>a</think><action>left</action><think><action>right</action></think>", "left"),
    ("the template opened it: <action>left</action></think><action>right</action>", "right"),
    ("<action>left</action> so <action>LEFT</action>", "left"),
]
INVALID = [
    None,
    "",
    " \n",
    "don't go left",
    "left right",
    "drop",
    "<action>drop</action>",
    "<action>done</action>",
    "<action></action>",
    "<action>2</action>",
    "<action>go left</action>",
    "<action>left</action><action>right</action>",
    "<action>left</action><action>drop</action>",
    "<action>left",
    "<action>left</act",
    "left</action>",
    "<action>left</action><action>ri",
    "<action>right<action>left</action>",
    "<think><action>left</action></think>",
    "<think><action>left</action>",
    "<action>left</action><think>or perhaps",
    "le<think></think>ft",
    "<answer>left</answer>",
]


ALIASED = [
    ("turn left", "left"),
    ("Left.", "left"),
    ("**Go forward**", "forward"),
    ("<action>Turn  Right</action>", "right"),
    ("<action>move_forward</action>", "forward"),
    ("<action>pick up</action>", "pickup"),
    ("<action>pick-up</action>", "pickup"),
    ("<action>**left**</action>", "left"),
    ("<action>__left__</action>", "left"),
    ("<action>`toggle`.</action>", "toggle"),
    ('<action>"left"</action>', "left"),
    ("<action><|begin_of_box|>left<|end_of_box|></action>", "left"),
    (r"<action>$\boxed{\text{turn left}}$</action>", "left"),
    ("<action>turn left</action> so <action>left</action>", "left"),
    ("I will answer in <action> tags.\n<action>left</action>", "left"),
    ("The <action> tag needs a name. Not right, so: <action>left</action>", "left"),
    ("I must use <action></action> tags: <action>left</action>", "left"),
    ("The format is <action>NAME</action>, so <action>left</action>", "left"),
    ("As <action>...</action>, then: <action>left</action>", "left"),
    ("Between `<action>` and `</action>`: <action>left</action>", "left"),
    ("Open with <action> and then close it with </action>. <action>left</action>", "left"),
    ("I end with </action>. <action>left</action>", "left"),
    ("<reasoning><action>right</action></reasoning><action>left</action>", "left"),
    ("[THINK]<action>right</action>[/THINK]<action>left</action>", "left"),
    ("◁think▷right◁/think▷left", "left"),
    ("<action>right</action>?[/THINK]<action>left</action>", "left"),
    ("<reasoning></think><action>right</action></reasoning><action>left</action>", "left"),
]
EXPECTED_CAUSES = {
    "": "empty",
    "<think>left</think>": "empty",
    "<action>left</action>[THINK]or": "unfinished_thought",
    "<reasoning></think><action>left</action>": "unfinished_thought",
    "I turn left": "no_action",
    "left?": "no_action",
    "do not turn left": "no_action",
    "<action>left": "unpaired_tag",
    "<action> turn right <action>left</action>": "unpaired_tag",
    "right</action><action>left</action>": "unpaired_tag",
    "<action>left</action> or <action>": "unpaired_tag",
    "<action>NAME</action>": "unknown_action",
    "<action>~~left~~</action>": "unknown_action",
    "<action>not left</action>": "unknown_action",
    "<action>left or right</action>": "unknown_action",
    "<action>left, left</action>": "unknown_action",
    "<action>turn around</action>": "unknown_action",
    "<action>jump</action><action>left</action>": "unknown_action",
    "<action> maybe go right </action><action>left</action>": "unknown_action",
    "<action>left, forward</action>": "several_actions",
    "Like <action>right</action>. So <action>left</action>": "several_actions",
}


@pytest.mark.parametrize("grammar", [1, 2])
@pytest.mark.parametrize(("reply", "action"), VALID + [(reply, None) for reply in INVALID])
def test_parse_action(reply, action, grammar):
    assert parse_action(reply, grammar=grammar) == action


@pytest.mark.parametrize(("reply", "action"), ALIASED)
def test_aliases_require_grammar_2(reply, action):
    assert (parse_action(reply), parse_action(reply, grammar=1)) == (action, None)


@pytest.mark.parametrize(("reply", "cause"), EXPECTED_CAUSES.items())
def test_an_invalid_reply_has_a_cause(reply, cause):
    assert parse_reply(reply, DOORKEY_ACTIONS) == ((), cause)
    assert cause in CAUSES


def test_aliases_depend_on_the_action_set():
    compass, maze = ("up", "down", "left", "right"), ("noop", "forward", "left", "forward_left")
    assert [parse_action(reply, compass) for reply in ("go left", "move up", "turn left")] == [
        "left",
        "up",
        None,
    ]
    assert [parse_action(reply, maze) for reply in ("forward left", "No-op")] == ["forward_left", "noop"]
    assert parse_reply("forward_left left", maze, limit=3).actions == ("forward_left", "left")
    assert parse_reply("forward left", maze, limit=3).actions == ()
    assert [parse_action(reply, ("-1", "1")) for reply in ("-1", "1", "*1*")] == ["-1", "1", None]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<action>left</action>", (("left",), None)),
        ("<action>left, left, pick up</action>", (("left", "left", "pickup"), None)),
        ("<action>left</action><action>left</action>", (("left", "left"), None)),
        ("<action>turn left\ngo forward\n</action>", (("left", "forward"), None)),
        ("<action>[left, then forward]</action>", (("left", "forward"), None)),
        ("left forward", (("left", "forward"), None)),
        ("<action>left, left, left, left</action>", ((), "too_many_actions")),
        ("<action>left, jump</action>", ((), "unknown_action")),
        ("<action>,</action>", ((), "unknown_action")),
    ],
)
def test_several_actions(reply, expected):
    assert parse_reply(reply, DOORKEY_ACTIONS, limit=3) == expected


def test_other_tags_and_actions():
    assert parse_action("<answer>Up</answer>", ("up", "down"), "answer") == "up"
    assert parse_action("<action>up</action>", ("up", "down"), "answer") is None
    assert parse_action("left", ("up", "down")) is None


@pytest.mark.parametrize("tag", ["", "<action>", "a.*", "Think", "reasoning", "two words"])
def test_invalid_tags_are_rejected(tag):
    with pytest.raises(InputError, match="tag must be a plain name"):
        parse_action("left", tag=tag)


def test_the_default_actions_are_doorkeys(doorkey):
    assert doorkey.world.actions == DOORKEY_ACTIONS


PIECES = st.lists(st.sampled_from(["<action>", "</action>", "<think>", " ", "<", "x", *DOORKEY_ACTIONS]))


@given(PIECES.map("".join), st.sampled_from(VALID))
def test_reasoning_never_changes_the_action(reasoning, case):
    reply, action = case
    assert parse_action(f"<think>{reasoning}</think>{reply}") == action


@given(st.sampled_from(DOORKEY_ACTIONS), st.data())
def test_no_proper_prefix_of_a_reply_is_valid(action, data):
    reply = f"<think>{action}</think><action>{action}</action>"
    assert parse_action(reply[: data.draw(st.integers(0, len(reply) - 1))]) is None


@pytest.mark.parametrize(
    "piece",
    [
        "<think>",
        "</think>",
        "<action>",
        "<action>a</action>",
        "<",
        " ",
        "<actio",
        "</action>",
        "*",
        "x ",
        "[think",
    ],
)
def test_long_repetitive_reply_terminates(piece):
    repeated = piece * (2**18 // len(piece))
    for reply in (repeated, f"<action>{repeated}x</action><action>?</action>"):
        assert parse_action(reply) is None


def test_minigrid_protocol_script():
    code = "import minigrid_protocol as p; print(p.parse_action('<action>left</action>'), len(p.ACTIONS))"
    code_directory = Path(__file__).parents[3] / "code"
    script = f"import sys; sys.path.append({str(code_directory)!r}); {code}"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "left 5\n"
