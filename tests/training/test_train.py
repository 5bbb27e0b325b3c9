"""`fairgrid train` and `run_training` as users call them."""

import csv
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import fairgrid
from fairgrid.credit.methods import METHODS
from fairgrid.errors import FairgridError, InputError
from fairgrid.training.config import TrainingConfig
from fairgrid.training.tasks import TaskMixture
from training.training_helpers import (
    QUICK_RL,
    compute_varied_credit,
    format_arguments,
    read_metrics,
    read_weights,
)

pytestmark = pytest.mark.needs("torch", "transformers", "accelerate", "peft")


def test_train_eval_and_report_form_one_experiment(cli, small_suite, weak_model):
    options = {"updates": 12, "tasks_per_update": 8, "learning_rate": 5e-4, "eval_every": 6, "eval_tasks": 8}
    for seed in 0, 1:
        arguments = "--hf", weak_model, "--method", "exact", "--seed", seed, "--out", f"run{seed}"
        result = cli("train", small_suite.directory, *arguments, *format_arguments(options))
        assert result.exit_code == 0, result.output
    rows = read_metrics("run0")
    assert [row["update"] for row in rows] == list(range(13))
    assert rows[12]["eval/exact_return"] > rows[0]["eval/exact_return"] + 0.03
    assert rows[12]["gradient_cosine"] > 0.1 and rows[12]["update_cosine"] > 0

    evaluation = json.loads(
        cli("eval", small_suite.directory, "--hf", "run0/model", "-n", 8, "--json").stdout
    )
    assert evaluation["mean_reward"] == pytest.approx(rows[12]["eval/mean_reward"])
    expected, actual = (
        Path(each, "run.json") for each in ("run0/evaluations/step-000012", evaluation["folder"])
    )
    assert json.loads(actual.read_text())["conditions"] == json.loads(expected.read_text())["conditions"]

    result = cli("report", "run0", "run1", "--table", "methods", "--format", "csv", "--plot", "curves.svg")
    assert result.exit_code == 0, result.output
    pooled = {
        (row["method"], row["step"], row["seeds"]) for row in csv.DictReader(io.StringIO(result.stdout))
    }
    assert pooled == {("exact", step, "2") for step in ("0", "6", "12")}
    assert "exact" in Path("curves.svg").read_text()


def test_reports_pool_only_runs_with_the_same_options_and_training_history(small_suite):
    quick = {"suite": small_suite, "method": "sft", "updates": 1, "batch_size": 2, "exact_tasks": 0}
    variants = {"a": (0, 0.3, 0.3), "b": (1, 0.3, 0.3), "c": (2, 0.5, 0.3), "d": (3, 0.3, 0.5)}
    for name, (seed, start_noise, noise) in variants.items():
        start = fairgrid.run_training(
            out=f"start-{name}", seed=seed, noise=start_noise, eval_tasks=0, **quick
        )
        fairgrid.run_training(model=start["model"], out=name, seed=seed, noise=noise, eval_tasks=1, **quick)
    methods = fairgrid.report_runs(*variants)["methods"]
    assert [method["seeds"] for method in methods if method["step"] == 1] == [2, 1, 1]


def test_lora_seeds_of_one_pretrained_model_are_pooled(small_suite, save_tiny_model):
    options = {
        "model": save_tiny_model("llama"),
        "prompting": {"text_only": True, "system": "Play."},
        "lora": 2,
    }
    options |= {"method": "sft", "updates": 1, "batch_size": 1, "eval_tasks": 1, "max_tokens": 1}
    for seed in 0, 1:
        fairgrid.run_training(small_suite, seed=seed, out=f"run{seed}", **options)
    assert [method["seeds"] for method in fairgrid.report_runs("run0", "run1")["methods"]] == [2, 2]


def test_a_new_model_learns_to_write_free_text(small_suite):
    options = {"updates": 120, "batch_size": 32, "eval_every": 120, "eval_tasks": 4, "temperature": 0.3}
    result = fairgrid.run_training(
        small_suite, method="sft", prompting={"stateless": True}, out="sft", **options
    )
    assert read_metrics("sft")[0]["eval/invalid_rate"] > 0.9 > 0.05 > result["eval/invalid_rate"]
    summary = fairgrid.run_eval(small_suite, policy=fairgrid.LocalModel(result["model"]), tasks=1, out="run")
    assert summary["invalid_rate"] == 0
    assert json.loads(Path("run/episodes.jsonl").read_text())["replies"][0].startswith("<action>")


@pytest.mark.parametrize("method", [*METHODS, "exact", "optimal"])
def test_every_method_changes_the_weights(method, small_suite, weak_model):
    result = fairgrid.run_training(small_suite, model=weak_model, method=method, out="run", **QUICK_RL)
    change = read_weights(result["model"]) - read_weights(weak_model)
    assert np.isfinite(change).all() and change.any()


def test_a_preset_is_recorded_and_takes_several_optimizer_steps(small_suite, weak_model):
    options = QUICK_RL | {
        "preset": "verl-agent",
        "minibatch_size": 40,
        "learning_rate": 3e-3,
        "eval_tasks": 1,
    }
    result = fairgrid.run_training(small_suite, model=weak_model, method="gigpo", out="run", **options)
    assert result["optimizer_steps"] == -(-result["turns"] // 40) > 1
    assert sum(row["clipped_tokens"] for row in read_metrics("run")[1:]) > 0
    config = json.loads(Path("run/training.json").read_text())["config"]
    assert (config["statistics"], config["penalty_placement"], config["minibatch_size"]) == (
        "steps",
        "step",
        40,
    )
    labels = json.loads(Path("run/evaluations/step-000002/run.json").read_text())["labels"]
    assert (labels["method"], labels["preset"], labels["minibatch_size"]) == ("gigpo", "verl-agent", "40")


def test_zero_variance_groups_can_be_dropped(small_suite, weak_model):
    ranges = []

    def record_ranges(rollouts):
        ranges.extend(np.ptp(rollouts.returns.reshape(-1, 2), axis=1))
        return rollouts.rewards

    options = QUICK_RL | {"tasks_per_update": 12, "group_size": 2, "drop_zero_variance": True}
    fairgrid.run_training(small_suite, model=weak_model, method=record_ranges, out="run", **options)
    assert 0 < len(ranges) < 24 and min(ranges) > 0


@pytest.mark.parametrize("kind", ["gpt2", "idefics3"])
def test_lora_lowers_the_loss_and_reloads(kind, small_suite, save_tiny_model):
    base, prompting = save_tiny_model(kind), fairgrid.Prompting(text_only=kind == "gpt2", system="Play.")
    options = {"lora": 2, "updates": 8, "batch_size": 4, "learning_rate": 0.02, "eval_tasks": 0}
    fairgrid.run_training(small_suite, model=base, method="sft", prompting=prompting, out="run", **options)
    losses = [row["loss"] for row in read_metrics("run")[1:]]
    assert losses[-1] < losses[0]
    dialogue = fairgrid.Dialogue(small_suite, prompting=prompting)
    dialogue.reset(index=0)
    start, merged, adapter = (
        fairgrid.LocalModel(path).runner.score_replies([dialogue.prompt()], [(9, 8)])[0].detach()
        for path in (base, "run/model", "run/adapter")
    )
    assert (merged - adapter).abs().max() < 1e-4 < (merged - start).abs().max()
    assert fairgrid.LocalModel("run/adapter").prompting == prompting


def test_a_loaded_model_trains_in_place_in_bf16_and_logs_to_tensorboard(small_suite, save_tiny_model):
    import transformers
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    directory = save_tiny_model("llama")
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    options = QUICK_RL | {
        "tasks_per_update": 1,
        "group_size": 2,
        "max_tokens": 2,
        "bf16": True,
        "kl_coef": 0.1,
    }
    prompting = {"text_only": True, "system": "Play.", "history": 1, "actions_per_reply": 2}
    result = fairgrid.run_training(
        small_suite, model=model, method=compute_varied_credit, prompting=prompting, trackers=["tensorboard"],
        out="run", **options,
    )  # fmt: skip
    assert not np.array_equal(read_weights(result["model"]), read_weights(directory))
    model.save_pretrained("in-place")
    assert np.array_equal(read_weights("in-place"), read_weights(result["model"]))
    assert [event.step for event in EventAccumulator("run/fairgrid").Reload().Scalars("kl")] == [1, 2]


def test_curricula_start_with_short_tasks_or_prefer_those_with_a_signal(small_suite):
    from fairgrid.training.curriculum import Curriculum

    mixture, rng = TaskMixture(small_suite, fairgrid.Prompting()), np.random.default_rng(0)

    def sample_lengths(curriculum, update):
        tasks = mixture.sample(2000, rng, curriculum.compute_weights(update))
        return tasks, np.array([small_suite.task(each).metadata["shortest_length"] for _, each in tasks])

    by_length, by_signal = (
        Curriculum(mixture, TrainingConfig(curriculum=name, curriculum_updates=10))
        for name in ("length", "signal")
    )
    all_lengths = [task.metadata["shortest_length"] for task in small_suite["train"]]
    longest = [sample_lengths(by_length, update)[1].max() for update in (1, 5, 10)]
    assert longest[0] < longest[1] <= np.median(all_lengths) < longest[2] == max(all_lengths)
    tasks, lengths = sample_lengths(by_signal, 1)
    by_signal.record(tasks, lengths == longest[1])
    assert np.mean(lengths == longest[1]) < 0.3 < 0.9 < np.mean(sample_lengths(by_signal, 2)[1] == longest[1])


def test_only_training_tasks_are_sampled_and_no_validation_scene_of_a_mixture():
    weights, rng = {"doorkey-8x8": 3, "doorkey-8x8-layouts": 1}, np.random.default_rng(0)
    mixture = TaskMixture(weights, fairgrid.Prompting())

    def get_scene(task):
        return str((task.initial_state["grid"], task.initial_state["agent_pos"]))

    held_out = {get_scene(task) for source in mixture.sources for task in source.suite["validation"]}
    assert any(get_scene(task) in held_out for task in fairgrid.load_suite("doorkey-8x8")["train"])
    samples = mixture.sample(2000, rng)
    assert np.mean([source is mixture.sources[0] for source, _ in samples]) == pytest.approx(0.75, abs=0.04)
    for source, task_id in samples:
        split = source.suite["train"]
        assert get_scene(split[split.get_index(task_id)]) not in held_out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "ppo"], "method must be sft, grpo"),
        (["--method", "missing.py:credit"], "missing.py"),
        (["--method", "grpo", "--updates", "0"], "updates must be an integer"),
        (["--method", "grpo", "--learning-rate", "nan"], "learning_rate must be a finite number"),
        (["--method", "grpo", "--group-size", "1"], "group_size must be at least 2"),
        (["--method", "tree-grpo", "--group-size", "5"], "group_size must be even"),
        (["--method", "sft", "--kl-coef", "1"], "kl_coef=1.0 has no effect with sft"),
        (["--method", "reinforce", "--statistics", "steps"], "over_steps"),
        (["--method", "exact"], "choose and stateless"),
        (["--method", "sft", "--new-model"], "give one of --hf and --new-model"),
        (["--method", "sft", "doorkey-8x8", "robocourier"], "robocourier cannot be mixed with doorkey-8x8"),
        (["--method", "sft", "memory-maze-9x9", "--engine", "fast"], "has no oracle"),
    ],
)
def test_bad_options_fail_before_the_model_loads(cli, arguments, message):
    Path("unloadable").mkdir()
    result = cli("train", "--hf", "unloadable", "--out", "run", *arguments)
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert not Path("run").exists()


def test_an_existing_directory_is_never_overwritten(small_suite, weak_model):
    Path("notes").mkdir()
    Path("notes/model").write_text("mine")
    arguments = {"suite": small_suite, "model": weak_model, "method": "grpo", **QUICK_RL}
    with pytest.raises(InputError, match="new or empty directory"):
        fairgrid.run_training(out="notes", resume=True, **arguments)
    fairgrid.run_training(out="run", **arguments)
    with pytest.raises(InputError, match="--resume"):
        fairgrid.run_training(out="run", **arguments)
    with pytest.raises(InputError, match="cannot resume with seed=1; the run has 0"):
        fairgrid.run_training(out="run", resume=True, seed=1, **arguments)


def test_no_reward_variance_points_to_sft(cli, small_suite):
    options = QUICK_RL | {"updates": 5, "tasks_per_update": 1, "group_size": 2}
    result = cli(
        "train",
        small_suite.directory,
        "--new-model",
        "--method",
        "grpo",
        "-o",
        "run",
        *format_arguments(options),
    )
    assert (
        "No group has had any reward variance for 5 updates" in result.stderr
        and "--method sft" in result.stderr
    )


@pytest.mark.parametrize("failure", ["shape", "nan", "disk"])
def test_a_failure_keeps_the_last_checkpoint(failure, small_suite, weak_model, monkeypatch):
    import resource

    from fairgrid.training.policy_loss import PolicyLoss

    arguments = {"suite": small_suite, "model": weak_model, **QUICK_RL, "updates": 3, "eval_every": 1}
    limits, calls = resource.getrlimit(resource.RLIMIT_FSIZE), []

    def fail_on_second_update(rollouts):
        calls.append(None)
        if len(calls) == 2 and failure == "shape":
            return np.zeros(3)
        if len(calls) == 2 and failure == "disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        if len(calls) == 2 and failure == "nan":
            compute = PolicyLoss.compute_losses
            patch.setattr(
                PolicyLoss, "compute_losses", lambda *inputs: {"loss": compute(*inputs)["loss"] * np.nan}
            )
        return compute_varied_credit(rollouts)

    message = {
        "shape": "a finite number for each",
        "nan": "loss is nan",
        "disk": "checkpoint.pt: cannot be written",
    }
    try:
        with (
            monkeypatch.context() as patch,
            pytest.raises(FairgridError, match=f"update 2: .*{message[failure]}"),
        ):
            fairgrid.run_training(method=fail_on_second_update, out="run", **arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    resumed = fairgrid.run_training(method=fail_on_second_update, out="run", resume=True, **arguments)
    assert len(calls) == 4  # the first update was not repeated
    expected = fairgrid.run_training(method=fail_on_second_update, out="expected", **arguments)
    assert np.array_equal(read_weights(resumed["model"]), read_weights(expected["model"]))


@pytest.mark.parametrize("method", ["sft", "gae"])
def test_an_interrupted_run_resumes_to_the_same_weights(method, small_suite, weak_model, monkeypatch):
    from fairgrid.training.directory import TrainingDirectory

    options = (
        {"batch_size": 8}
        if method == "sft"
        else {"tasks_per_update": 2, "group_size": 2, "kl_coef": 0.1, "curriculum": "signal"}
    )
    options |= {
        "model": weak_model,
        "method": method,
        "updates": 4,
        "eval_every": 2,
        "eval_tasks": 1,
        "exact_tasks": 0,
    }
    expected = fairgrid.run_training(small_suite, out="expected", **options)
    # Each interruption comes just before a write: the first, a later metrics row, a checkpoint and the model.
    for name, call_count in (
        ("append_metrics", 1),
        ("append_metrics", 4),
        ("save_checkpoint", 1),
        ("save_model", 1),
    ):
        original, calls = getattr(TrainingDirectory, name), []

        def interrupt(*arguments, original=original, calls=calls, call_count=call_count):
            calls.append(None)
            if len(calls) == call_count:
                raise KeyboardInterrupt
            return original(*arguments)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(TrainingDirectory, name, interrupt)
            fairgrid.run_training(small_suite, out="run", resume=True, **options)
    resumed = fairgrid.run_training(small_suite, out="run", resume=True, **options)
    assert np.array_equal(read_weights(resumed["model"]), read_weights(expected["model"]))
    assert [row.get("loss") for row in read_metrics("run")] == [
        row.get("loss") for row in read_metrics("expected")
    ]


def test_a_killed_command_resumes_to_the_same_weights(cli, small_suite, weak_model):
    options = format_arguments(QUICK_RL | {"updates": 12, "eval_every": 2, "eval_tasks": 2})
    arguments = ["train", small_suite.directory, "--hf", weak_model, "--method", "gigpo", *options]
    with subprocess.Popen([sys.executable, "-m", "fairgrid", *arguments, "-o", "run"]) as process:
        while not Path("run/evaluations/step-000004").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert (
        cli(*arguments, "-o", "run", "--resume").exit_code == cli(*arguments, "-o", "expected").exit_code == 0
    )
    assert np.array_equal(read_weights("run/model"), read_weights("expected/model"))


def test_two_processes_give_the_update_of_one(cli, small_suite, weak_model):
    options = format_arguments(QUICK_RL | {"eval_tasks": 2, "exact_tasks": 1, "minibatch_size": 2})
    arguments = ["train", small_suite.directory, "--hf", weak_model, "--method", "reinforce++", *options]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--local-addr",
        "127.0.0.1",
    ]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "-m", "--", "fairgrid"]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.run(
        [*launcher, *arguments, "-o", "two"], env=environment, capture_output=True, text=True
    )
    assert (output.returncode, output.stdout.count("Wrote")) == (0, 1), output.stderr[-3000:]
    assert cli(*arguments, "-o", "one").exit_code == 0
    one, two = (read_weights(f"{name}/model") - read_weights(weak_model) for name in ("one", "two"))
    assert np.linalg.norm(two - one) < 0.01 * np.linalg.norm(one)
    for name in "loss", "grad_norm", "gradient_cosine", "eval/exact_return":
        assert read_metrics("two")[-1][name] == pytest.approx(read_metrics("one")[-1][name], rel=1e-3)
