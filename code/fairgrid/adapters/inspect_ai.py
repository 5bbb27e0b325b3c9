"""Any suite as the Inspect task `fairgrid/suite`.

Inspect imports this entry point in every evaluation, so the rest of fairgrid is imported on first use.
"""

from typing import TYPE_CHECKING, Any

from fairgrid.errors import InputError, MissingDependencyError

try:
    from inspect_ai import Task, task
    from inspect_ai.dataset import MemoryDataset, Sample
    from inspect_ai.model import (
        ChatMessage,
        ChatMessageAssistant,
        ChatMessageSystem,
        ChatMessageUser,
        ContentImage,
        ContentReasoning,
        ContentText,
        ModelOutput,
        get_model,
    )
    from inspect_ai.scorer import Score, Scorer, Target, mean, scorer, stderr
    from inspect_ai.solver import Generate, Solver, TaskState, solver
except ImportError as error:
    raise MissingDependencyError("this needs Inspect: `pip install '.[inspect]'` in a clone") from error

if TYPE_CHECKING:
    from fairgrid.adapters.config import AdapterConfig
    from fairgrid.evaluation.policies.base import Reply
    from fairgrid.play.dialogue.dialogue import Dialogue

_SCORES_KEY = "fairgrid:scores"
_MESSAGE_CLASSES: dict[str, Any] = {
    "system": ChatMessageSystem,
    "user": ChatMessageUser,
    "assistant": ChatMessageAssistant,
}


@task(name="suite")
def make_task(**options: Any) -> Task:
    """Create the task `fairgrid/suite`, with one sample per task of a split, in `fairgrid eval`'s order.

    Args:
        **options: The settings in docs/trainers.md, except `advantage`. `split` defaults to "validation",
            unless the suite holds nothing out.

    Returns:
        The Inspect task.

    Raises:
        InputError: A setting is unknown or invalid, or `suite` is a mixture.
    """
    from fairgrid.adapters.config import parse_adapter_config
    from fairgrid.evaluation.runs.tasks import resolve_split, select_task_ids
    from fairgrid.evaluation.stats.clusters import get_cluster_ids
    from fairgrid.suite.store import Suite

    config = parse_adapter_config({"split": "validation", **options})
    if not isinstance(suite := config.suite, Suite):
        raise InputError(f"suite must be a single suite in an evaluation, got {suite.name}")
    if config.advantage is not None:
        raise InputError(f"advantage must be None in an evaluation, got {config.advantage!r:.80}")
    tasks = suite[resolve_split(suite, options.get("split"))]
    cluster_ids = dict(zip(tasks.task_ids, get_cluster_ids(suite, tasks), strict=True))
    samples = [
        Sample(f"{suite.name} {task_id[:12]}", id=task_id, metadata={"cluster": f"{cluster_ids[task_id]:x}"})
        for task_id in select_task_ids(tasks, None)
    ]
    config.get_prompter(tasks.task_ids[0])  # raises if the world does not support the prompting
    return Task(
        MemoryDataset(samples, f"{suite.name}/{tasks.name}"),
        solver=make_solver(**options | {"split": tasks.name}),
        scorer=make_scorer(),
        metadata={"suite_digest": suite.digest, "prompt": config.prompting.version},
    )


@solver(name="dialogue")
def make_solver(**options: Any) -> Solver:
    """Return the solver that plays a sample's task. `options` are those of `make_task`, with `split`."""
    from fairgrid.adapters.config import parse_adapter_config

    config = parse_adapter_config(options)

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        await _play_episode(config, state)
        return state

    return solve


async def _play_episode(config: "AdapterConfig", state: TaskState) -> None:
    """Play the sample's task. `state.messages` logs every turn, but a request has only its own prompt."""
    model = get_model()
    with config.make_dialogue() as dialogue:
        dialogue.reset(task_id=state.sample_id)
        state.store.set(_SCORES_KEY, _compute_scores(dialogue))
        while not dialogue.done:
            request = list(map(_convert_message, dialogue.prompt().messages()))
            if dialogue.turns:
                state.messages.append(request[-1])
            else:
                state.messages = request
            state.output = await model.generate(request)
            reply = _parse_output(state.output, model.config.stop_seqs)
            state.messages.append(state.output.message)
            dialogue.step(reply.text, cut_off=reply.cut_off)
            # A limit can interrupt any turn, and Inspect then runs the scorer.
            state.store.set(_SCORES_KEY, _compute_scores(dialogue))


def _convert_message(message: dict[str, Any]) -> ChatMessage:
    if not isinstance(content := message["content"], str):
        content = [
            ContentText(text=part["text"]) if "text" in part else ContentImage(image=part["image_url"]["url"])
            for part in content
        ]
    return _MESSAGE_CLASSES[message["role"]](content=content)


def _parse_output(output: ModelOutput, stop: list[str] | None) -> "Reply":
    """Return the reply that `fairgrid eval` reads from the same response, or raise NoReplyError."""
    from fairgrid.evaluation.policies.base import NoReplyError, Reply, format_excerpt, sanitize_text
    from fairgrid.evaluation.policies.completions import restore_reply_text

    reason = "no choice" if output.empty else output.stop_reason
    # Inspect converts a rejected request to an output without usage, whose text is the server's error.
    if reason in ("no choice", "content_filter") or (reason == "model_length" and not output.usage):
        raise NoReplyError(f"the model sent no reply ({reason}): {format_excerpt(output.completion)}")
    text, reasoning = output.message.text, ""
    for part in output.message.content:
        if isinstance(part, ContentReasoning) and part.internal == "think":  # Inspect cut it out of the text
            text = part.text + text
        elif isinstance(part, ContentReasoning) and not part.redacted:
            reasoning += part.reasoning
    reply = Reply(sanitize_text(text), reason in ("max_tokens", "model_length"), sanitize_text(reasoning))
    return restore_reply_text(reply, stop)


def _compute_scores(dialogue: "Dialogue") -> dict[str, float]:
    """Return the episode's scores if it were to stop now."""
    from fairgrid.adapters.rewards import WorldRewards

    return {
        "success": float(dialogue.success),
        "reward": dialogue.reward + WorldRewards().get_early_stop_reward(dialogue),
        "steps": dialogue.steps,
        "invalid": dialogue.invalid,
        "interrupted": float(not dialogue.done),
        **dialogue.world.scorer.get_metrics(dialogue.state),
    }


@scorer({"*": [mean(), stderr(cluster="cluster")]}, name="episode")
def make_scorer() -> Scorer:
    """Return the scorer, which reports the scores that the solver stored."""

    async def score(state: TaskState, target: Target) -> Score:
        return Score(value=state.store.get(_SCORES_KEY))

    return score
