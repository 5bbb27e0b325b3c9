"""Demonstrations as a `datasets.Dataset`."""

import json
import os
from collections.abc import Iterator
from typing import Any

import datasets
import pyarrow as pa

from fairgrid.errors import FairgridError
from fairgrid.evaluation.chat_columns import build_chat_features
from fairgrid.hub.builder import ContentKeyedBuilder
from fairgrid.play.dialogue.prompting import PromptingLike, resolve_prompting
from fairgrid.suite.mixture import SuitesLike, load_suites
from fairgrid.suite.provenance import compute_code_digest
from fairgrid.suite.shipped import DEFAULT_SUITE
from fairgrid.training.demonstrations.rows import DemonstrationConfig
from fairgrid.training.demonstrations.tables import iter_tables
from fairgrid.worlds.base import EnvLike


def load_demonstrations(
    suite: SuitesLike = DEFAULT_SUITE,
    split: str = "train",
    *,
    prompting: PromptingLike = None,
    text_only: bool | None = None,
    tag: str | None = None,
    noise: float = 0.0,
    rollouts: int = 1,
    seed: int = 0,
    gamma: float = 1.0,
    lazy: bool = True,
    revision: str | None = None,
    env: EnvLike | None = None,
    workers: int | None = 1,
    cache_dir: str | os.PathLike[str] | None = None,
) -> datasets.Dataset:
    """Generate the oracle's reply to each prompt of every task, for supervised fine-tuning.

    Args:
        suite: A shipped name, a directory, a Hub id or a loaded suite. Its world must have exact values.
            A list of suites, or a dict of their weights, is a mixture, whose training tasks repeat by weight.
        split: "train" or "validation".
        prompting: A `Prompting`, a dict of its fields, or its name. The prompts equal those of `run_eval`.
        text_only: Overrides that field of `prompting`.
        tag: Overrides that field of `prompting`.
        noise: The probability, on each turn, of playing a random action. `completion` remains the oracle's
            reply, so the rows teach recovery. An episode stops when success is no longer possible within its
            budget.
        rollouts: The number of noisy episodes per task.
        seed: The seed of the noise. The rows do not depend on `workers`.
        gamma: The discount factor of `value` and `q_values`.
        lazy: Whether to store states and render each image on access, instead of storing PNGs.
        revision: The commit, branch or tag, if `suite` is a Hub id.
        env: The class, or "FILE.py:Class", that a hosted world may run.
        workers: The number of worker processes, or None for one per core.
        cache_dir: The cache directory of `datasets`.

    Returns:
        A dataset that TRL's `SFTTrainer` accepts unchanged, with one row per turn. The columns are `prompt`
        and `completion` (chat messages), `image` (`images` with history or examples, and neither if
        text-only), `task_id`, `rollout`, `step`, `state`, `action`, `played`, `optimal_actions`, `distance`,
        `reward`, `value` and `q_values`.

    Raises:
        InputError: An argument is invalid, or no task of the split has exact values.
        DatasetGenerationError: Generation failed with an error that is not fairgrid's.
    """
    prompting = resolve_prompting(prompting, text_only=text_only, tag=tag)
    loaded_suite = load_suites(suite, revision=revision, env=env)
    config = DemonstrationConfig(loaded_suite, split, prompting, noise, rollouts, seed, gamma, lazy)
    builder = _DemonstrationBuilder(config, workers, cache_dir)
    try:
        builder.download_and_prepare()
    except datasets.exceptions.DatasetGenerationError as error:  # its message omits the cause
        if isinstance(error.__cause__, FairgridError):
            raise error.__cause__ from error.__cause__.__cause__
        raise
    return builder.as_dataset(split)


class _DemonstrationBuilder(ContentKeyedBuilder):
    def __init__(self, config: DemonstrationConfig, workers: int | None, cache_dir: Any) -> None:
        self.demonstrations, self.workers = config, workers
        content = config.metadata, config.dialogue.system, config.lazy, compute_code_digest()
        super().__init__("fairgrid_demonstrations", content, cache_dir=cache_dir)

    def _info(self) -> datasets.DatasetInfo:
        features = build_chat_features(self.demonstrations.schema, self.demonstrations.lazy)
        return datasets.DatasetInfo(json.dumps(self.demonstrations.metadata), features=features)

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        return [datasets.SplitGenerator(self.demonstrations.split)]

    def _generate_tables(self) -> Iterator[tuple[int, pa.Table]]:
        yield from enumerate(iter_tables(self.demonstrations, self.workers))
