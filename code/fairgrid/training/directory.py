"""The output directory of a training run. A kill at any moment leaves it resumable."""

import copy
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import msgspec
import safetensors
import torch

from fairgrid.errors import FairgridError, InputError
from fairgrid.evaluation.policies.local_record import RECORD_FILE, ModelRecord
from fairgrid.files import encode_pretty_json, read_json, stage_path, write_atomically

FORMAT = 1
SETTINGS_FILE, METRICS_FILE, CHECKPOINT_FILE = "training.json", "metrics.jsonl", "checkpoint.pt"
MODEL_DIRECTORY, ADAPTER_DIRECTORY, EVALUATIONS_DIRECTORY = "model", "adapter", "evaluations"


def check_output_directory(path: Path, resume: bool) -> None:
    """Raise InputError unless `path` is new, empty, or a training directory that is to be resumed."""
    if (path / SETTINGS_FILE).exists():
        if not resume:
            raise InputError(f"{path}: holds a training run; pass --resume to continue it, or another --out")
    elif path.exists() and (
        not path.is_dir() or any(not each.name.startswith(".") for each in path.iterdir())
    ):
        raise InputError(f"{path}: out must be a new or empty directory, or hold a {SETTINGS_FILE}")


class TrainingDirectory:
    """Every process reads the checkpoint; only the main process calls the other methods."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def open(self, settings: dict[str, Any], can_change_updates: bool) -> Iterator[None]:
        """Lock the directory, and write `settings` unless they contradict those of an earlier start."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise InputError(f"{self.path}: another process is training into this directory") from error
        try:
            settings = msgspec.json.decode(msgspec.json.encode(settings | {"format": FORMAT}))
            if (path := self.path / SETTINGS_FILE).exists():
                _check_same_settings(path, settings, can_change_updates)
            with self._explain_write_error(path), write_atomically(path) as file:
                file.write(encode_pretty_json(settings))
            yield
        finally:
            lock.release()

    def load_checkpoint(self) -> dict[str, Any] | None:
        """Return the last checkpoint, or None if there is none."""
        if not (path := self.path / CHECKPOINT_FILE).exists():
            return None
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # the zip reader and the unpickler each have errors of their own
            raise InputError(f"{path}: is not a readable checkpoint: {error!s:.200}") from error

    def rewind(self, checkpoint: dict[str, Any] | None) -> None:
        """Remove the metrics and evaluations that were written after `checkpoint`."""
        with (self.path / METRICS_FILE).open("ab") as file:
            file.truncate(min(file.tell(), checkpoint["metrics_bytes"] if checkpoint else 0))
        for evaluation in (self.path / EVALUATIONS_DIRECTORY).glob("step-[0-9]*"):
            step = evaluation.name.split("-")[1]
            if step.isdecimal() and (not checkpoint or int(step) > checkpoint["update"]):
                shutil.rmtree(evaluation)

    def append_metrics(self, row: dict[str, Any]) -> None:
        """Add one line to the metrics file."""
        with self._explain_write_error(path := self.path / METRICS_FILE), path.open("ab") as file:
            file.write(msgspec.json.encode(row) + b"\n")

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        """Replace the checkpoint atomically."""
        with (self.path / METRICS_FILE).open("ab") as metrics:
            os.fsync(metrics.fileno())
            state = state | {"metrics_bytes": metrics.tell()}
        with self._explain_write_error(path := self.path / CHECKPOINT_FILE), write_atomically(path) as file:
            torch.save(state, file)

    def save_model(self, name: str, model: Any, processor: Any, record: ModelRecord) -> None:
        """Write the subdirectory `name` with `save_pretrained`, replacing an earlier one."""
        path = self.path / name
        with self._explain_write_error(path), stage_path(path) as staged, stage_path(path) as outdated:
            model.save_pretrained(staged)
            copy.deepcopy(processor).save_pretrained(staged)
            (staged / RECORD_FILE).write_bytes(encode_pretty_json(record))
            if path.exists():
                path.rename(outdated)
            staged.rename(path)

    @contextmanager
    def _explain_write_error(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error  # torch wraps it
            raise FairgridError(
                f"{path}: cannot be written: {getattr(cause, 'strerror', None) or cause}"
            ) from error


def _check_same_settings(path: Path, settings: dict[str, Any], can_change_updates: bool) -> None:
    stored = read_json(path, dict[str, Any])
    ignored = {"fairgrid", "model", "config", *["updates"] * can_change_updates}
    expected, actual = (each | each.get("config", {}) for each in (stored, settings))
    for name in actual:
        if name not in ignored and actual[name] != expected.get(name):
            value, stored_value = actual[name], expected.get(name)
            raise InputError(
                f"{path}: cannot resume with {name}={value!r:.200}; the run has {stored_value!r:.200}"
            )
