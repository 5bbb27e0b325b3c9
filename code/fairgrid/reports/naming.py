"""Display names for a report's runs, and labels parsed from their paths."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fairgrid.errors import InputError

Labels = dict[str, str | int | float]
LabelSource = str | Mapping[str | os.PathLike[str], Mapping[str, Any]] | None
POOLING_LABELS = ("method", "seed", "step")
_MAX_FIELDS = 8  # matching time is exponential in the number of fields


def get_short_names(paths: Sequence[Path]) -> list[str]:
    """Return the shortest suffixes of equal depth that distinguish `paths`."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]  # noqa: PTH100 (a link keeps its own name)
    depth = 1
    while len({components[-depth:] for components in parts}) < len(set(parts)):
        depth += 1
    return deduplicate_names([Path(*components[-depth:]).as_posix() for components in parts])


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Append (2), (3) ... to repeated names."""
    taken, counts, unique = set(names), Counter[str](), []
    for name in names:
        counts[name] += 1
        while counts[name] > 1 and f"{name} ({counts[name]})" in taken:
            counts[name] += 1
        unique.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
    return unique


def resolve_labels(paths: Sequence[Path], source: LabelSource) -> list[Mapping[str, Any]]:
    """Return each path's labels, from a pattern or from a mapping."""
    if isinstance(source, str):
        expression = _compile_pattern(source)
        matches = [expression.search(Path(os.path.abspath(path)).as_posix()) for path in paths]  # noqa: PTH100
        if not any(matches):
            raise InputError(
                f"the label pattern {source!r} matches the end of none of the paths, such as {paths[0]}"
            )
        return [match.groupdict() if match else {} for match in matches]
    labels_by_path = {Path(path).expanduser().resolve(): labels for path, labels in (source or {}).items()}
    if unknown_paths := labels_by_path.keys() - {path.resolve() for path in paths}:
        raise InputError(f"{min(unknown_paths)}: it is given labels, but is not one of the runs")
    return [labels_by_path.get(path.resolve(), {}) for path in paths]


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a pattern: `{name}` matches within a path component, and `{step}` matches a number."""
    # A trajectory file's extension may follow the pattern.
    pieces = re.split(r"\{([A-Za-z_]\w*)\}", pattern.strip().removeprefix("./").strip("/"), flags=re.ASCII)
    names = [name.lower() for name in pieces[1::2]]
    if not 0 < len(names) <= _MAX_FIELDS or len(set(names)) < len(names):
        raise InputError(
            f"the label pattern {pattern!r} must have 1 to {_MAX_FIELDS} different names in braces, "
            "like '{method}-seed{seed}/step{step}'"
        )
    pieces[::2] = map(re.escape, pieces[::2])
    number = r"\d+(?:\.\d+)?(?:e\d+)?"
    pieces[1::2] = [f"(?P<{name}>{number if name == 'step' else '[^/]+?'})" for name in names]
    return re.compile(rf"/{''.join(pieces)}(?:\.(?:jsonl?(?:\.gz)?|parquet|pq))?$")


def normalize_labels(labels: Mapping[str, Any], path: Path) -> Labels:
    """Convert numeric `seed` and `step` labels to numbers, so that 1, 1.0 and "01" are equal."""
    normalized: Labels = {}
    for raw_name, value in labels.items():
        name = raw_name.lower() if raw_name.lower() in POOLING_LABELS else raw_name
        number = _parse_number(value)
        if name == "step" and (number is None or number < 0):
            raise InputError(f"{path}: the label step must be a number >= 0, got {value!r:.60}")
        is_numeric = name in ("seed", "step") or (name != "method" and not isinstance(value, str))
        normalized[name] = number if is_numeric and number is not None else str(value)
    return normalized


def _parse_number(value: Any) -> int | float | None:
    try:
        number = float(str(value))
    except ValueError:
        return None
    if not math.isfinite(number):
        return None
    return int(str(value)) if str(value).isdecimal() else int(number) if number.is_integer() else number
