"""Any suite as an OpenEnv environment. `openenv_server` serves it."""

from typing import Any

import fairgrid
from fairgrid.adapters.config import AdapterConfig
from fairgrid.adapters.rewards import WorldRewards
from fairgrid.errors import EpisodeError, InputError, MissingDependencyError, reject_unknown_options
from fairgrid.evaluation.policies.base import sanitize_text
from fairgrid.play.dialogue.dialogue import Dialogue
from fairgrid.suite.mixture import list_epoch
from fairgrid.suite.split import Split
from fairgrid.validation import validate_choice, validate_int

try:
    from openenv.core.env_server import Action, Environment, Observation, State
    from openenv.core.env_server.types import EnvironmentMetadata
    from pydantic import Field, StrictBool
except ImportError as error:
    raise MissingDependencyError("this needs OpenEnv: `pip install '.[openenv]'` in a clone") from error

ENV_NAME = "fairgrid"
_SPLITS = ("train", "validation")
_RESET_ARGUMENTS = ("split", "index", "task_id", "seed", "episode_id")


class ReplyAction(Action):
    """A model's reply. An invalid one takes one step."""

    reply: str | None = Field(description="The model's output text, such as <action>left</action>")
    cut_off: StrictBool = Field(False, description="Whether it hit a token limit, which makes it invalid")


class PromptObservation(Observation):
    """The next request to the model, and the result of its last reply."""

    messages: list[dict[str, Any]] = Field(description="OpenAI chat messages, with images as data URLs")
    success: bool = Field(description="Whether the episode ended in success")
    truncated: bool = Field(description="Whether the episode ended at its step limit")
    invalid_cause: str | None = Field(description="Why the last reply was invalid, or null")


class EpisodeState(State):
    """An episode's totals. It holds nothing of the world's state or the oracle."""

    task_id: str | None = None
    split: str | None = None
    done: bool = False
    success: bool = False
    invalid_count: int = 0
    episode_reward: float = Field(
        0.0, description="The return so far plus, unless done, the lowest return of any continuation"
    )


class SuiteEnvironment(Environment[ReplyAction, PromptObservation, EpisodeState]):
    """The episodes of one connection.

    Args:
        config: The suite and the prompting. A client chooses the split.
    """

    SUPPORTS_CONCURRENT_SESSIONS = True
    REQUIRES_SINGLE_THREAD_EXECUTOR = True  # otherwise OpenEnv starts a thread per connection

    def __init__(self, config: AdapterConfig) -> None:
        super().__init__()
        self._config = config
        self._dialogues: dict[str, Dialogue] = {}  # by split; none is needed to list tasks
        self._dialogue: Dialogue | None = None
        self._episode_id: str | None = None

    def reset(
        self, /, seed: int | None = None, episode_id: str | None = None, **options: Any
    ) -> PromptObservation:
        """Start an episode. If an argument is invalid, the current episode continues.

        Args:
            seed: The seed of the task sequence, for resets that select no task.
            episode_id: A label that `state` returns.
            **options: `split` ("train" by default), and the `index` or `task_id` of one of its tasks.

        Returns:
            The first prompt.

        Raises:
            InputError: An argument is unknown or invalid.
        """
        reject_unknown_options(options, _RESET_ARGUMENTS)  # OpenEnv drops those that a signature lacks
        if episode_id is not None and not (isinstance(episode_id, str) and episode_id.isprintable()):
            raise InputError(f"episode_id must be a printable string, got {episode_id!r:.80}")
        seed = None if seed is None else validate_int("seed", seed)
        split = validate_choice("split", options.get("split", "train"), _SPLITS)
        choice = self._select_task(split, options.get("index"), options.get("task_id"))
        if split not in self._dialogues:
            self._dialogues[split] = Dialogue(self._config.suite, split, prompting=self._config.prompting)
        (dialogue := self._dialogues[split]).reset(seed=seed, **choice)
        self._dialogue, self._episode_id = dialogue, episode_id
        return _build_observation(dialogue)

    def _select_task(self, split: str, index: Any, task_id: Any) -> dict[str, Any]:
        """Return the options of `Dialogue.reset`. A task spec has both `index` and `task_id`."""
        if index is None:
            return {} if task_id is None else {"task_id": task_id}
        expected_id = self.get_task(split, index)["task_id"]
        if task_id not in (None, expected_id):
            raise InputError(f"task_id must be {expected_id} with index={index}, got {task_id!r:.80}")
        return {"task_id": expected_id}

    def step(self, action: ReplyAction, timeout_s: float | None = None, **options: Any) -> PromptObservation:
        """Play a reply.

        Args:
            action: The reply.
            timeout_s: Ignored.
            **options: Ignored.

        Returns:
            The next prompt, with the world's reward.

        Raises:
            EpisodeError: This connection has no episode, or the episode has ended.
        """
        if (dialogue := self._dialogue) is None:
            raise EpisodeError("call reset first, on the same WebSocket connection; HTTP keeps no episode")
        if dialogue.done:
            raise EpisodeError("the episode has ended; call reset before stepping again")
        result = dialogue.step(action.reply and sanitize_text(action.reply), cut_off=action.cut_off)
        return _build_observation(dialogue, result.reward, result.truncated, result.cause)

    # With these overrides OpenEnv calls us in its event loop. A thread handoff costs more than a step.
    async def reset_async(self, /, *arguments: Any, **options: Any) -> PromptObservation:
        return self.reset(*arguments, **options)

    async def step_async(self, /, *arguments: Any, **options: Any) -> PromptObservation:
        return self.step(*arguments, **options)

    @property
    def state(self) -> EpisodeState:
        if (dialogue := self._dialogue) is None:
            return EpisodeState()
        return EpisodeState(
            episode_id=self._episode_id,
            step_count=dialogue.steps,
            task_id=dialogue.task_id,
            split=dialogue.env.tasks.name,
            done=dialogue.done,
            success=dialogue.success,
            invalid_count=dialogue.invalid,
            episode_reward=dialogue.reward + WorldRewards().get_early_stop_reward(dialogue),
        )

    def get_metadata(self) -> EnvironmentMetadata:
        suite, version = self._config.suite, self._config.prompting.version
        description = f"{suite.name} (digest {suite.digest}) with the prompt {version}"
        return EnvironmentMetadata(name=ENV_NAME, description=description, version=fairgrid.__version__)

    def close(self) -> None:
        for dialogue in self._dialogues.values():
            dialogue.close()

    # OpenEnv's task API. A task spec omits the task's metadata, which describes its solution.
    def list_splits(self) -> list[str]:
        return [split for split in _SPLITS if self._config.suite[split]]

    def num_tasks(self, split: str) -> int:
        return len(list_epoch(self._get_tasks(split)))

    def get_task(self, split: str, index: int) -> dict[str, Any]:
        epoch = list_epoch(tasks := self._get_tasks(split))
        task_id = tasks.task_ids[epoch[validate_int("index", index, len(epoch))]]
        return {"split": tasks.name, "index": index, "task_id": task_id}

    def get_task_range(self, split: str, start: int | None = None, stop: int | None = None) -> list[Any]:
        return [self.get_task(split, index) for index in range(self.num_tasks(split))[start:stop]]

    def list_tasks(self, split: str) -> list[Any]:
        return self.get_task_range(split)

    def _get_tasks(self, split: str) -> Split:
        return self._config.suite[validate_choice("split", split, _SPLITS)]


def _build_observation(
    dialogue: Dialogue, reward: float | None = None, truncated: bool = False, invalid_cause: str | None = None
) -> PromptObservation:
    return PromptObservation(
        messages=dialogue.prompt().messages(),
        reward=reward,
        done=dialogue.done,
        success=dialogue.success,
        truncated=truncated,
        invalid_cause=invalid_cause,
    )
