import collections
import json
import os
import resource
import subprocess
import sys
import threading

import pytest

import fairgrid
from evaluation.runs.run_helpers import read_episodes_by_job, read_files, read_json_lines, read_summary
from fairgrid.errors import InputError
from fairgrid.evaluation.policies.base import PromptPolicy, Reply
from fairgrid.evaluation.runs.log import read_settings
from fairgrid.evaluation.runs.run import IncompleteRunError, run_eval
from fairgrid.reports.report import report_runs


def test_the_oracle_wins_every_validation_task_once(cli, doorkey, tmp_path):
    result = cli("eval", "--policy", "oracle", "--out", tmp_path, "--json")
    shortest = {task.task_id: task.metadata["shortest_length"] for task in doorkey["validation"]}
    assert [(each["task_id"], len(each["actions"])) for each in read_episodes_by_job(tmp_path)] == sorted(
        shortest.items()
    )
    summary = read_summary(tmp_path)
    assert json.loads(result.stdout) == summary | {"folder": str(tmp_path)}
    assert result.exit_code == 0
    assert (summary["episodes"], summary["success_rate"], summary["complete"]) == (256, 1, True)
    assert summary["mean_reward"] == pytest.approx(1 - 0.9 * sum(shortest.values()) / 256 / 64)
    assert {each["suite_digest"] for each in read_json_lines(tmp_path)} == {doorkey.digest}


def test_logged_actions_earn_the_logged_reward_in_minigrid(doorkey, tmp_path):
    run_eval(policy="oracle", tasks=3, out=tmp_path)
    for episode in read_json_lines(tmp_path):
        env = fairgrid.restore_native(doorkey.task(episode["task_id"]).initial_state)
        assert sum(env.step(env.actions[name])[1] for name in episode["actions"]) == episode["reward"]


def test_random_run_depends_only_on_the_seed_across_resumes(tmp_path):
    reference, resumed, reseeded = (tmp_path / name for name in "abc")
    run_eval(policy="random", tasks=6, rollouts=3, out=reference)
    run_eval(policy="random", tasks=2, out=resumed)
    run_eval(policy="random", tasks=6, rollouts=3, out=resumed, concurrency=4, resume=True)
    run_eval(policy="random", tasks=6, rollouts=3, out=reseeded, seed=1)
    assert (read_episodes_by_job(resumed), read_summary(resumed)) == (
        read_episodes_by_job(reference),
        read_summary(reference),
    )
    assert [each["task_id"] for each in read_episodes_by_job(reseeded)] == [
        each["task_id"] for each in read_episodes_by_job(reference)
    ]
    assert (
        len({tuple(each["actions"]) for each in read_json_lines(reference) + read_json_lines(reseeded)}) == 36
    )
    counts = collections.Counter(action for each in read_json_lines(reference) for action in each["actions"])
    assert len(counts) == 5 and max(counts.values()) < 1.35 * min(counts.values())


def test_log_truncated_at_any_byte_resumes_without_loss_or_duplicates(tmp_path):
    run_eval(policy="oracle", tasks=2, out=tmp_path)
    reference = read_files(tmp_path)
    log = reference["episodes.jsonl"]
    first = log.index(b"\n")
    for length in [*range(0, len(log), 37), 1, first, first + 1, first + 2, len(log) - 2, len(log) - 1]:
        (tmp_path / "episodes.jsonl").write_bytes(log[:length])
        run_eval(policy="oracle", tasks=2, out=tmp_path, resume=True)
        assert read_files(tmp_path) == reference


def test_full_disk_is_an_error_and_the_run_resumes(tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    run_eval(policy="random", tasks=8, out=tmp_path / "whole")
    command = [
        sys.executable,
        "-B",
        "-m",
        "fairgrid",
        "eval",
        "-p",
        "random",
        "-n",
        "8",
        "-o",
        tmp_path / "run",
    ]
    result = subprocess.run(command, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert result.returncode == 2 and result.stderr.endswith("error: File too large\n")
    assert not read_summary(tmp_path / "run")["complete"]
    run_eval(policy="random", tasks=8, out=tmp_path / "run", resume=True)
    assert read_files(tmp_path / "run") == read_files(tmp_path / "whole")


@pytest.mark.parametrize("newline", [b"\r", b""])
def test_log_without_newlines_is_not_discarded_as_truncated(tmp_path, newline):
    run_eval(policy="oracle", tasks=2, out=tmp_path)
    (tmp_path / "episodes.jsonl").write_bytes(read_files(tmp_path)["episodes.jsonl"].replace(b"\n", newline))
    before = read_files(tmp_path)
    with pytest.raises(InputError, match=r"episodes\.jsonl:1: "):
        run_eval(policy="oracle", tasks=2, out=tmp_path, resume=True)
    assert read_files(tmp_path) == before


def test_line_truncated_inside_a_character_is_recovered(tmp_path):
    def reply_with_reasoning(prompt):
        return "<think>…</think>left"

    run_eval(policy=reply_with_reasoning, tasks=1, out=tmp_path, resume=True)
    log = (tmp_path / "episodes.jsonl").read_bytes()
    (tmp_path / "episodes.jsonl").write_bytes(log[: log.index("…".encode()) + 1])
    run_eval(policy=reply_with_reasoning, tasks=1, out=tmp_path, resume=True)
    assert (tmp_path / "episodes.jsonl").read_bytes() == log


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        (["--policy", "oracle"], "another policy (was 'random', now 'oracle')"),
        (["--seed", 1], "another seed"),
        (["--text-only"], "another prompt"),
        (["--tag", "answer"], "tag (was 'action', now 'answer')"),
        (["--history", 2], "history (was 0, now 2)"),
        (["--no-system-role"], "system_role (was True, now False)"),
        (["--exact"], "another kind"),
        (["--split", "train"], "another split"),
        (["robocourier"], "another suite_digest"),
        (["-n", 1], "can grow but not shrink"),
    ],
)
def test_a_changed_run_does_not_resume(cli, tmp_path, change, expected_message):
    command = "eval", "--policy", "random", "-n", 2, "--out", tmp_path, "--resume"
    cli(*command)
    before = read_files(tmp_path)
    result = cli(*command, *change)
    assert (result.exit_code, read_files(tmp_path)) == (2, before)
    assert expected_message in result.stderr


@pytest.mark.parametrize("name", ["notes.txt", "episodes.jsonl", "summary.json", "run.json"])
def test_unrelated_directory_is_not_modified(cli, tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    for out in (tmp_path, tmp_path / name):
        assert cli("eval", "--policy", "random", "--out", out).exit_code == 2
        assert read_files(tmp_path) == {name: b'{"mine": 1}'}


def test_two_runs_cannot_write_one_directory(tmp_path):
    def start_second_run(directory, result_count):
        with pytest.raises(InputError, match="locked by another run"):
            run_eval(policy="random", tasks=1, out=directory)

    assert run_eval(policy="random", tasks=1, out=tmp_path, on_start=start_second_run)["episodes"] == 1


def test_default_run_directory_is_always_new(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directories = [run_eval(policy="random", tasks=1)["folder"] for _ in range(2)]
    assert directories == [f"runs{os.sep}doorkey-8x8-random{end}" for end in ("", "-2")]


def test_a_callable_gets_only_the_prompt_in_the_calling_thread(tmp_path):
    calls = []

    def policy(prompt):
        calls.append((prompt, threading.current_thread()))
        return "I would go left \ud83d" if prompt.step % 2 else "left"

    assert run_eval(policy=policy, tasks=1, out=tmp_path)["invalid_rate"] == 0.5
    assert read_json_lines(tmp_path)[0]["actions"] == ["left", None] * 32
    assert {thread for _, thread in calls} == {threading.current_thread()}
    assert not any("would" in prompt.text for prompt, _ in calls)


@pytest.mark.parametrize(
    ("policy", "expected_message"),
    [(lambda prompt: 1 / 0, r"ZeroDivisionError.*test_run.py:\d+"), (lambda prompt: 2, "returned 2")],
)
def test_failing_callable_is_not_scored(tmp_path, policy, expected_message):
    with pytest.raises(IncompleteRunError, match=expected_message) as raised:
        run_eval(policy=policy, out=tmp_path)
    assert (raised.value.summary["episodes"], read_summary(tmp_path)["success_rate"]) == (0, None)


@pytest.mark.parametrize("target", ["my_agent:act", "my_agent.py:act"])
def test_a_callable_by_name_resumes_only_unchanged(cli, tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my_agent.py").write_text("def act(prompt):\n    print(1)\n    return prompt.actions[1]\n")
    try:
        assert json.loads(cli("eval", "--policy", target, "-n", 1, "--out", "run", "--json").stdout)[
            "complete"
        ]
        assert read_json_lines(tmp_path / "run")[0]["actions"] == ["right"] * 64
        (tmp_path / "my_agent.py").write_text("def act(prompt):\n    return 'left'\n")
        assert "another policy_sha256" in cli("eval", "--policy", target, "-n", 1, "--out", "run").stderr
    finally:
        sys.modules.pop("my_agent", None)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("", "one of --policy, --model and --hf"),
        ("-p oracle -m x", "one of --policy, --model and --hf"),
        ("-p oracle -T 0", "--temperature has no effect"),
        ("-m x --batch-size 2", "--batch-size has no effect without --hf"),
        ("-p random --label method", "method=ppo"),
        ("-p random --label step=late", "labels['step'] must be a finite number >= 0, got 'late'"),
        ("-p random --exact -r 2", "takes no -r"),
        ("-p random --exact --history 2", "takes no --history"),
        ("-p random --exact --actions-per-reply 2", "one action a reply"),
        ("memory-maze-9x9 -p random --exact", "no exact values"),
        ("-p greedy", "MODULE:CALLABLE"),
        ("-p no_such_module:act", "cannot import no_such_module"),
        ("-p missing.py:act", "no such file"),
        ("-p json:nothing", "has no 'nothing'"),
        ("-p json:__name__", "not callable"),
        ("-p random -n 0", "tasks must be an integer from 1 to"),
        ("-p random -r 0", "rollouts must be an integer from 1 to"),
        ("-p random -r 100000", "tasks * rollouts must be at most 1,000,000, got 25,600,000"),
        ("-p random -c 0", "concurrency must be an integer from 1 to"),
        ("-p random -a [1]", "must be a JSON object"),
        ('robocourier -p random -a {"grid":3}', "grid"),
        ("memory-maze-9x9 -p random --text-only", "no text observation"),
    ],
)
def test_invalid_arguments_write_nothing(cli, tmp_path, monkeypatch, arguments, expected_message):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    result = cli("eval", *arguments.split(), "--out", tmp_path / "run")
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert expected_message in result.stderr


def test_robocourier_reports_its_battery_and_identifies_derived_tasks(cli, tmp_path):
    def evaluate_derived(name, arguments):
        result = cli(
            "eval", "robocourier", "-p", "oracle", "-n", 4, "-a", arguments, "--out", tmp_path / name
        )
        assert "battery" in result.stdout and read_summary(tmp_path / name)["success_rate"] == 1
        return json.loads((tmp_path / name / "run.json").read_text())

    shipped_digest = fairgrid.load_suite("robocourier").digest
    same, small = (
        evaluate_derived("same", '{"grid_size": 10, "battery_max": 30}'),
        evaluate_derived("small", '{"grid_size": 5}'),
    )
    assert (same["conditions"]["suite_digest"], same["suite"]["arguments"]) == (shipped_digest, {})
    assert small["conditions"]["suite_digest"] != shipped_digest and small["suite"]["arguments"] == {
        "grid_size": 5
    }

    report = report_runs(tmp_path / "same", tmp_path / "small")
    assert report["comparisons"][0]["tasks"] == 0
    for result in report["runs"]:
        assert result["mean_reward"] == pytest.approx(result["optimal_reward"])
        assert 0 < result["estimates"]["battery"]["mean"] < 1


@pytest.mark.needs("memory_maze")
def test_a_world_without_exact_values_is_played_by_its_planner(tmp_path):
    result = run_eval("memory-maze-9x9", policy="oracle", tasks=1, out=tmp_path)
    assert (result["mean_steps"], result["mean_reward"] > 10) == (1000, True)
    (run,) = report_runs(tmp_path)["runs"]
    assert run["optimal_reward"] is None and "steps_over_optimal" not in run["estimates"]
    assert run["estimates"]["reward"] == {"mean": result["mean_reward"], "low": None, "high": None}


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    "policy",
    ["oracle", "epsilon:0.1", lambda prompt: "left", fairgrid.Batched(lambda batch: ["left"] * len(batch))],
)
def test_directory_with_results_requires_resume(tmp_path, policy, exact):
    run_eval(policy=policy, exact=exact, tasks=1, out=tmp_path)
    before = read_files(tmp_path)
    for tasks in (1, 2):
        with pytest.raises(InputError, match=r"--resume \(resume=True\)"):
            run_eval(policy=policy, exact=exact, tasks=tasks, out=tmp_path)
    assert read_files(tmp_path) == before
    assert run_eval(policy=policy, exact=exact, tasks=2, out=tmp_path, resume=True)["episodes"] == 2


def test_directory_without_results_accepts_any_settings(tmp_path):
    with pytest.raises(IncompleteRunError):
        run_eval(policy=lambda prompt: 1 / 0, out=tmp_path)
    assert run_eval(policy="oracle", tasks=1, out=tmp_path)["policy"] == "oracle"


def test_input_error_at_the_first_turn_leaves_no_directory(tmp_path):
    class RejectingPolicy(PromptPolicy):
        name = "rejecting"

        def generate_replies(self, prompts):
            raise InputError("this model takes no images")

    with pytest.raises(InputError, match="no images"):
        run_eval(policy=RejectingPolicy(), out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_resume_requires_out(cli):
    assert "--resume needs --out" in cli("eval", "-p", "random", "--resume").stderr


def test_labels_are_stored_and_merged_on_resume(cli, tmp_path):
    command = "eval", "-p", "random", "-n", 1, "--out", tmp_path
    cli(*command, "--label", "method=1e3", "--label", "seed=1", "--label", "step=2e3")
    cli(*command, "--resume", "--label", "seed=2")
    stored = json.loads((tmp_path / "run.json").read_text())
    assert read_summary(tmp_path)["labels"] == stored["labels"] == {"method": "1e3", "seed": 2, "step": 2000}


def test_epsilon_optimal_mean_reward_matches_its_exact_value(doorkey, tmp_path):
    summary = run_eval(policy="epsilon:0.5", tasks=1, rollouts=400, out=tmp_path)
    grades = fairgrid.grade_credit(tmp_path)
    assert "epsilon:0.5" in grades.targets["policy"].labels.target
    assert summary["mean_reward"] == pytest.approx(grades.targets["policy"].labels.value[0], abs=0.03)
    with pytest.raises(InputError, match=r"must be epsilon:0\.5, .* got uniform"):
        fairgrid.grade_credit(tmp_path, policy="uniform")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, fairgrid.Prompting(history=2, text_only=True)),
        ({"tag": "go"}, fairgrid.Prompting(history=2, text_only=True, tag="go")),
        ({"prompting": fairgrid.Prompting()}, fairgrid.Prompting()),
    ],
)
def test_prompting_defaults_to_that_of_the_policy(tmp_path, options, expected):
    class TrainedPolicy(PromptPolicy):
        name, prompting = "trained", fairgrid.Prompting(history=2, text_only=True)

        def generate_replies(self, prompts):
            assert (prompts[0].picture is None) == expected.text_only
            return [Reply("left")]

    run_eval(policy=TrainedPolicy(), tasks=1, out=tmp_path, **options)
    assert read_settings(tmp_path).prompting == expected
