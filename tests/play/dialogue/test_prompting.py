import base64
import copy
import gc
import json
import pickle
import random
import types
from concurrent.futures import ThreadPoolExecutor

import click
import numpy as np
import pytest
from click.testing import CliRunner

import fairgrid
from fairgrid import Dialogue, Prompting
from fairgrid.cli.prompting_options import add_prompting_options
from fairgrid.errors import InputError
from fairgrid.play.dialogue.game import Game
from fairgrid.play.dialogue.prompter import get_prompter


def start_dialogue(suite="doorkey-8x8", index=0, **fields):
    dialogue = Dialogue(suite, "validation", prompting=Prompting(**fields))
    dialogue.reset(index=index)
    return dialogue


def get_solution(dialogue):
    return [dialogue.world.actions[action] for action in dialogue.world.solver.solve(dialogue.state)]


def test_prompting_is_immutable_and_round_trips_through_json():
    prompting = Prompting(history=4, view="egocentric", actions_per_reply=3, system="Play.")
    assert Prompting.from_dict(json.loads(json.dumps(prompting.to_dict()))) == prompting
    assert len({prompting, pickle.loads(pickle.dumps(prompting)), prompting.replace(history=3)}) == 2
    assert prompting.version == "fairgrid-vlm-v1+egocentric+history4+actions3+own-system"
    with pytest.raises(AttributeError):
        prompting.history = 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"history": -1}, "history must be an integer >= 0, got -1"),
        ({"history": True}, "history"),
        ({"shots": 10**6}, "shots must be at most 256, got 1,000,000"),
        ({"actions_per_reply": 0}, "actions_per_reply must be an integer >= 1, got 0"),
        ({"view": "side"}, "view|side"),
        ({"text_only": "no"}, "text_only"),
        ({"tag": 3}, "tag"),
        ({"system": " "}, "system must be a non-blank string"),
        ({"stateless": True, "history": 1}, "history must be 0 with stateless=True"),
        ({"choose": True, "actions_per_reply": 2}, "actions_per_reply must be 1 with choose=True, got 2"),
        ({"grammar": 1, "actions_per_reply": 2}, "grammar must be >= 2 .* got 1"),
    ],
)
def test_invalid_fields_are_named_in_the_error(fields, cause):
    for make in (lambda: Prompting(**fields), lambda: Prompting().replace(**fields)):
        with pytest.raises(InputError, match=cause):
            make()


@pytest.mark.parametrize(
    ("prompting", "cause"), [({"view": "egocentric"}, "no egocentric"), ("balrog", "MiniGrid")]
)
def test_unsupported_view_is_rejected(prompting, cause):
    with pytest.raises(InputError, match=cause):
        Dialogue("robocourier", prompting=prompting)


def test_history_resends_earlier_turns_verbatim():
    dialogue, replies, prompts = start_dialogue(history=2), ["left", "<think>hm</think>nonsense", ""], []
    for reply in replies:
        prompts.append(dialogue.prompt())
        dialogue.step(reply)
    current = dialogue.prompt()
    assert [(message["role"], message["content"]) for message in current.messages()] == [
        ("system", dialogue.system),
        ("user", prompts[1].content()),
        ("assistant", replies[1]),
        ("user", prompts[2].content()),
        ("assistant", "(no reply)"),
        ("user", current.content()),
    ]
    assert prompts[1].images == [prompts[0].image, prompts[1].image] != [prompts[1].image] * 2
    dialogue.reset(index=0)
    assert dialogue.prompt() == prompts[0]


def test_messages_for_transformers_have_a_placeholder_for_each_image():
    dialogue = start_dialogue(history=1, system_role=False)
    first = dialogue.prompt()
    dialogue.step("left")
    prompt, image = dialogue.prompt(), {"type": "image"}
    prefix, one, reply, two = (
        {"type": "text", "text": text} for text in (f"{prompt.system}\n\n", first.text, "left", prompt.text)
    )
    assert prompt.messages("transformers") == [
        {"role": "user", "content": [prefix, image, one]},
        {"role": "assistant", "content": [reply]},
        {"role": "user", "content": [image, two]},
    ]
    url = prompt.messages()[0]["content"][1]["image_url"]["url"]
    assert base64.b64decode(url.partition(",")[2]) == first.png


def test_custom_system_prompt_is_sent_verbatim():
    prompt = start_dialogue(system="Win {now}.", system_role=False, text_only=True).prompt()
    expected = [{"role": "user", "content": f"Win {{now}}.\n\n{prompt.text}"}]
    assert prompt.messages() == prompt.messages("transformers") == expected


@pytest.mark.parametrize("name", ["doorkey-8x8", "robocourier"])
def test_examples_are_expert_steps_on_training_tasks(name, monkeypatch):
    suite = fairgrid.load_suite(name)
    solver, solved = type(suite.world.solver), []
    best_win = solver.best_win
    monkeypatch.setattr(solver, "best_win", lambda self, state: solved.append(state) or best_win(self, state))
    dialogue = start_dialogue(suite, shots=4, history=1, tag="examples")
    dialogue.step("left")
    *examples, last_turn = dialogue.prompt().earlier
    assert (len(examples), last_turn.reply) == (4, "left")
    assert len({example.reply for example in examples}) >= 3
    for start, example in zip(solved[:4], examples, strict=True):
        player = Dialogue(suite, "train", tag="examples")
        player.reset(task_id=fairgrid.suite.tasks.compute_task_id(suite.world, start))
        turns = []
        for action in get_solution(player):
            turns.append((player.text(), player.prompt().picture, f"<examples>{action}</examples>"))
            player.step(action)
        assert (example.text.split("\n", 1)[1], example.picture, example.reply) in turns


def test_examples_never_come_from_the_task_being_played(tmp_path):
    suite = fairgrid.build_suite(
        tmp_path / "suite", "MiniGrid-DoorKey-6x6-v0", seeds=range(4), validation=1, workers=1
    )
    tasks, prompting = suite["train"], Prompting(shots=6, text_only=True, stateless=True)
    solution_texts = {}
    with Dialogue(suite, prompting=prompting.replace(shots=0)) as expert:
        for task_id in tasks.task_ids:
            expert.reset(task_id=task_id)
            solution_texts[task_id] = set()
            for action in get_solution(expert):
                solution_texts[task_id].add(expert.text())
                expert.step(action)

    def get_source_task_ids(examples):
        texts = [example.text.split("\n", 1)[1] for example in examples]
        return {task_id for task_id in tasks.task_ids if not solution_texts[task_id].isdisjoint(texts)}

    dialogue = Dialogue(suite, prompting=prompting)
    dialogue.reset(task_id=suite["validation"].task_ids[0])
    default_examples = dialogue.prompt().earlier
    assert default_examples == dialogue.prompter.examples
    source_task_ids = get_source_task_ids(default_examples)
    assert len(source_task_ids) > 1
    for task_id in source_task_ids:
        dialogue.reset(task_id=task_id)
        examples = dialogue.branch().prompt().earlier
        assert [example.text.split(",")[0] for example in examples] == [f"Example {n}" for n in range(1, 7)]
        assert task_id not in get_source_task_ids(examples)


def test_examples_need_a_second_training_task(tmp_path):
    suite = fairgrid.build_suite(
        tmp_path / "suite", "MiniGrid-DoorKey-6x6-v0", seeds=range(1), validation=0, workers=1
    )
    dialogue = Dialogue(suite, prompting={"shots": 1})
    with pytest.raises(InputError, match=r"shots must be 0: .* no other training task"):
        dialogue.reset(index=0)


def test_multiple_actions_form_one_turn_and_stop_at_the_episode_end():
    dialogue = start_dialogue(actions_per_reply=3)
    actions = get_solution(dialogue)
    result = dialogue.step(f"<action>{', '.join(actions[:3])}</action>")
    assert (result.actions, dialogue.turns, dialogue.steps) == (tuple(actions[:3]), 1, 3)
    assert dialogue.text().count("\n- ") == 3
    assert dialogue.step("left left left left").cause == "too_many_actions"
    for move in actions[3:-1]:
        dialogue.step(move)
    step_counts = []
    result = dialogue.step(f"{actions[-1]}, left, left", watch=lambda game: step_counts.append(game.steps))
    assert (result.actions, result.success, step_counts) == ((actions[-1],), True, [len(actions) + 1])
    assert dialogue.actions == [*actions[:3], None, *actions[3:]]
    assert result.rewards == (result.reward,) == (pytest.approx(1 - 0.9 * (len(actions) + 1) / 64),)


@pytest.mark.parametrize("suite", ["doorkey-8x8", "robocourier", "lava-crossing"])
@pytest.mark.parametrize("text_only", [False, True])
def test_cached_text_and_image_match_the_state(suite, text_only):
    generator = random.Random(0)
    stateful, stateless = (
        start_dialogue(suite, text_only=text_only),
        start_dialogue(suite, text_only=text_only, stateless=True),
    )
    world, game = stateful.world, Game(suite, "validation")
    for index in range(3):
        for item in (stateful, stateless, game):
            item.reset(index=index)
        while not game.done:
            before, action = game.state, generator.randrange(len(world.actions))
            assert len({item.step(world.actions[action]) for item in (stateful, stateless, game)}) == 1
            assert stateful.env.simulator.get_state(0, copy=False) == game.state
            assert stateful.text().endswith(
                f": {world.narrator.describe_transition(before, action, game.state)}"
            )
            assert stateful.text().startswith(
                f"{stateless.text()}\nActions left: {before['max_steps'] - game.steps}\n"
            )
            assert stateless.prompt() == stateless.prompter.build_prompt(game.state | {"step_count": 0})
            assert stateful.prompt().png == (None if text_only else game.env.png())


def test_lazy_image_renders_the_state_of_its_turn(doorkey, monkeypatch):
    dialogue, prompts, frames = start_dialogue(doorkey), [], []
    with monkeypatch.context() as patch:
        for method in ("draw", "encode_png"):
            patch.setattr(type(doorkey.world), method, None)
        for action in get_solution(dialogue):
            prompts.append(dialogue.prompt())
            frames.append(dialogue.env.render())
            dialogue.state["grid"].clear()
            dialogue.step(action)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda prompt, frame: np.array_equal(prompt.image, frame), prompts, frames))


def test_tile_size_applies_to_the_image():
    dialogue = Dialogue(tile_size=8)
    dialogue.reset(seed=0)
    assert dialogue.prompt().image.size == dialogue.branch().prompt().image.size == (64, 64)


def test_state_and_task_id_are_unreachable_from_a_prompt():
    dialogue = start_dialogue(history=1, shots=1, view="egocentric")
    dialogue.step("left")
    prompt = dialogue.prompt()
    reachable, stack = {}, [prompt]
    while stack:
        if id(item := stack.pop()) not in reachable and not isinstance(item, type | types.ModuleType):
            reachable[id(item)] = item
            stack += gc.get_referents(item)
    type_names = {type(item).__name__ for item in reachable.values()}
    assert type_names <= {
        "Prompt",
        "Exchange",
        "Picture",
        "_StateHandle",
        "tuple",
        "str",
        "int",
        "bool",
        "NoneType",
        "bytes",
    }
    assert dialogue.task_id[:8].encode() not in (pickled := pickle.dumps(prompt))
    assert pickle.loads(pickled) == prompt


def test_each_episode_has_its_own_key():
    dialogue = start_dialogue()
    first = dialogue.prompt().episode
    dialogue.step("left")
    assert dialogue.prompt().episode == first
    branched = dialogue.branch().prompt().episode
    dialogue.reset(index=0)
    assert len({first, branched, dialogue.prompt().episode}) == 3


@pytest.mark.parametrize(
    "branch", [Dialogue.branch, copy.deepcopy, lambda dialogue: pickle.loads(pickle.dumps(dialogue))]
)
def test_branch_keeps_history_and_is_independent(branch):
    dialogue, reference = start_dialogue(history=3), start_dialogue(history=3)
    for reply in ("left", "?", "left"):
        dialogue.step(reply)
        reference.step(reply)
    before, other = dialogue.prompt(), branch(dialogue)
    for reply in get_solution(reference):
        assert other.prompt() == reference.prompt()
        assert other.step(reply) == reference.step(reply)
    assert (other.success, other.task_id, other.actions, other.invalid) == (
        True,
        reference.task_id,
        reference.actions,
        1,
    )
    assert (dialogue.prompt(), dialogue.actions) == (before, ["left", None, "left"])


def test_fast_maze_prompt_is_first_person():
    dialogue = Dialogue("memory-maze-9x9", engine="fast")
    dialogue.reset(seed=0)
    dialogue.step("left")
    assert np.array_equal(dialogue.prompt().image, dialogue.env.render())
    assert not np.array_equal(dialogue.prompt().image, dialogue.world.draw(dialogue.state))


@pytest.mark.needs("memory_maze")
def test_a_maze_history_holds_first_person_frames():
    dialogue, frames = start_dialogue("memory-maze-9x9", history=2), []
    for _ in range(3):
        frames.append(dialogue.env.render())
        dialogue.step("left")
    frames.append(dialogue.env.render())
    assert np.array_equal(dialogue.prompt().images, frames[1:])
    assert not np.array_equal(frames[1], frames[2])
    assert dialogue.branch().prompt() == dialogue.prompt()
    assert np.array_equal(dialogue.prompter.build_prompt(dialogue.state).image, frames[-1])


def test_formatted_reply_parses_to_its_action(doorkey):
    for prompting in (Prompting(), Prompting(choose=True), Prompting.named("balrog")):
        prompter = get_prompter(doorkey, prompting)
        assert (
            [prompter.parse_reply(prompter.format_reply(name)).actions[0] for name in doorkey.world.actions]
            == [prompter.parse_reply(name).actions[0] for name in prompter.actions]
            == list(doorkey.world.actions)
        )


def parse_options(*arguments):
    @click.command()
    @add_prompting_options
    def command(prompting):
        click.echo(json.dumps(prompting.to_dict()))

    result = CliRunner().invoke(command, list(map(str, arguments)))
    return result.output if result.exit_code else Prompting.from_dict(json.loads(result.output))


def test_cli_options_override_only_their_fields():
    assert parse_options() == Prompting()
    assert parse_options("--prompt", "BALROG", "--history", 0) == Prompting.named("balrog", history=0)
    parsed = parse_options("--view", "Egocentric", "--shots", 2, "--actions-per-reply", 3, "--no-system-role")
    assert parsed == Prompting(view="egocentric", shots=2, actions_per_reply=3, system_role=False)


def test_system_file_encodings_and_line_endings(tmp_path):
    (path := tmp_path / "system.txt").write_bytes("\ufeffGo.\r\nWin é.\r\n\r\n".encode())
    assert parse_options("--system", path).system == "Go.\nWin é."
    path.write_bytes("Go.\nWin é.".encode("cp1252"))
    assert "system.txt:2: is not UTF-8" in parse_options("--system", path)
    path.write_bytes(b"\n")
    assert "is empty" in parse_options("--system", path)
