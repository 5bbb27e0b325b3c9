"""Writing a run directory so that termination at any time neither loses nor duplicates a record."""

import itertools
import mmap
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import msgspec

from fairgrid.errors import InputError, MissingDependencyError
from fairgrid.evaluation.runs import log as run_log
from fairgrid.evaluation.runs.log import SETTINGS_FILE, RunSettings
from fairgrid.evaluation.runs.settings import redact_directory
from fairgrid.files import encode_pretty_json, write_atomically

_LOG_FILES = run_log.EPISODES_FILE, run_log.TURNS_FILE, run_log.ANSWERS_FILE
_LOCK_FILE = ".fairgrid-eval.lock"
_TEMPORARY_FILE = re.compile(rf"{_LOCK_FILE}|\.{SETTINGS_FILE}\.\w+\.partial")  # left by a killed process


def choose_run_directory(*names: str) -> Path:
    """Return an unused path under runs/ that is derived from `names`."""
    stem = re.sub(r"[^\w.]+", "-", "-".join(names)).strip("-.")[:120]
    paths = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


@contextmanager
def lock_run_directory(directory: Path, settings: RunSettings, resume: bool) -> Iterator[RunSettings]:
    """Lock `directory` and yield the stored settings. Only with `resume` may it already hold results."""
    if existed := directory.exists():
        merge_settings(directory, settings, resume)  # first, to leave no lock file in an unrelated directory
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / _LOCK_FILE).acquire(timeout=0)
    except filelock.Timeout as error:
        raise InputError(f"{directory}: locked by another run; choose another --out") from error
    try:
        with lock:
            settings = merge_settings(directory, settings, resume)
            with write_atomically(directory / SETTINGS_FILE) as file:
                file.write(encode_pretty_json(settings))
            yield settings
    except (InputError, MissingDependencyError):  # these may first occur in an episode; leave no empty run
        if not (existed or has_results(directory)):
            for name in (SETTINGS_FILE, run_log.SUMMARY_FILE, *_LOG_FILES, _LOCK_FILE):
                (directory / name).unlink(missing_ok=True)
            with suppress(OSError):
                directory.rmdir()
        raise


def has_results(directory: Path) -> bool:
    """Return whether `directory` has any logged reply, even of an unfinished episode."""
    return any((path := directory / name).exists() and path.stat().st_size for name in _LOG_FILES)


def merge_settings(directory: Path, settings: RunSettings, resume: bool) -> RunSettings:
    """Return `settings` with the stored labels, or raise InputError if they cannot use `directory`."""
    if not (directory / SETTINGS_FILE).exists():
        if directory.is_dir() and all(_TEMPORARY_FILE.fullmatch(path.name) for path in directory.iterdir()):
            return settings
        raise InputError(f"{directory}: already exists and is not a run directory; choose another --out")
    stored = run_log.read_settings(directory)
    if not has_results(directory):  # for example, the server rejected the first request
        return settings
    if changes := list_changes(stored, settings):
        raise InputError(f"{directory}: holds a run with another {', '.join(changes)}; choose another --out")
    if not resume:
        raise InputError(
            f"{directory}: already holds results. Choose another --out, or pass --resume (resume=True) if "
            "the policy and its weights are unchanged"
        )
    if settings.tasks < stored.tasks or settings.rollouts < stored.rollouts:
        raise InputError(
            f"{directory}: a run can grow but not shrink; expected at least -n {stored.tasks} "
            f"-r {stored.rollouts}, got -n {settings.tasks} -r {settings.rollouts}"
        )
    return msgspec.structs.replace(settings, labels=stored.labels | settings.labels)


def list_changes(stored: RunSettings, settings: RunSettings, ignored: Collection[str] = ()) -> list[str]:
    """Describe each condition of `settings` that differs from `stored`, except those named in `ignored`."""
    old, new = _flatten_conditions(stored), _flatten_conditions(settings)
    if old["policy_input"] == "own" and old["policy_sha256"] is None:
        del old["policy_sha256"]  # earlier releases did not hash function objects
    return [
        name if len(f"{old[name]}{new[name]}") > 120 else f"{name} (was {old[name]!r}, now {new[name]!r})"
        for name in old
        if old[name] != new[name] and name not in ignored
    ]


def _flatten_conditions(settings: RunSettings) -> dict[str, Any]:
    conditions = msgspec.json.decode(msgspec.json.encode(settings.conditions))
    del conditions["prompting"]
    for name in ("policy", "model"):  # earlier releases stored these paths unredacted
        conditions[name] = conditions[name] and redact_directory(conditions[name])
    conditions["task_ids"] = settings.task_selection and f"selection {settings.task_selection:.12}"
    return {"kind": settings.kind, **conditions, **msgspec.structs.asdict(settings.prompting)}


class JsonLinesWriter:
    """Appends records to a JSON Lines file and flushes them. It first removes a truncated last record."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b")
        if run_log.has_unterminated_line(path):
            with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                start = content.rfind(b"\n") + 1
                is_truncated = run_log.is_truncated_record(content[start:])
            if is_truncated:
                self._file.truncate(start)
            else:
                self._file.write(b"\n")

    def append(self, *records: msgspec.Struct) -> None:
        self._file.write(msgspec.json.Encoder().encode_lines(records))
        self._file.flush()

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())
