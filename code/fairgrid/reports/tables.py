"""Formats rows from `report_rows` as CSV, Markdown or LaTeX, escaping names in each."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fairgrid.reports import formatting

Row = dict[str, Any]
_BOUND_SUFFIXES = ("_low", "_high")
# These columns would make a Markdown or LaTeX table too wide.
_CSV_ONLY_COLUMNS = {"kind", "suite_digest", "path", "setting"}
_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # else parsed as arguments of a preceding \\
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
}


def format_csv(rows: Sequence[Row]) -> str:
    """Format all columns unrounded. Text that a spreadsheet would run as a formula gets a leading '."""

    def escape_formula(value: Any) -> Any:
        is_formula = isinstance(value, str) and re.match(r"\s*[-=+@＝＋－＠]|[\t\r\n]", value)
        return f"'{value}" if is_formula else value

    out = io.StringIO()
    lines = rows[0], *(row.values() for row in rows)
    csv.writer(out).writerows(map(escape_formula, line) for line in lines)
    return out.getvalue()


def format_markdown(rows: Sequence[Row]) -> str:
    """Format `rows` as a Markdown table."""

    def escape(name: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", name)

    numeric, (header, *body) = format_cells(rows, escape)
    rule = ["---:" if is_numeric else "---" for is_numeric in numeric]
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *body))


def format_latex(rows: Sequence[Row]) -> str:
    """Format `rows` as a `tabular` that needs no package."""

    def escape(name: str) -> str:
        return re.sub(r"-(?=-)", "-{}", name.translate(str.maketrans(_LATEX_ESCAPES)))

    def escape_number(text: str) -> str:
        return text.replace("%", r"\%").replace("-", "$-$")

    numeric, lines = format_cells(rows, escape, escape_number)
    header, *body = (" & ".join(line) + r" \\" for line in lines)
    begin = rf"\begin{{tabular}}{{{''.join('r' if is_numeric else 'l' for is_numeric in numeric)}}}"
    return "\n".join([begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


class TextTable(NamedTuple):
    """A table of formatted cells."""

    numeric: list[bool]  # for each column
    lines: list[list[str]]  # the heading, then the rows


def format_cells(
    rows: Sequence[Row], escape: Callable[[str], str] = str, escape_number: Callable[[str], str] = str
) -> TextTable:
    """Format each estimate beside its interval, applying `escape` to names and `escape_number` to numbers."""
    keys = list(rows[0])
    estimates = {name for name in keys if all(name + suffix in keys for suffix in _BOUND_SUFFIXES)}
    hidden = _CSV_ONLY_COLUMNS | {name + suffix for name in estimates for suffix in _BOUND_SUFFIXES}
    if all(row.get("complete", True) for row in rows):
        hidden.add("complete")
    columns = [name for name in keys if name not in hidden and any(row.get(name) is not None for row in rows)]

    def format_cell(row: Row, name: str) -> str:
        value = row.get(name)
        if value is None:
            return ""
        if name in estimates:
            low, high = (row[name + suffix] for suffix in _BOUND_SUFFIXES)
            return escape_number(formatting.format_estimate({"mean": value, "low": low, "high": high}, name))
        text = formatting.strip_control_characters(formatting.format_value(value, name))
        return escape(text) if isinstance(value, str) else escape_number(text)

    numeric = [not any(isinstance(row.get(name), str | bool) for row in rows) for name in columns]
    header = [escape(formatting.strip_control_characters(formatting.format_label(name))) for name in columns]
    return TextTable(numeric, [header, *([format_cell(row, name) for name in columns] for row in rows)])


FORMATS = {"csv": format_csv, "markdown": format_markdown, "latex": format_latex}
