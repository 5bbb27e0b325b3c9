"""A dry run: bounds on the requests of a plan, and an estimate of their tokens."""

import itertools
import math
import re
import statistics
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from fairgrid.evaluation.runs.episodes import read_progress
from fairgrid.evaluation.runs.log import read_answers
from fairgrid.evaluation.runs.plan import RunPlan
from fairgrid.evaluation.runs.summary import build_summary_header
from fairgrid.evaluation.runs.tasks import get_run_tasks
from fairgrid.play.dialogue.dialogue import Dialogue
from fairgrid.play.dialogue.picture import Picture

IMAGE_PATCH_SIZE = 28  # pixels on the side of one image token, as in Qwen2-VL
ASSUMED_REPLY_TOKENS = 512  # of each reply in the history, if the policy has no token limit
_MESSAGE_TOKENS = 5  # the role and the delimiters of a chat template
_TOKEN_PATTERN = re.compile(r"[^\W\d_]{1,10}|\d|[^\w\s]{1,3}|\n")
_SAMPLE_TASK_COUNT, _SAMPLE_TURN_COUNT = 8, 8


class _PromptSize(NamedTuple):
    """The mean size of the parts of a prompt, in tokens."""

    prefix: float  # the system prompt and the few-shot examples
    turn: float  # one user message
    min_reply: int  # a reply that only names an action
    prefix_images: int
    turn_images: int


def estimate_text_tokens(text: str) -> int:
    """Estimate the length of `text` under a byte-pair tokenizer."""
    return len(_TOKEN_PATTERN.findall(text))


def estimate_cost(plan: RunPlan, resumed_directory: Path | None) -> dict[str, Any]:
    """Estimate the cost of `plan` without calling its policy.

    Args:
        plan: The run.
        resumed_directory: A run directory whose logged replies are not requested again, or None.

    Returns:
        The header of a summary, and `low` and `high` for each of `requests`, `images`, `prompt_tokens` and
        `completion_tokens`. A `high` of None means that no bound is known.
    """
    settings, policy = plan.settings, plan.policy
    count_requests = _count_exact_requests if settings.kind == "exact" else _count_episode_requests
    low_requests, high_requests = count_requests(plan, resumed_directory)
    size = _PromptSize(0, 0, 0, 0, 0) if policy.input_kind == "state" else _measure_prompts(plan)
    max_reply = 0 if policy.input_kind == "state" else policy.max_reply_tokens
    history_reply = ASSUMED_REPLY_TOKENS if max_reply is None else max_reply
    if settings.prompting.choose:  # the history holds the sampled action, not the completion
        history_reply = size.min_reply
    min_reply = size.min_reply if max_reply is None else min(size.min_reply, max_reply)
    low = _sum_cost(low_requests, size, min_reply, size.min_reply)
    high = _sum_cost(high_requests, size, max_reply, history_reply) if high_requests else {}
    return {
        **build_summary_header(settings),
        "dry_run": True,
        "server": policy.server,
        "tasks": settings.tasks,
        "planned_episodes": settings.tasks * settings.rollouts,
        **{name: {"low": value, "high": high.get(name)} for name, value in low.items()},
    }


class _RequestCount(NamedTuple):
    requests: int
    history_turns: int = 0  # the earlier turns that these requests resend, in total


def _sum_cost(
    count: _RequestCount, size: _PromptSize, reply_tokens: int | None, history_reply_tokens: int
) -> dict[str, int | None]:
    requests, history_turns = count
    exchange_tokens = size.turn + history_reply_tokens + _MESSAGE_TOKENS
    return {
        "requests": requests,
        "images": requests * (size.prefix_images + size.turn_images) + history_turns * size.turn_images,
        "prompt_tokens": round(requests * (size.prefix + size.turn) + history_turns * exchange_tokens),
        "completion_tokens": None if reply_tokens is None and requests else requests * (reply_tokens or 0),
    }


def _count_episode_requests(plan: RunPlan, directory: Path | None) -> tuple[_RequestCount, _RequestCount]:
    """Count the requests if each episode is a shortest win, and if each reaches its step limit."""
    prompting, progress = plan.settings.prompting, read_progress(plan, directory)
    turn_bounds = {}
    for task in get_run_tasks(plan.suite, plan.settings):
        min_steps = task.metadata.get("shortest_length") or task.metadata.get("lower_bound") or 1
        max_steps = task.initial_state["max_steps"] - task.initial_state["step_count"]
        turn_bounds[task.task_id] = math.ceil(min_steps / prompting.actions_per_reply), max_steps
    episode_counts = Counter(
        (len(progress.unfinished.get(job, ())), *turn_bounds[job.task_id]) for job in progress.pending_jobs
    )

    def count_history_turns(turn_count: int) -> int:
        growing_count = min(turn_count, prompting.history)
        return math.comb(growing_count, 2) + (turn_count - growing_count) * prompting.history

    def sum_requests(bound_index: int) -> _RequestCount:
        requests = history_turns = 0
        for (start, *bounds), episode_count in episode_counts.items():
            stop = max(bounds[bound_index], start + 1)
            requests += episode_count * (stop - start)
            history_turns += episode_count * (count_history_turns(stop) - count_history_turns(start))
        return _RequestCount(requests, history_turns)

    return sum_requests(0), sum_requests(1)


def _count_exact_requests(
    plan: RunPlan, directory: Path | None
) -> tuple[_RequestCount, _RequestCount | None]:
    """Count the requests if the policy stays in the initial states, and if it reaches every state."""
    from fairgrid.evaluation.runs.exact import count_max_requests
    from fairgrid.oracle.reach import state_key

    world, states = (
        plan.suite.world,
        [task.initial_state for task in get_run_tasks(plan.suite, plan.settings)],
    )
    records = read_answers(directory, len(world.actions)) if directory else ()
    answers = {answer.state: answer for _, answer in records}
    min_count = len({state_key(world, state) for state in states} - answers.keys())
    max_count = count_max_requests(plan.policy, world, states, answers)
    return _RequestCount(min_count), None if max_count is None else _RequestCount(max_count)


def _estimate_message_tokens(text: str, picture: Picture | None = None) -> int:
    patch_counts = (
        [math.ceil(side / IMAGE_PATCH_SIZE) for side in picture.array.shape[:2]] if picture else [0]
    )
    return _MESSAGE_TOKENS + estimate_text_tokens(text) + math.prod(patch_counts)


def _measure_prompts(plan: RunPlan) -> _PromptSize:
    """Measure the prompts of the first turns of a few tasks, under a fixed cycle of actions."""
    turn_tokens, prompting = list[int](), plan.settings.prompting.replace(history=0)
    with Dialogue(plan.suite, plan.settings.conditions.split, prompting=prompting) as dialogue:
        replies = list(map(dialogue.prompter.format_reply, plan.suite.world.actions))
        for task_id in plan.task_ids[:_SAMPLE_TASK_COUNT]:
            dialogue.reset(task_id=task_id)
            for reply in itertools.islice(itertools.cycle(replies), _SAMPLE_TURN_COUNT):
                if not dialogue.done:
                    prompt = dialogue.prompt()
                    turn_tokens.append(_estimate_message_tokens(prompt.text, prompt.picture))
                    dialogue.step(reply)
    example_tokens = sum(
        _estimate_message_tokens(example.text, example.picture) + _estimate_message_tokens(example.reply)
        for example in prompt.earlier
    )
    turn_images = int(prompt.picture is not None)
    return _PromptSize(
        prefix=_estimate_message_tokens(prompt.system) + example_tokens,
        turn=statistics.fmean(turn_tokens),
        min_reply=min(map(estimate_text_tokens, replies)),
        prefix_images=len(prompt.pictures) - turn_images,
        turn_images=turn_images,
    )
