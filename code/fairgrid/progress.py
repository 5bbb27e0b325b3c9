"""Progress bars and notices on standard error."""

import logging
import sys

from tqdm import tqdm


def print_notice(text: str) -> None:
    """Print `text` to standard error without corrupting a progress bar."""
    tqdm.write(text, file=sys.stderr)


def log_notice(text: str) -> None:
    """Log `text` as a warning of the `fairgrid` logger, which prints to standard error unless configured."""
    # The lock of tqdm is a multiprocessing lock, whose creation would fix the start method of the caller.
    with tqdm.external_write_mode(sys.stderr, nolock=True):
        logging.getLogger("fairgrid").warning(text)


def make_progress_bar(label: str, total: int | None, unit: str = "task", initial: int = 0) -> tqdm:
    """Create a progress bar that appears after half a second and is cleared when it closes."""
    # A log file gets a line every few seconds rather than ten per second.
    interval = 0.1 if sys.stderr.isatty() else 5
    return tqdm(
        desc=label, total=total, unit=unit, initial=initial, delay=0.5, mininterval=interval, leave=False
    )
