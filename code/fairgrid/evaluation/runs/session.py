"""One session of a run of any kind: its directory lock, log, progress, failures and summary."""

import gc
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Self

import msgspec

from fairgrid.errors import CheckError, InputError
from fairgrid.evaluation.policies.base import Item, NoReplyError, Policy, format_excerpt
from fairgrid.evaluation.runs.budget import TokenBudget
from fairgrid.evaluation.runs.directory import JsonLinesWriter, choose_run_directory, lock_run_directory
from fairgrid.evaluation.runs.log import SUMMARY_FILE, RunSettings
from fairgrid.evaluation.runs.loop import iter_replies
from fairgrid.files import encode_pretty_json, write_atomically
from fairgrid.play.dialogue.grammar import CAUSES
from fairgrid.progress import make_progress_bar, print_notice
from fairgrid.validation import validate_int

MAX_CONCURRENCY = 1000  # the HTTP client's connection limit
_MAX_HEAVY_ITEMS = 4  # open at once by default, when each holds a physics simulation
_TURNS_PER_REFRESH = 64  # of the progress bar, for a fast policy
_FULL_GC_THRESHOLD = 1000
# The warning about invalid replies waits for this many replies, or this many seconds if the model is slow.
_WARNING_REPLY_COUNT, _WARNING_DELAY = 20, 5.0
_EXCERPT_LENGTH = 100  # characters from each end of a long reply

OnStart = Callable[[Path, int], None]


class IncompleteRunError(CheckError):
    """Requests failed, or the run reached `max_tokens_total`. Repeat the call with `resume=True` to continue.

    Attributes:
        summary: The summary of the results that were logged.
    """

    def __init__(self, message: str, summary: dict[str, Any]) -> None:
        super().__init__(message)
        self.summary = summary


class _InvalidReplyMonitor:
    """Counts replies, and warns once if most of them are invalid."""

    def __init__(self) -> None:
        self.reply_count, self._cause_counts, self._examples = 0, Counter[str](), dict[str, str]()
        self._warning_time, self._has_warned = time.monotonic() + _WARNING_DELAY, False

    def record_reply(self, cause: str | None, text: str) -> None:
        self.reply_count += 1
        if cause:
            self._cause_counts[cause] += 1
            self._examples.setdefault(cause, text)
            if self.reply_count >= _WARNING_REPLY_COUNT or time.monotonic() >= self._warning_time:
                self.warn_if_mostly_invalid()

    def warn_if_mostly_invalid(self) -> None:
        if self._has_warned or 2 * (invalid_count := self._cause_counts.total()) <= self.reply_count:
            return
        self._has_warned = True
        ((cause, count),) = self._cause_counts.most_common(1)
        if len(example := self._examples[cause]) > 2 * _EXCERPT_LENGTH:
            example = f"{example[:_EXCERPT_LENGTH]} ... {example[-_EXCERPT_LENGTH:]}"
        print_notice(
            f"{invalid_count:,} of {self.reply_count:,} replies so far are invalid. The most common cause is "
            f'{cause} ({count:,}): {CAUSES.get(cause, cause)}. For example: "{format_excerpt(example)}"'
            + (" Raise -t, or use --choose." if cause == "cut_off" else "")
        )


class RunSession:
    """A context manager that locks the run directory `out`, or a new one. `heavy` limits the open items."""

    def __init__(
        self,
        out: str | os.PathLike[str] | None,
        settings: RunSettings,
        policy: Policy,
        resume: bool,
        concurrency: int | None,
        on_start: OnStart | None,
        heavy: bool = False,
    ) -> None:
        if resume and out is None:
            raise InputError("--resume needs --out, the directory of the run to continue")
        self.settings, self.policy, self._resume, self._on_start = settings, policy, resume, on_start
        self._batch_size, self._concurrency = policy.batch_size, policy.concurrency
        if concurrency is not None:
            self._concurrency = validate_int("concurrency", concurrency, MAX_CONCURRENCY + 1, 1)
        elif heavy:
            self._batch_size = min(self._batch_size, _MAX_HEAVY_ITEMS)
            self._concurrency = min(self._concurrency, _MAX_HEAVY_ITEMS // self._batch_size)
        if not policy.benefits_from_concurrency:
            self._concurrency = 1
        names = settings.suite.name, settings.policy_name
        self.directory = choose_run_directory(*names) if out is None else Path(out).expanduser()
        self._stack, self._monitor = ExitStack(), _InvalidReplyMonitor()
        self._last_failure: NoReplyError | None = None
        self.budget: TokenBudget | None = None  # set it before the first request

    def __enter__(self) -> Self:
        lock = lock_run_directory(self.directory, self.settings, self._resume)
        self.settings = self._stack.enter_context(lock)
        # A state is hundreds of small lists, which trigger full collections that took a third of a run.
        young, middle, old = gc.get_threshold()
        gc.set_threshold(young, middle, max(old, _FULL_GC_THRESHOLD))
        self._stack.callback(gc.set_threshold, young, middle, old)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def announce_start(self, result_count: int, format_request_bound: Callable[[], str] | None) -> None:
        """Call `on_start`, and print a bound on the remaining requests if the policy has a server."""
        if self._on_start:
            self._on_start(self.directory, result_count)
        if (server := self.policy.server) and format_request_bound:
            print_notice(
                f"This run may take {format_request_bound()} requests to {server}, not counting retries"
            )

    @contextmanager
    def open_log(
        self, name: str, total: int | None, initial: int, unit: str, summarize: Callable[[], dict[str, Any]]
    ) -> Iterator[None]:
        """Open the log file `name` and a progress bar, and store `summarize()` on entry and on exit."""

        def write_summary() -> None:
            with write_atomically(self.directory / SUMMARY_FILE) as file:
                file.write(encode_pretty_json(summarize()))

        write_summary()  # so that a killed run is recorded as incomplete
        with ExitStack() as stack:
            stack.callback(write_summary)
            self._log = stack.enter_context(closing(JsonLinesWriter(self.directory / name)))
            self._bar = stack.enter_context(make_progress_bar("Playing", total, unit, initial))
            self._bar.miniters = 0  # the turn count shows progress long before the first episode ends
            yield
        self._monitor.warn_if_mostly_invalid()

    def append_record(self, *records: msgspec.Struct) -> None:
        """Append `records` to the open log, and advance the progress bar."""
        self._log.append(*records)
        self._bar.update(len(records))

    def iter_finished[AnyItem: Item](self, items: Iterable[AnyItem]) -> Iterator[AnyItem]:
        """Yield each item when it is done, and skip those whose request failed. Needs an open log."""
        monitor, is_slow = self._monitor, self.policy.resumes_episodes
        events = iter_replies(items, self.policy, self._batch_size, self._concurrency, self.budget)
        for item, reply in self._stack.enter_context(closing(events)):
            if isinstance(reply, NoReplyError):
                self._last_failure = reply
                item.abandon()
                continue
            monitor.record_reply(item.apply_reply(reply), reply.text)
            if item.done:
                yield item
            elif is_slow or not monitor.reply_count % _TURNS_PER_REFRESH:
                self._bar.postfix = f"{monitor.reply_count} turns"
                self._bar.update(0)

    def require_complete(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Return `summary` with the key `folder`, or raise IncompleteRunError if it is not complete."""
        summary = summary | {"folder": str(self.directory)}
        if not summary["complete"]:
            cause = f"the run is incomplete, and failed requests are not scored: {self._last_failure}"
            if self.budget and self.budget.is_exhausted:
                cause = self.budget.describe_stop()
            raise IncompleteRunError(
                f"{cause}. To continue, run it again with --out {self.directory} --resume", summary
            ) from self._last_failure
        return summary
