"""Any suite as an environment for TRL's `GRPOTrainer`. The model plays by calling one tool."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fairgrid.adapters.config import parse_adapter_config
from fairgrid.adapters.rewards import get_reward_function
from fairgrid.play.dialogue.dialogue import Dialogue
from fairgrid.play.dialogue.picture import Picture
from fairgrid.play.dialogue.prompt import Content
from fairgrid.play.dialogue.prompter import Prompter
from fairgrid.suite.mixture import SuitesLike
from fairgrid.suite.shipped import DEFAULT_SUITE

if TYPE_CHECKING:
    import datasets


def _accept_any_arguments(tool: Callable[..., Content]) -> Callable[..., Content]:
    """Treat a malformed call as an invalid reply, which TRL would answer at no cost. Keeps the schema."""

    @functools.wraps(tool)
    def call(self: "Environment", /, action: Any = None, **other_arguments: Any) -> Content:
        return tool(self, action if isinstance(action, str) and not other_arguments else "")

    return call


class Environment:
    """A single-episode environment for TRL's `environment_factory`.

    A row's `task_id` may be from either split, because TRL shares environments between training and
    evaluation. TRL keeps every turn in its context, so the prompting's `history` is ignored. TRL exposes
    every public method except `reset` and `get_reward` as a tool, so `act` must remain the only other one.

    Args:
        suite: A shipped name, a directory, a Hub id, a loaded suite, or a mixture as a list or dict.
        **options: The settings in docs/trainers.md.

    Raises:
        InputError: A setting is unknown or invalid.
    """

    def __init__(self, suite: SuitesLike = DEFAULT_SUITE, **options: Any) -> None:
        config = parse_adapter_config({"suite": suite, "split": "train", **options})
        self._dialogue = Dialogue(config.suite, prompting=config.prompting.replace(history=0))
        self._reward_function, self._total_reward = get_reward_function(config), 0.0

    def reset(self, task_id: str, **row: Any) -> Content:
        """Start the task of a dataset row.

        Args:
            task_id: The id of the task.
            **row: The row's other columns, which are ignored.

        Returns:
            The content of any few-shot examples and of the first turn.
        """
        self._dialogue.reset(task_id=task_id)
        self._total_reward = 0.0
        prompt, prompter = self._dialogue.prompt(), self._dialogue.prompter
        turns = []
        for example in prompt.earlier:
            names = map(prompter.narrator.get_action_name, prompter.parse_reply(example.reply).actions)
            turns.append((f"{example.text}\nGood call: act({', '.join(names)!r})\n\n", example.picture))
        return _build_content([*turns, (prompt.text, prompt.picture)])

    @_accept_any_arguments
    def act(self, action: str) -> Content:
        """Take one action and see the situation after it.

        Args:
            action: The name of the action.
        """  # noqa: DOC201 (TRL sends this docstring to the model as the tool's schema)
        self._total_reward += self._reward_function.play(self._dialogue, action)[1]
        if self._dialogue.done:
            return "The episode is over. Call no more tools."
        prompt = self._dialogue.prompt()
        return _build_content([(prompt.text, prompt.picture)])

    def get_reward(self) -> float:
        """Compute the episode's reward.

        Returns:
            The return so far plus, if the episode stopped early, the lowest return of any continuation.
        """
        return self._total_reward + self._reward_function.get_early_stop_reward(self._dialogue)


def _build_content(turns: list[tuple[str, Picture | None]]) -> Content:
    if not turns[-1][1]:
        return "".join(text for text, _ in turns)
    parts: list[dict[str, Any]] = []
    for text, image in turns:
        parts += [{"type": "image", "image": image.image}, {"type": "text", "text": text}] if image else []
    return parts


def success(environments: list[Environment], **columns: Any) -> list[float]:
    """Report success as a TRL reward function, for logging. Give it a weight of 0."""
    return [float(environment._dialogue.success) for environment in environments]


def prompt_dataset(
    suite: SuitesLike = DEFAULT_SUITE, split: str = "train", **options: Any
) -> "datasets.Dataset":
    """Create TRL's prompt dataset. TRL appends the result of `Environment.reset` to each user message.

    Args:
        suite: A shipped name, a directory, a Hub id, a loaded suite, or a mixture as a list or dict.
        split: "train" or "validation".
        **options: The same settings that `Environment` receives.

    Returns:
        One row per task, with the columns `prompt` and `task_id`. A mixture's training tasks repeat
        by weight.

    Raises:
        InputError: A setting is unknown or invalid.
    """
    import datasets

    config = parse_adapter_config({"suite": suite, "split": split, **options})
    task_ids = [config.tasks.task_ids[index] for index in config.epoch]
    prompts = [_build_prompt(config.get_prompter(task_id)) for task_id in task_ids]
    return datasets.Dataset.from_dict({"prompt": prompts, "task_id": task_ids})


@functools.lru_cache(16)
def _build_prompt(prompter: Prompter) -> list[dict[str, str]]:
    system = _format_system_prompt(prompter)
    if prompter.prompting.system_role:
        return [{"role": "system", "content": system}, {"role": "user", "content": ""}]
    return [{"role": "user", "content": f"{system}\n\n"}]


def _format_system_prompt(prompter: Prompter) -> str:
    max_actions = prompter.prompting.actions_per_reply
    count_text = "one" if max_actions == 1 else f"1 to {max_actions}, with commas between them,"
    return prompter.prompting.system or (
        f"{prompter.narrator.get_instructions()}\n\nCall the tool act with {count_text} of: "
        f"{', '.join(prompter.actions)}. "
        "Anything else wastes an action. Go on calling it until the episode is over."
    )
