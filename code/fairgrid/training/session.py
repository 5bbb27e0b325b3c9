"""The training loop: updates, with evaluations and checkpoints between them."""

import tempfile
import time
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from fairgrid.errors import FairgridError, InputError, LimitError
from fairgrid.evaluation.runs.run import run_eval
from fairgrid.gc_control import disable_gc
from fairgrid.progress import make_progress_bar
from fairgrid.training.actor import Actor
from fairgrid.training.advantages import CreditMethod
from fairgrid.training.config import TrainingConfig
from fairgrid.training.directory import EVALUATIONS_DIRECTORY, TrainingDirectory
from fairgrid.training.exact import compute_exact_return
from fairgrid.training.learner import Learner
from fairgrid.training.rl import PolicyGradientTrainer
from fairgrid.training.sft import SupervisedTrainer
from fairgrid.training.tasks import TaskMixture

_PROGRESS_METRICS = ("success_rate", "eval/success_rate", "loss")


class TrainingSession:
    """Trains `actor` from the directory's last checkpoint. `method` is None for SFT."""

    def __init__(
        self,
        actor: Actor,
        tasks: TaskMixture,
        config: TrainingConfig,
        method: CreditMethod | None,
        directory: TrainingDirectory,
        labels: Mapping[str, Any],
        exact_error: str | None,
    ) -> None:
        self._actor, self._tasks, self._config, self._directory = actor, tasks, config, directory
        self._labels, self._exact_error = labels, exact_error
        self._is_main_process = actor.accelerator.is_main_process
        self._learner = Learner(actor, config)
        self._checkpointed_parts: dict[str, Any] = {"learner": self._learner}
        self._trainer: SupervisedTrainer | PolicyGradientTrainer
        if method is None:
            self._trainer = SupervisedTrainer(actor, self._learner, tasks, config)
        else:
            self._trainer = PolicyGradientTrainer(actor, self._learner, tasks, config, method, exact_error)
            self._checkpointed_parts |= {
                name: part for name, part in self._trainer.checkpointed_parts.items() if part
            }

    def run(self) -> dict[str, Any]:
        """Run the remaining updates, and return the metrics of the last one."""
        config, checkpoint = self._config, self._directory.load_checkpoint()
        row, first_update = ({}, 0) if checkpoint is None else (checkpoint["row"], checkpoint["update"] + 1)
        if first_update > config.updates + 1:
            raise InputError(
                f"updates must be at least the {first_update - 1} already done, got {config.updates}"
            )
        if checkpoint:
            for name, part in self._checkpointed_parts.items():
                part.load_state_dict(checkpoint[name])
        if self._is_main_process:
            self._directory.rewind(checkpoint)
        latest = dict(row)
        with make_progress_bar("Training", config.updates, "update", max(0, first_update - 1)) as bar:
            bar.disable |= not self._is_main_process
            for update in range(first_update, config.updates + 1):
                try:
                    row = self._run_update(update)
                except FairgridError as error:
                    error.args = (f"update {update}: {error}. --resume continues from the last checkpoint",)
                    raise
                latest |= row
                bar.set_postfix(
                    {name: f"{latest[name]:.3f}" for name in _PROGRESS_METRICS if name in latest}, False
                )
                bar.update(update > 0)
        return row

    @disable_gc()  # an update creates many states, and each collection would traverse all of PyTorch
    def _run_update(self, update: int) -> dict[str, Any]:
        """Update 0 only evaluates the start model."""
        row: dict[str, Any] = {"update": update}
        if update:
            start_time, start_cpu_time = time.perf_counter(), time.process_time()
            row |= self._trainer.run_update(update)
            row |= {
                "seconds": time.perf_counter() - start_time,
                "cpu_seconds": time.process_time() - start_cpu_time,
            }
        is_evaluated = update % self._config.eval_every == 0 or update == self._config.updates
        if is_evaluated:
            row |= self._evaluate(update)
        self._actor.accelerator.log(row, step=update)
        if self._is_main_process:
            self._directory.append_metrics(row)
        if is_evaluated:
            self._save_checkpoint(row)
        return row

    def _evaluate(self, update: int) -> dict[str, float]:
        config, sources, metrics = self._config, self._tasks.sources, dict[str, float]()
        # The other processes take part in each model call, but their copy of the log is discarded.
        directory = self._directory.path / EVALUATIONS_DIRECTORY
        with nullcontext(directory) if self._is_main_process else tempfile.TemporaryDirectory() as parent:
            for index, source in enumerate(sources if config.eval_tasks else ()):
                summary = run_eval(
                    source.suite,
                    policy=self._actor,
                    prompting=source.dialogue.prompting,
                    tasks=config.eval_tasks,
                    seed=config.seed,
                    concurrency=1,
                    labels={**self._labels, "seed": config.seed, "step": update},
                    out=Path(parent, f"step-{update:06}" + f"-{index}" * (index > 0)),
                )
                prefix = f"eval/{source.suite.name}/" if index else "eval/"
                metrics |= {
                    prefix + name: summary[name] for name in ("success_rate", "mean_reward", "invalid_rate")
                }
                if config.exact_tasks and not self._exact_error:
                    with suppress(LimitError):
                        metrics[f"{prefix}exact_return"] = compute_exact_return(
                            self._actor, source, config.exact_tasks
                        )
        return metrics

    def _save_checkpoint(self, row: dict[str, Any]) -> None:
        # A cached result can differ in its last bits with its batch, and a resumed run has empty caches.
        self._actor.invalidate_caches()
        if self._actor.encoder_cache:
            self._actor.encoder_cache.clear()
        if self._is_main_process:
            states = {name: part.state_dict() for name, part in self._checkpointed_parts.items()}
            self._directory.save_checkpoint({"update": row["update"], "row": row, **states})
