"""`--dry-run` and `--max-tokens-total`."""

import itertools
import json
import random
from pathlib import Path

import pytest

import fairgrid
from evaluation.runs.chat_server import ChatServer, make_completion
from evaluation.runs.run_helpers import (
    build_winning_replies,
    read_episodes_by_job,
    read_files,
    read_json_lines,
    read_summary,
)
from fairgrid.evaluation.policies.base import Policy, Reply
from fairgrid.evaluation.runs.cost import estimate_text_tokens
from fairgrid.evaluation.runs.tasks import select_task_ids

REQUEST_TOKENS, MAX_STEPS = 103, 64


class ScriptedModel(Policy):
    """Wins the tasks in `winning_ids` in the fewest steps, and reaches the step limit in the others."""

    name, input_kind, resumes_episodes, is_deterministic = "scripted", "prompt", True, True

    def __init__(self, suite, winning_ids=(), batch_size=32):
        states = {task_id: suite.task(task_id).initial_state for task_id in winning_ids}
        self.solutions = {task_id: suite.world.solver.solve(state) for task_id, state in states.items()}
        self.batch_size, self.request_count = batch_size, 0

    def prepare_request(self, items):
        self.request_count += len(items)
        return [Reply(self.select_action(item), False, "", 100, 3) for item in items].copy

    def select_action(self, item):
        solution = self.solutions.get(item.key.partition(":")[0])
        return item.choices[solution[len(item.past_actions)]] if solution else "left"


def run_until_stopped(suite, policy, **options):
    with pytest.raises(fairgrid.IncompleteRunError, match="--max-tokens-total") as raised:
        fairgrid.run_eval(suite, policy=policy, **options)
    return raised.value.summary


@pytest.mark.parametrize("seed", range(6))
def test_stopped_run_scores_the_tasks_of_a_sequential_run(doorkey, tmp_path, seed):
    generator, task_ids = random.Random(seed), select_task_ids(doorkey["validation"], 32)
    policy = ScriptedModel(doorkey, generator.sample(task_ids, 16), generator.choice([1, 5, 32]))
    rollouts, limit = 1 + seed % 2, generator.randrange(150, 800) * REQUEST_TOKENS + 50
    lengths = (len(policy.solutions.get(task_id, range(MAX_STEPS))) * rollouts for task_id in task_ids)
    expected_ids = task_ids[: sum(total * REQUEST_TOKENS <= limit for total in itertools.accumulate(lengths))]
    expected_rate = sum(task_id in policy.solutions for task_id in expected_ids) / len(expected_ids)

    summary = run_until_stopped(
        doorkey, policy, tasks=32, rollouts=rollouts, max_tokens_total=limit, out=tmp_path
    )
    assert policy.request_count == limit // REQUEST_TOKENS
    assert summary["prompt_tokens"] == 100 * policy.request_count
    (entry,) = fairgrid.report_runs(tmp_path)["runs"]
    assert summary["scored_episodes"] == entry["episodes"] == len(expected_ids) * rollouts
    assert summary["success_rate"] == pytest.approx(expected_rate) == entry["estimates"]["success"]["mean"]


def test_limit_below_the_longest_episode_gives_no_score(cli, doorkey, tmp_path):
    policy = ScriptedModel(doorkey, select_task_ids(doorkey["validation"], 2))
    summary = run_until_stopped(doorkey, policy, tasks=8, max_tokens_total=60 * REQUEST_TOKENS, out=tmp_path)
    assert (summary["episodes"], summary["scored_episodes"], summary["success_rate"]) == (2, 0, None)
    (entry,) = fairgrid.report_runs(tmp_path)["runs"]
    assert (entry["success_rate"], entry["estimates"], entry["finished_episodes"]) == (None, {}, 2)
    assert "100.0%" not in cli("report", tmp_path).stdout.replace("and 100.0%", "")


def test_limit_is_cumulative_and_resuming_repeats_no_request(cli, doorkey, tmp_path):
    replies = build_winning_replies(doorkey, 4)
    with ChatServer(lambda _, body: make_completion(replies[json.dumps(body["messages"])])) as server:
        arguments = "eval", "-m", "tiny", "--base-url", server.url, "-n", 4, "--resume", "--out"
        for limit, expected_count in (2500, 24), (2500, 24), (3500, 33):
            result = cli(*arguments, tmp_path / "limited", "--max-tokens-total", limit)
            assert (result.exit_code, len(server.requests)) == (1, expected_count)
            assert "raise or remove it" in result.stderr and "success" not in result.stdout
        result = cli(*arguments, tmp_path / "limited", "--max-tokens-total", len(replies) * REQUEST_TOKENS)
        assert (result.exit_code, len(server.requests)) == (0, len(replies))
        cli(*arguments, tmp_path / "unlimited")
    assert read_episodes_by_job(tmp_path / "limited") == read_episodes_by_job(tmp_path / "unlimited")
    assert read_summary(tmp_path / "limited") == read_summary(tmp_path / "unlimited")


def test_exact_run_stops_without_a_score_and_resumes(doorkey, tmp_path):
    policy, options = ScriptedModel(doorkey), {"tasks": 5, "exact": True, "out": tmp_path, "resume": True}
    summary = run_until_stopped(doorkey, policy, max_tokens_total=7 * REQUEST_TOKENS, **options)
    assert (summary["success_rate"], summary["states"], policy.request_count) == (None, 7, 7)
    assert fairgrid.run_eval(doorkey, policy=policy, **options)["states"] == policy.request_count == 20


def test_limit_needs_reported_usage(cli):
    assert "needs --model or --hf" in cli("eval", "--policy", "random", "--max-tokens-total", 9).stderr
    response = json.dumps({"choices": [{"message": {"content": "left"}, "finish_reason": "stop"}]})
    with ChatServer(lambda *_: (200, response)) as server:
        result = cli("eval", "-m", "tiny", "--base-url", server.url, "--max-tokens-total", 10**6)
    assert (result.exit_code, len(server.requests)) == (1, 1) and "no token usage" in result.stderr


@pytest.mark.parametrize("options", [(), ("--exact",)])
def test_dry_run_sends_and_writes_nothing(cli, options):
    with ChatServer(lambda *_: make_completion("left")) as server:
        arguments = "eval", "-m", "tiny", "--base-url", server.url, "-n", 2, "--dry-run", *options
        assert "Give -t" in cli(*arguments).stdout
        cost = json.loads(cli(*arguments, "-t", 50, "--json", "--out", "run").stdout)
    assert not server.requests and not list(Path.cwd().iterdir())
    assert (
        cost["completion_tokens"]["high"] == 50 * cost["requests"]["high"] > 50 * cost["requests"]["low"] > 0
    )


@pytest.mark.parametrize("prompting", [{}, {"history": 3, "shots": 2}, {"text_only": True}])
def test_dry_run_matches_the_prompts_of_a_real_run(doorkey, prompting):
    prompts, options = [], {"tasks": 2, "rollouts": 2, "prompting": prompting}

    def record_prompt(prompt):
        prompts.append(prompt)
        return "<action>left</action>"

    cost = fairgrid.run_eval(doorkey, policy=record_prompt, dry_run=True, **options)
    assert not prompts
    fairgrid.run_eval(doorkey, policy=record_prompt, **options)
    assert cost["requests"]["high"] == len(prompts)
    assert cost["images"]["high"] == sum(len(prompt.pictures) for prompt in prompts)
    oracle_summary = fairgrid.run_eval(doorkey, policy="oracle", **options)
    assert cost["requests"]["low"] == oracle_summary["turns"]
    if prompting.get("text_only"):
        token_count = sum(estimate_text_tokens(prompt.system + prompt.text) for prompt in prompts)
        assert cost["prompt_tokens"]["high"] == pytest.approx(token_count, rel=0.1)


def test_dry_run_counts_only_the_remaining_requests(doorkey, tmp_path):
    policy, options = ScriptedModel(doorkey), {"tasks": 3, "out": tmp_path}
    run_until_stopped(doorkey, policy, max_tokens_total=100 * REQUEST_TOKENS, **options)
    assert len(read_json_lines(tmp_path)) == 1
    files = read_files(tmp_path)
    cost = fairgrid.run_eval(doorkey, policy=policy, dry_run=True, resume=True, **options)
    assert cost["requests"]["high"] == 3 * MAX_STEPS - 100 and read_files(tmp_path) == files
    with pytest.raises(ValueError, match="already holds results"):
        fairgrid.run_eval(doorkey, policy=policy, dry_run=True, **options)
