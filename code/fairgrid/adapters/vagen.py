"""Any suite as a VAGEN environment. VAGEN imports it by name and requires no base class."""

from collections.abc import Mapping, Sequence
from typing import Any

from fairgrid.adapters.config import parse_adapter_config
from fairgrid.adapters.rewards import get_reward_function
from fairgrid.adapters.transcript import (
    IMAGE_PLACEHOLDER,
    escape_placeholders,
    format_past_turns,
    format_turn,
)
from fairgrid.errors import UnsupportedError
from fairgrid.play.dialogue.picture import Picture
from fairgrid.play.dialogue.prompting import Prompting
from fairgrid.validation import validate_int

Observation = dict[str, Any]


class Environment:
    """A single-episode environment for VAGEN.

    VAGEN stops an episode at its turn or token limit without notifying the env. The cumulative reward
    therefore always includes the early-stop penalty, and equals the return only when the episode is complete.

    Args:
        env_config: The settings in docs/trainers.md. `split` is required, and `tag` defaults to VAGEN's
            `answer`.

    Raises:
        InputError: A setting is missing, unknown or invalid.
    """

    def __init__(self, env_config: Mapping[str, Any]) -> None:
        self.config = env_config
        prompting = env_config.get("prompting")
        has_tag = isinstance(prompting, Prompting) or (isinstance(prompting, Mapping) and "tag" in prompting)
        self._config = parse_adapter_config(env_config if has_tag else {"tag": "answer", **env_config})
        if not self._config.prompting.system_role:
            raise UnsupportedError("system_role must be true for VAGEN's system message, got false")
        self._dialogue, self._rewards = self._config.make_dialogue(), get_reward_function(self._config)
        self._withheld_reward = 0.0

    async def system_prompt(self) -> Observation:
        """Return the rules and any few-shot examples, which VAGEN sends once per request."""
        examples = self._dialogue.prompter.get_examples(self._dialogue.task_id)
        paragraphs = [escape_placeholders(self._dialogue.system), *format_past_turns(examples)]
        return _build_observation(paragraphs, [turn.picture for turn in examples])

    async def reset(self, seed: int) -> tuple[Observation, dict[str, Any]]:
        """Start the task with index `seed`, which wraps only in training, so no task is scored twice."""
        epoch = self._config.epoch
        index = seed % len(epoch) if self._config.split == "train" else seed
        self._dialogue.reset(index=epoch[validate_int("seed (a validation task index)", index, len(epoch))])
        self._withheld_reward = 0.0
        return self._observe(), self._build_info()

    async def step(self, action_str: str) -> tuple[Observation, float, bool, dict[str, Any]]:
        """Play the reply `action_str`. `info["world_reward"]` is the world's unadjusted reward."""
        result, reward = self._rewards.play(self._dialogue, action_str)
        withheld = self._rewards.get_withheld_reward(self._dialogue)
        reward, self._withheld_reward = reward + (self._withheld_reward - withheld), withheld
        info = {"is_action_valid": result.action is not None, "world_reward": result.reward}
        return self._observe(), reward, result.done, self._build_info() | info

    async def close(self) -> None:
        self._dialogue.close()

    def _observe(self) -> Observation:
        prompt = self._dialogue.prompt()
        history = prompt.earlier[self._config.prompting.shots :]
        paragraphs = [*format_past_turns(history), format_turn(prompt.text, bool(prompt.picture))]
        return _build_observation(paragraphs, [*(turn.picture for turn in history), prompt.picture])

    def _build_info(self) -> dict[str, Any]:
        dialogue = self._dialogue
        return {"task_id": dialogue.task_id, "success": dialogue.success, "rewards": self._rewards.name}


def _build_observation(paragraphs: Sequence[str], lazy_images: Sequence[Picture | None]) -> Observation:
    images = [image.image for image in lazy_images if image]
    media = {"multi_modal_input": {IMAGE_PLACEHOLDER: images}} if images else {}
    return {"obs_str": "\n\n".join(paragraphs), **media}
