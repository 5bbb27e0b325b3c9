import base64
import hashlib
import pickle

import pytest

from fairgrid import Dialogue
from fairgrid.errors import EpisodeError, InputError


@pytest.fixture
def dialogue(doorkey):
    with Dialogue(doorkey, "validation") as dialogue:
        dialogue.reset(index=0)
        yield dialogue


def get_solution(dialogue):
    return [dialogue.world.actions[action] for action in dialogue.world.solver.solve(dialogue.state)]


def test_prompt_has_exactly_the_protocol_fields(dialogue):
    dialogue.step("left")
    dialogue.step("<action>left</action>")
    dialogue.step("toggle")
    prompt = dialogue.prompt()
    facing = dialogue.world.narrator.get_status(dialogue.state)["Facing"]
    assert prompt.text.splitlines() == [
        "Mission: use the key to open the door and then get to the goal",
        f"Facing: {facing}",
        "Carrying: nothing",
        "Actions left: 61",
        "Last actions, oldest first:",
        f"- left: turned to face {facing}",
        "- toggle: no effect",
    ]
    system, user = prompt.messages()
    assert system == {"role": "system", "content": dialogue.system}
    image, text = user["content"]
    assert base64.b64decode(image["image_url"]["url"].removeprefix("data:image/png;base64,")) == prompt.png
    assert text == {"type": "text", "text": prompt.text}
    assert dialogue.task_id.encode() not in pickle.dumps(prompt)


def test_the_image_is_the_published_frame(dialogue, doorkey):
    pixels = dialogue.prompt().image.tobytes()
    assert hashlib.sha256(pixels).hexdigest() == doorkey["validation"][0].metadata["image_sha256"]


@pytest.mark.parametrize(
    ("text_only", "version", "digest"),
    [(False, "fairgrid-vlm-v1", "647ee7d6fffad4da"), (True, "fairgrid-text-v1", "5eed4429388e1c3f")],
)
def test_prompt_text_is_pinned_to_its_version(doorkey, text_only, version, digest):
    dialogue = Dialogue(doorkey, "validation", text_only=text_only)
    dialogue.reset(index=0)
    texts = [dialogue.system]
    for reply in ["?", "toggle", *get_solution(dialogue)]:
        texts.append(dialogue.prompt().text)
        dialogue.step(reply)
    assert (dialogue.version, hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]) == (version, digest)


@pytest.mark.parametrize(("reply", "cut_off"), [("SECRET go left", False), (None, False), ("left", True)])
def test_invalid_reply_takes_one_step_and_is_not_echoed(dialogue, reply, cut_off):
    before = dialogue.state
    result = dialogue.step(reply, cut_off=cut_off)
    assert (result.action, result.reward, result.done) == (None, 0, False)
    assert dialogue.state == before | {"step_count": 1}
    assert (dialogue.steps, dialogue.invalid) == (1, 1)
    assert dialogue.prompt().text.endswith("oldest first:\n- invalid reply: one action was spent")


def test_success_on_the_last_step_is_rewarded_once(dialogue):
    actions = get_solution(dialogue)
    results = [dialogue.step(reply) for reply in [""] * (64 - len(actions)) + actions]
    assert [result.done for result in results] == [False] * 63 + [True]
    assert results[-1] == ("forward", pytest.approx(0.1), True, True, True)

    state = dialogue.state
    assert dialogue.step("left") == (None, 0, True, True, True)
    assert (dialogue.state, dialogue.steps, dialogue.reward) == (state, 64, pytest.approx(0.1))
    dialogue.reset(state=state)
    assert dialogue.done


def test_reset_clears_the_previous_episode(dialogue):
    first = dialogue.prompt()
    for reply in ["?", *get_solution(dialogue)]:
        dialogue.step(reply)
    assert dialogue.success
    dialogue.reset(task_id=dialogue.task_id)
    assert (dialogue.success, dialogue.done, dialogue.reward, dialogue.invalid) == (False, False, 0, 0)
    assert dialogue.prompt() == first


def test_text_only_with_another_tag(doorkey):
    dialogue = Dialogue(doorkey, text_only=True, tag="answer")
    dialogue.reset(seed=1)
    prompt = dialogue.prompt()
    assert (prompt.png, prompt.image, prompt.content()) == (None, None, prompt.text)
    assert prompt.text.startswith(doorkey.world.narrator.describe(dialogue.state))
    assert prompt.text.count("Mission:") == 1
    assert "<answer>NAME</answer>" in prompt.system
    assert dialogue.step("<answer>left</answer>").action == "left"
    assert dialogue.step("<action>left</action>").action is None


def test_invalid_calls_raise(doorkey):
    with pytest.raises(EpisodeError, match="reset first"):
        Dialogue(doorkey).step("left")
    with pytest.raises(InputError, match="plain name"):
        Dialogue(doorkey, tag="<a>")
    with pytest.raises(InputError, match="unknown reset option"):
        Dialogue(doorkey).reset(task=3)
