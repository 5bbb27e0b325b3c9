"""`fairgrid.json` in a trained model's directory: how the model was prompted during training."""

import os
from pathlib import Path
from typing import Any, Literal

import msgspec

from fairgrid.errors import InputError
from fairgrid.files import read_json
from fairgrid.play.dialogue.prompting import Prompting

RECORD_FILE = "fairgrid.json"


class ModelRecord(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The defaults of `LocalModel` and of further training. A model without the file has none."""

    format: Literal[1] = 1
    prompting: Prompting | None = None
    processor_options: dict[str, Any] = {}
    max_tokens: int | None = None
    recipe: str | None = None  # a hash of the whole training history, except for its seeds


def read_model_record(model: object, revision: str | None = None) -> ModelRecord:
    """Return the record of a model directory or Hub id. It is empty for any other model."""
    if not isinstance(model, str | os.PathLike):
        return ModelRecord()
    if (directory := Path(model).expanduser()).exists():
        path = directory / RECORD_FILE
        return read_json(path, ModelRecord) if path.is_file() else ModelRecord()
    from transformers.utils import cached_file

    try:
        download = cached_file(
            os.fspath(model),
            RECORD_FILE,
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,  # offline, only a cached model loads anyway
        )
    except (OSError, ValueError) as error:
        raise InputError(f"{model}: cannot be loaded: {' '.join(str(error).split()):.600}") from error
    return read_json(Path(download), ModelRecord) if download else ModelRecord()
