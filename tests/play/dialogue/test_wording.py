"""Pinned prompt text for every world. Scores require identical text, so a change needs a new version."""

import random
from pathlib import Path

import numpy as np
import pytest
from minigrid.wrappers import RGBImgPartialObsWrapper

import fairgrid
from boards import make_random_state, parse_board
from fairgrid import Dialogue, Prompting
from fairgrid.play.dialogue.prompter import get_prompter
from fairgrid.worlds.base import start_task
from fairgrid.worlds.grid.schema import V1_IMPLIES, V2
from fairgrid.worlds.grid.world import infer_world

PINNED_DIRECTORY = Path(__file__).with_name("wording")
CASES = {
    "doorkey": ("doorkey-8x8", Prompting()),
    "doorkey-text": ("doorkey-8x8", Prompting(text_only=True)),
    "doorkey-egocentric": ("doorkey-8x8", Prompting(view="egocentric", text_only=True)),
    "doorkey-long": ("doorkey-8x8", Prompting(history=1, shots=1, actions_per_reply=3)),
    "doorkey-exact": ("doorkey-8x8", Prompting(stateless=True, choose=True)),
    "doorkey-balrog": ("doorkey-8x8", Prompting.named("balrog", history=2)),
    "lava-crossing": ("lava-crossing", Prompting(text_only=True)),
    "multiroom": ("multiroom", Prompting()),
    "robocourier": ("robocourier", Prompting(text_only=True)),
    "memory-maze": ("memory-maze-9x9", Prompting()),
}


def format_transcript(suite, prompting):
    """Return the request of the third turn, after a valid and an invalid reply."""
    with Dialogue(suite, "validation", prompting=prompting) as dialogue:
        dialogue.reset(index=0)
        dialogue.step("left")
        dialogue.step("?")
        lines = [f"# {dialogue.version}"]
        for message in dialogue.prompt().messages("transformers"):
            parts = [{"text": content}] if isinstance(content := message["content"], str) else content
            lines += [f"## {message['role']}", *(part.get("text", "[picture]") for part in parts)]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.needs(*["memory_maze"] * ("maze" in name))) for name in CASES],
)
def test_request_text_is_pinned(name):
    assert format_transcript(*CASES[name]) == (PINNED_DIRECTORY / f"{name}.txt").read_text("utf-8")


def test_maze_system_prompt_needs_no_extra():
    system = get_prompter(fairgrid.load_suite("memory-maze-9x9"), Prompting()).system
    assert f"## system\n{system}\n## user" in (PINNED_DIRECTORY / "memory-maze.txt").read_text("utf-8")


def collect_feedback(state, *names):
    world, lines = infer_world(state), []
    simulator = world.make_simulator([state], 1, "view")
    start_task(simulator, 0)
    for action in map(world.actions.index, names):
        before = simulator.get_state(0)
        simulator.step_one(action)
        lines.append(world.narrator.describe_transition(before, action, simulator.get_state(0)))
    return lines


@pytest.mark.parametrize(
    ("row", "actions", "lines"),
    [
        ("#>.~#", "forward forward", ["moved", "fell into lava"]),
        ("#>G.#", "forward", ["completed the mission"]),
        ("#<..#", "forward right left", ["blocked", "turned to face north", "turned to face west"]),
        ("#>o.#", "drop pickup drop", ["no effect", "picked up the blue ball", "dropped the blue ball"]),
        ("#>D.#", "toggle toggle", ["opened the door", "closed the door"]),
        ("#>L.#", "toggle", ["no effect"]),
        ("#>KL#", "pickup forward toggle", ["picked up the yellow key", "moved", "opened the door"]),
    ],
)
def test_grid_feedback(row, actions, lines):
    assert collect_feedback(parse_board(f"##### {row} #####"), *actions.split()) == lines


def test_feedback_on_a_box():
    state = parse_board("##### #>..# #####") | V1_IMPLIES | {"schema": V2}
    state["grid"][2][1], state["contents"] = [7, 0, 0], [{"position": [2, 1], "object": [5, 1, 0]}]
    assert collect_feedback(state, "pickup", "drop", "toggle", "pickup") == [
        "picked up the red box",
        "dropped the red box",
        "opened the box",
        "picked up the green key",
    ]


def test_courier_actions_match_its_instructions():
    dialogue = Dialogue("robocourier", "validation", text_only=True)
    dialogue.reset(index=0)
    start = dialogue.state | {"robot": [5, 5]}
    for name in dialogue.world.actions:
        dialogue.reset(state=start)
        dialogue.step(name)
        x, y = dialogue.state["robot"]
        change = f"{'x' if y == 5 else 'y'} {'+' if x + y > 10 else '-'} 1"
        assert f"- {name}: move one cell {name} ({change})" in dialogue.system
        assert f"You: ({x}, {y})" in dialogue.text()


def test_egocentric_image_matches_minigrid(doorkey):
    dialogue = Dialogue(doorkey, "validation", prompting=Prompting(view="egocentric"))
    dialogue.reset(index=0)
    for action in fairgrid.Oracle(doorkey).solution(dialogue.state):
        native = fairgrid.restore_native(dialogue.state).unwrapped
        expected = RGBImgPartialObsWrapper(native, tile_size=56).observation(native.gen_obs())["image"]
        assert np.array_equal(dialogue.prompt().image, expected)
        dialogue.step(action)


def test_balrog_view_description():
    state = parse_board("####### #o..K.# #..D..# #.....# #~.^.G# #######") | {"carrying": [5, 0, 0]}
    world = infer_world(state)
    assert world.narrator.make_balrog(world.egocentric).describe(state).splitlines() == [
        "Mission: get to the goal",
        "You carry a red key",
        "a blue ball 2 steps left and 3 steps forward",
        "lava 2 steps left",
        "a closed yellow door 2 steps forward",
        "a yellow key 1 step right and 3 steps forward",
        "a goal 2 steps right",
    ]
    state = parse_board("###### #.^..# ######")
    world = infer_world(state)
    assert world.narrator.make_balrog(world.egocentric).describe(state).splitlines()[1:] == [
        "a wall 1 step forward",
        "a wall 2 steps left",
        "a wall 3 steps right",
    ]


def test_egocentric_text_does_not_leak_hidden_cells():
    generator = random.Random(0)
    for _ in range(30):
        state = make_random_state(generator) | {"win": "goal", "target": None, "contents": []}
        world, native = infer_world(state), fairgrid.restore_native(state).unwrapped
        view = native.gen_obs()["image"]
        altered = state | {"grid": [[list(cell) for cell in column] for column in state["grid"]]}
        for x in range(1, state["width"] - 1):
            for y in range(1, state["height"] - 1):
                if (view_position := native.relative_coords(x, y)) is None or not view[view_position][0]:
                    altered["grid"][x][y] = [6, 3, 0]
        for narrator in (
            world.narrator.make_egocentric(world.egocentric),
            world.narrator.make_balrog(world.egocentric),
        ):
            assert narrator.describe(altered) == narrator.describe(state)
        assert narrator.describe(state).count(" key") == np.count_nonzero(view[..., 0] == 5)
