import json
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

import fairgrid
from fairgrid.errors import InputError, LimitError
from fairgrid.training.demonstrations.dataset import load_demonstrations
from fairgrid.training.demonstrations.rows import DemonstrationConfig
from fairgrid.training.demonstrations.teacher import iter_demonstration_turns

OPEN_WITHOUT_FAIRGRID = """
import datasets, hashlib, sys
for directory in sys.argv[2:]:
    rows = datasets.load_dataset(directory, cache_dir=sys.argv[1])
    first = rows["train"][0]
    image = first.get("image") or first["images"][0]
    print(*rows, len(rows["train"]), hashlib.sha256(image.tobytes()).hexdigest())
assert "fairgrid" not in sys.modules
"""
PROMPTINGS = [
    {"tag": "answer"},
    {"text_only": True, "system_role": False},
    {"history": 2, "shots": 1, "actions_per_reply": 3},
    {"choose": True, "stateless": True},
]


def build_small_suite(factory, env):
    return fairgrid.build_suite(factory.mktemp("suite"), env, seeds=range(12), validation=2, workers=1)


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    return build_small_suite(tmp_path_factory, "MiniGrid-DoorKey-5x5-v0")


@pytest.fixture(scope="module")
def courier(tmp_path_factory):
    return build_small_suite(tmp_path_factory, "robocourier")


def drop_null_keys(messages):
    """Arrow gives every part of a message the same keys."""
    return json.loads(json.dumps(messages), object_hook=lambda part: {k: v for k, v in part.items() if v})


def get_message_text(message):
    return message["content"] if isinstance(message["content"], str) else message["content"][0]["text"]


@pytest.mark.parametrize(
    ("world", "prompting", "noise", "lazy"),
    [
        *(("grid", prompting, noise, True) for prompting in PROMPTINGS for noise in (0, 0.4)),
        ("grid", {"view": "egocentric", "history": 1}, 0.4, True),
        ("grid", "balrog", 0, True),
        ("grid", None, 0, False),
        ("courier", None, 0, True),
        ("courier", PROMPTINGS[2], 0.4, False),
    ],
)
def test_rows_replay_as_dialogues(request, tmp_path, world, prompting, noise, lazy):
    suite = request.getfixturevalue(world)
    rows = load_demonstrations(
        suite, prompting=prompting, noise=noise, gamma=0.9, lazy=lazy, cache_dir=tmp_path
    )
    dialogue, oracle = fairgrid.Dialogue(suite, prompting=prompting), fairgrid.Oracle(suite)
    solved_task_ids, suboptimal_count = [], 0
    assert ("image" in rows.column_names) + ("images" in rows.column_names) == (not dialogue.text_only)
    for row in rows:
        if row["step"] == 0:
            dialogue.reset(task_id=row["task_id"])
        prompt, state = dialogue.prompt(), dialogue.state
        assert row["state"] == state and drop_null_keys(row["prompt"]) == prompt.messages("transformers")
        images = [row["image"]] if "image" in row else row.get("images", [])
        assert [image.tobytes() for image in images] == [image.tobytes() for image in prompt.images]
        assert (row["distance"], row["value"]) == (oracle.distance(state), oracle.value(state, 0.9))
        assert row["q_values"] == oracle.q_values(state, 0.9)
        assert row["action"] in row["optimal_actions"] == oracle.optimal_actions(state, 0.9)
        target_actions = dialogue.prompter.parse_reply(get_message_text(row["completion"][0])).actions
        assert target_actions[0] == row["action"]
        assert len(target_actions) == min(row["distance"], dialogue.prompting.actions_per_reply)
        suboptimal_count += row["played"][0] not in row["optimal_actions"]
        assert noise or list(target_actions) == row["played"]
        result = dialogue.step(dialogue.prompter.format_reply(*row["played"]))
        assert result.reward == pytest.approx(row["reward"])
        solved_task_ids += [row["task_id"]] * result.success
    assert suboptimal_count > 2 if noise else solved_task_ids == suite["train"].task_ids


def test_noise_depends_only_on_the_seed(grid, tmp_path):
    def make_config(seed):
        return DemonstrationConfig(grid, "train", fairgrid.Prompting(), 0.5, 2, seed, 1.0, True)

    both_tasks, second = (
        make_config(0).build_table([0, 1]).to_pylist(),
        make_config(0).build_table([1]).to_pylist(),
    )
    assert both_tasks[-len(second) :] == second != make_config(1).build_table([1]).to_pylist()
    first, other = ([row["played"] for row in second if row["rollout"] == number] for number in (0, 1))
    assert first and other and first != other


@pytest.mark.parametrize("uses_graphs", [True, False])
def test_turns_do_not_depend_on_the_guide(grid, uses_graphs):
    dialogue, oracle = fairgrid.Dialogue(grid, prompting={"actions_per_reply": 2}), fairgrid.Oracle(grid)
    oracle._finder._graphs_are_large = not uses_graphs
    for index in range(4):
        dialogue.reset(index=index)
        guide, episodes = oracle.follow(dialogue.state), []
        for optional_guide in None, guide:
            dialogue.reset(index=index)
            rng = np.random.default_rng(index)
            episodes.append(list(iter_demonstration_turns(dialogue, oracle, 0.5, rng, optional_guide)))
        assert episodes[0] == episodes[1] and guide.steps == dialogue.steps > 0
        labels = oracle.label(dialogue.task_id, dialogue.actions, 0.9, every_action=True)
        expected = labels.distance, labels.value, labels.q_values, labels.advantages
        assert all(map(np.array_equal, guide.evaluate_steps(0.9), expected))


def test_writing_parquet_does_not_import_datasets():
    script = "import sys, fairgrid.training.demonstrations.tables; assert 'datasets' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_no_row_has_an_unsolvable_state(courier, tmp_path):
    rows = load_demonstrations(courier, noise=1, text_only=True, cache_dir=tmp_path)
    assert len(rows) and all(row["value"] > 0 and row["action"] in row["optimal_actions"] for row in rows)


def test_cache_key_includes_the_options(grid, tmp_path):
    default_rows = load_demonstrations(grid, cache_dir=tmp_path)
    for option, column in (
        ({"gamma": 0.5}, "value"),
        ({"tag": "a"}, "completion"),
        ({"split": "validation"}, "task_id"),
        ({"prompting": {"system": "Win."}}, "prompt"),
        ({"noise": 0.5}, "played"),
    ):
        assert list(load_demonstrations(grid, cache_dir=tmp_path, **option)[column]) != list(
            default_rows[column]
        )


@pytest.mark.parametrize("option", [{"noise": 1.5}, {"noise": np.nan}, {"rollouts": 2}, {"seed": -1}])
def test_invalid_options_are_named_in_the_error(grid, option):
    with pytest.raises(InputError, match=next(iter(option)).rstrip("s")):
        load_demonstrations(grid, **option)


def test_written_files_load_without_fairgrid(cli, grid, tmp_path):
    out, command = tmp_path / "demos", ["--suite", grid.directory, "--json"]
    written = json.loads(cli("demos", out, *command, "--workers", 2).stdout)
    cli("demos", tmp_path / "history", *command, "--workers", 1, "--history", 2)
    lazy = load_demonstrations(grid, prompting={"history": 2}, cache_dir=tmp_path / "cache")
    lazy.to_parquet(tmp_path / "saved/train.parquet")
    steps = sum(task.metadata["shortest_length"] for task in grid["train"])
    script = [sys.executable, "-c", OPEN_WITHOUT_FAIRGRID, "cache", "./demos", "./history", "./saved"]
    result = subprocess.run(script, capture_output=True, text=True, cwd=tmp_path)
    assert result.stdout.split() == 3 * ["train", str(steps), grid["train"][0].metadata["image_sha256"]], (
        result
    )
    assert written["steps"] == steps
    assert "already exists" in cli("demos", out, *command).stderr


def test_failure_leaves_no_file(cli, tmp_path, monkeypatch):
    for option in ("--gamma", 2), ("--tag", "two words"), ("--exact", "--history", 1):
        assert cli("demos", tmp_path / "demos", *option).exit_code == 2
    assert not list(tmp_path.iterdir())

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(DemonstrationConfig, "build_table", raise_disk_full)
    assert cli("demos", tmp_path, "--workers", 1).exit_code == 2 and not list(tmp_path.iterdir())


def test_directory_rejects_mixed_settings(cli, grid, tmp_path):
    command = ["demos", tmp_path / "demos", "--suite", grid.directory, "--workers", 1]
    option_sets = [["--noise", 0.3], ["--split", "validation", "--tag", "answer"], ["--split", "validation"]]
    assert [cli(*command, *options).exit_code for options in option_sets] == [0, 2, 0]


@pytest.mark.needs("torch", "transformers", "trl")
@pytest.mark.parametrize(
    ("kind", "prompting"), [("llava", {}), ("llava", {"history": 2}), ("llama", {"text_only": True})]
)
def test_rows_train_with_sft_trainer(grid, tmp_path, kind, prompting):
    import trl

    from evaluation.policies import tiny_models

    rows = load_demonstrations(grid, "validation", prompting=prompting, cache_dir=tmp_path / "cache")
    config = trl.SFTConfig(
        str(tmp_path / "out"),
        max_steps=1,
        per_device_train_batch_size=2,
        use_cpu=True,
        bf16=False,
        max_length=None,
    )
    trainer = trl.SFTTrainer(
        str(tiny_models.save_tiny_model(kind, tmp_path / "model")), config, train_dataset=rows
    )
    batch = trainer.data_collator([trainer.train_dataset[3]])
    image_count = 0 if kind == "llama" else 1 + prompting.get("history", 0)
    assert (
        len(batch.get("pixel_values", ())) == image_count
        and (batch["input_ids"] == 2).sum() == 16 * image_count
    )
    supervised_text = trainer.processing_class.decode(batch["labels"][batch["labels"] != -100])
    assert supervised_text.strip() == f"<action>{rows[3]['action']}</action><end>"
    assert np.isfinite(trainer.train().training_loss)
    if image_count:
        text = trainer.processing_class.apply_chat_template(rows[3]["prompt"], tokenize=False)
        assert text.count("<image>") == image_count


def test_task_without_proved_values_is_omitted_and_counted(cli, tmp_path, monkeypatch):
    suite = fairgrid.build_suite(
        tmp_path / "s", "BabyAI-GoToLocalS5N2-v0", seeds=range(6), validation=1, workers=1
    )
    solution, unsolved_task = fairgrid.Oracle.solution, suite["train"][1]

    def solve_or_fail(oracle, state):
        if state == unsolved_task.initial_state:
            raise LimitError("too many states")
        return solution(oracle, state)

    monkeypatch.setattr(fairgrid.Oracle, "solution", solve_or_fail)
    result = cli("demos", tmp_path / "demos", "--suite", suite.directory, "--text-only", "--workers", 1)
    written = set(pq.read_table(tmp_path / "demos/train.parquet")["task_id"].to_pylist())
    assert (
        written == set(suite["train"].task_ids) - {unsolved_task.task_id} and "1 of 5 tasks" in result.stderr
    )
