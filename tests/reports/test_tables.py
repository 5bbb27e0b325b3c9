import csv
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fairgrid
from fairgrid.reports.tables import format_csv, format_latex, format_markdown

SPECIAL_NAME = "=SUM(A1)|a_b & 100% $x$ #1 {y} ~^\\ <b>*z* [w](u)"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    fairgrid.run_eval(
        policy="oracle", tasks=4, out=directory / SPECIAL_NAME, labels={"method": "@best", "success": 3}
    )
    fairgrid.run_eval("robocourier", policy="random", tasks=3, out=directory / "courier")
    return directory / SPECIAL_NAME, directory / "courier"


def test_csv_holds_the_same_rows_as_python(cli, runs):
    printed = list(csv.DictReader(io.StringIO(cli("report", *runs, "--format", "CSV").stdout)))
    rows, report = fairgrid.report_rows(*runs), fairgrid.report_runs(*runs)
    assert (
        rows
        == fairgrid.report_rows(report)
        == json.loads(cli("report", *runs, "--json", "--table", "runs").stdout)
    )
    assert (rows[0]["name"], rows[0]["label_success"], rows[0]["success"]) == (SPECIAL_NAME, 3, 1)
    assert rows[1]["reward_low"] == report["runs"][1]["estimates"]["reward"]["low"] < 0
    assert rows[0]["battery"] is None and list(rows[0]) == list(rows[1])
    rows[0] |= {"name": "'" + SPECIAL_NAME, "method": "'@best"}
    assert printed == [
        {key: "" if value is None else str(value) for key, value in row.items()} for row in rows
    ]


@given(st.text('=+-@ \t\r\n",a1', max_size=6))
def test_no_csv_cell_is_a_formula(name):
    _, (cell, number) = csv.reader(io.StringIO(format_csv([{"name": name, "reward": -1.5}]), newline=""))
    assert cell.removeprefix("'") == name and number == "-1.5"
    assert not cell.lstrip().startswith(tuple("=+-@"))


@pytest.mark.needs("markdown_it")
@given(st.text("\\`*_[]()<>|&;~#!$:/ab -", min_size=1, max_size=12).filter(lambda name: name == name.strip()))
def test_a_markdown_reader_gets_each_name_back_as_text(name):
    from markdown_it import MarkdownIt

    tokens = (
        MarkdownIt().enable(["table", "strikethrough"]).parse(format_markdown([{"name": name, "tasks": 3}]))
    )
    cells = [
        [(part.type, part.content) for part in token.children] for token in tokens if token.type == "inline"
    ]
    assert cells[2:] == [[("text", name)], [("text", "3")]]


def test_markdown_is_one_table_with_the_settings_apart(cli, runs):
    result = cli("report", *runs, "--format", "markdown")
    lines = result.stdout.splitlines()
    assert len(lines) == 4 and len({len(re.findall(r"(?<!\\)\|", line)) for line in lines}) == 1
    assert "| 100.0% [39.8%, 100.0%] |" in lines[2] and result.stderr.count("Setting: fairgrid") == 2


def test_latex_escapes_every_special():
    table = format_latex(
        [
            {
                "name": f"[{SPECIAL_NAME}--\nend",
                "success_gap": -0.25,
                "success_gap_low": -1,
                "success_gap_high": 0.5,
            }
        ]
    )
    assert table.splitlines()[2:5] == [
        r"name & success gap \\",
        r"\hline",
        r"{[}=SUM(A1)\textbar{}a\_b \& 100\% \$x\$ \#1 \{y\} \textasciitilde{}"
        r"\textasciicircum{}\textbackslash{} "
        r"\textless{}b\textgreater{}{*}z{*} {[}w{]}(u)-{}- end & $-$25.0\% [$-$100.0\%, +50.0\%] \\",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--table", "gaps"], "the gaps table is empty"), (["--format", "csv", "--json"], "not both")],
)
def test_unprintable_table_reports_the_reason(cli, runs, options, message):
    result = cli("report", *runs, *options)
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr
