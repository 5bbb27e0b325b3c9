"""Any suite as verl-agent's batched environments (for GiGPO), and the Parquet files that list the tasks."""

import functools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fairgrid.adapters import transcript
from fairgrid.adapters.config import AdapterConfig, parse_adapter_config
from fairgrid.adapters.rewards import get_reward_function
from fairgrid.adapters.verl_tasks import parse_split_configs, write_task_file
from fairgrid.errors import InputError
from fairgrid.play.dialogue.dialogue import Dialogue
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.play.dialogue.prompting import Prompting
from fairgrid.suite.manifest import SPLITS
from fairgrid.suite.mixture import SuitesLike, get_members
from fairgrid.suite.shipped import DEFAULT_SUITE
from fairgrid.suite.store import Suite
from fairgrid.validation import validate_bool

Observations = dict[str, Any]
Infos = list[dict[str, Any]]
_MAX_UNIT_REWARD_PENALTY = 0.01  # verl-agent's default of 0.1 assumes a success reward of 10
_GAP_PIXELS = 8  # white pixels between the frames of several turns


class EnvironmentManager:
    """Runs one episode for each row passed to `reset`, so a short final batch needs no padding.

    Args:
        config: The tasks and the prompting.
        sampled_task_count: The number of tasks that a reset without rows samples.
        group_size: The number of episodes for each sampled task.
        seed: The seed of that sampling.
        anchor_time: Whether anchors include the step count.
        max_turns: The trainer's turn limit. An episode that reaches it gets the early-stop penalty on its
            last turn.
    """

    def __init__(
        self,
        config: AdapterConfig,
        sampled_task_count: int = 1,
        group_size: int = 1,
        seed: int = 0,
        anchor_time: bool = False,
        max_turns: int | None = None,
    ) -> None:
        self._config, self._sampled_task_count, self._group_size = config, sampled_task_count, group_size
        self._generator, self._anchor_time = np.random.default_rng(seed), anchor_time
        self._reward_function, self._max_turns = get_reward_function(config), max_turns
        self._pool = [config.make_dialogue()]
        self._dialogues: list[Dialogue] = []

    def reset(self, kwargs: Sequence[Mapping[str, Any]] | None = None) -> tuple[Observations, Infos]:
        """Start an episode for each row of `kwargs`, the `env_kwargs` column with one row per rollout."""
        task_ids = self._sample_task_ids() if kwargs is None else [row["task_id"] for row in kwargs]
        self._pool += [self._config.make_dialogue() for _ in task_ids[len(self._pool) :]]
        self._dialogues = self._pool[: len(task_ids)]
        for dialogue, task_id in zip(self._dialogues, task_ids, strict=True):
            dialogue.reset(task_id=task_id)
        return self._observe(), list(map(self._build_info, self._dialogues))

    def _sample_task_ids(self) -> list[str]:
        """Sample task ids for dynamic sampling, which resets without rows to get new tasks."""
        if self._config.split != "train":
            raise InputError("the validation rows have no env_kwargs; make the files with write_tasks")
        task_ids, epoch = self._config.tasks.task_ids, self._config.epoch
        indexes = self._generator.integers(len(epoch), size=self._sampled_task_count)
        return [task_ids[epoch[index]] for index in indexes.repeat(self._group_size).tolist()]

    def step(self, text_actions: Sequence[str]) -> tuple[Observations, np.ndarray, np.ndarray, Infos]:
        """Play one reply per episode. An episode that has ended is unchanged and gets zero reward."""
        if len(text_actions) != len(self._dialogues):
            raise InputError(
                f"text_actions must have {len(self._dialogues)} replies, got {len(text_actions)}"
            )
        rewards, dones, infos = zip(*map(self._play_reply, self._dialogues, text_actions), strict=True)
        return self._observe(), np.array(rewards), np.array(dones), list(infos)

    def _play_reply(self, dialogue: Dialogue, reply: str) -> tuple[float, bool, dict[str, Any]]:
        if dialogue.turns == self._max_turns:
            return 0.0, True, self._build_info(dialogue) | {"is_action_valid": False}
        result, reward = self._reward_function.play(dialogue, reply)
        if stopped := dialogue.turns == self._max_turns:
            reward += self._reward_function.get_early_stop_reward(dialogue)
        info = self._build_info(dialogue) | {"is_action_valid": result.action is not None}
        return reward, result.done or stopped, info

    def success_evaluator(self, total_infos: Sequence[Infos], **rollout: Any) -> dict[str, np.ndarray]:
        return {"success_rate": np.array([float(infos[-1]["won"]) for infos in total_infos])}

    def close(self) -> None:
        for dialogue in self._pool:
            dialogue.close()

    def _observe(self) -> Observations:
        prompts, prompting = ([dialogue.prompt() for dialogue in self._dialogues], self._config.prompting)
        frames = [] if prompting.text_only else list(map(_concatenate_images, prompts))
        return {
            "text": list(map(_format_single_message, prompts)),
            # The history of an ended episode stops growing, so the images may differ in width.
            "image": (frames if prompting.history else np.stack(frames)) if frames else None,
            "anchor": [dialogue.env.anchor(self._anchor_time) for dialogue in self._dialogues],
        }

    def _build_info(self, dialogue: Dialogue) -> dict[str, Any]:
        return {"task_id": dialogue.task_id, "won": dialogue.success, "rewards": self._reward_function.name}


def _format_single_message(prompt: Prompt) -> str:
    """Format `prompt` as the trainer sends it: one user message with at most one image."""
    system = transcript.escape_placeholders(prompt.system)
    if not prompt.earlier:
        return f"{system}\n\n{transcript.format_turn(prompt.text, bool(prompt.picture))}"
    legend = transcript.format_turn("The picture shows the turns below, from left to right.", True)
    past = transcript.format_past_turns(prompt.earlier, include_images=False)
    text = transcript.escape_placeholders(prompt.text)
    return "\n\n".join([system, *[legend] * bool(prompt.picture), *past, text])


def _concatenate_images(prompt: Prompt) -> np.ndarray:
    *earlier, last = (image.array for image in prompt.pictures)
    gap = np.full((len(last), _GAP_PIXELS, 3), 255, np.uint8)
    return np.hstack([*(part for frame in earlier for part in (frame, gap)), last]) if earlier else last


def make_envs(config: Any) -> tuple[EnvironmentManager, EnvironmentManager]:
    """Create verl-agent's environment managers.

    Args:
        config: verl-agent's full config. `env.fairgrid` holds the settings in docs/trainers.md.

    Returns:
        The managers for training and for validation. Validation always uses the world's own rewards.

    Raises:
        InputError: `env.fairgrid` has a `split`, or an unknown or invalid setting.
    """
    env = config["env"]
    options = dict(env.get("fairgrid") or {})
    anchor_time = validate_bool("env.fairgrid.anchor_time", options.pop("anchor_time", False))
    train, validation = parse_split_configs(options, "env.fairgrid").values()
    _check_penalty(train, config.get("actor_rollout_ref", {}).get("actor", {}))
    batch = config["data"]["train_batch_size"], max(env["rollout"]["n"], 1), env["seed"]
    arguments = *batch, anchor_time, env.get("max_steps")
    return EnvironmentManager(train, *arguments), EnvironmentManager(validation, *arguments)


def _check_penalty(config: AdapterConfig, actor: Mapping[str, Any]) -> None:
    penalty = actor.get("invalid_action_penalty_coef", 0) if actor.get("use_invalid_action_penalty") else 0
    solver = get_members(config.suite)[0].world.solver
    if solver and solver.has_only_win_reward and penalty > _MAX_UNIT_REWARD_PENALTY:
        logging.getLogger("fairgrid").warning(
            f"Success in {config.suite.name} is worth at most 1, so a penalty of {penalty:g} is too large. "
            f"Set actor_rollout_ref.actor.invalid_action_penalty_coef={_MAX_UNIT_REWARD_PENALTY:g}."
        )


def write_tasks(
    folder: str | os.PathLike[str], suite: SuitesLike = DEFAULT_SUITE, **options: Any
) -> list[Path]:
    """Write `train.parquet` and `validation.parquet`, with one row per task.

    The training tasks of a mixture repeat by weight.

    Args:
        folder: The output directory.
        suite: A shipped name, a directory, a Hub id, a loaded suite, or a mixture as a list or dict.
        **options: The settings in docs/trainers.md.

    Returns:
        The paths of the two files.

    Raises:
        InputError: A setting is invalid, or a file already exists.
    """
    configs = (parse_adapter_config({**options, "suite": suite, "split": split}) for split in SPLITS)
    return [
        write_task_file(folder, each, functools.partial(_build_columns, each.prompting)) for each in configs
    ]


def _build_columns(prompting: Prompting, suite: Suite, task_id: str) -> dict[str, Any]:
    columns: dict[str, Any] = {
        "data_source": suite.world.protocol,
        "prompt": [{"role": "user", "content": "" if prompting.text_only else transcript.IMAGE_PLACEHOLDER}],
        "ability": "agent",
    }
    if not prompting.text_only:  # only used to measure prompt length; the model sees the env's image
        camera = (prompting.partial_view and suite.world.egocentric) or suite.world
        columns["images"] = [{"bytes": camera.encode_png(suite.task(task_id).initial_state), "path": ""}]
    return columns
