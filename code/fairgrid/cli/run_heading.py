"""The first line of the result that `eval` and `probe` print."""

from collections.abc import Mapping
from typing import Any


def format_heading(summary: Mapping[str, Any]) -> str:
    """Return the policy and suite of `summary`, and the temperature if the run used --choose."""
    temperature = f" (--choose at temperature {summary['temperature']:g})" if "temperature" in summary else ""
    return f"{summary['policy']}{temperature} on {summary['suite']}"
