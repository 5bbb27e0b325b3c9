"""A loaded suite checks every file that it reads."""

import codecs
import json
from pathlib import Path

import pytest

import fairgrid
from fairgrid.errors import InputError
from fairgrid.suite.checksums import write_checksums
from fairgrid.suite.split import compute_rows_sha256
from fairgrid.suite.verify import verify_suite

SMALL_FILES = ["suite.json", "provenance.json", "reference-solutions.audit-only.json"]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("suite.json", '"toggle"', '"drop"'), ("provenance.json", "ccc", "cdc"), (SMALL_FILES[2], "2,2", "2,0")],
)
def test_select_rejects_a_modified_file(cli, suite_directory, tmp_path, name, old, new):
    (suite_directory / name).write_text((suite_directory / name).read_text().replace(old, new, 1))
    result = cli("select", suite_directory, "--out", tmp_path / "out")
    assert result.exit_code == 2 and f"{name}: content does not match" in result.output


def test_reserialized_small_files_select_to_the_same_bytes(cli, suite_directory, small_suite, tmp_path):
    for name in SMALL_FILES:
        text = json.dumps(dict(reversed(json.loads((suite_directory / name).read_text()).items())), indent=1)
        (suite_directory / name).write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert cli("select", suite_directory, "--out", tmp_path / "out").exit_code == 0
    assert (tmp_path / "out/checksums.json").read_text() == (
        small_suite.directory / "checksums.json"
    ).read_text()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"agent_dir"', b'"facing"', "facing"),
        (b'"seed"', b'"sown"', "metadata: .*seed"),
        (b'"validation"', b'"train"', "marked train"),
    ],
)
def test_bad_row_is_reported_even_if_every_hash_was_written_again(suite_directory, old, new, cause):
    lines = (suite_directory / "evaluation.jsonl").read_bytes().splitlines()
    lines[2] = lines[2].replace(old, new)
    (suite_directory / "evaluation.jsonl").write_bytes(b"\n\n".join(lines))
    manifest = json.loads((suite_directory / "suite.json").read_text())
    manifest["rows"]["validation"]["sha256"] = compute_rows_sha256(lines)
    (suite_directory / "suite.json").write_text(json.dumps(manifest))
    write_checksums(suite_directory, ["suite.json"])
    with pytest.raises(InputError, match=f"evaluation.jsonl:5: .*{cause}"):
        list(fairgrid.load_suite(suite_directory)["validation"])


def test_format_1_suite_still_loads_and_verifies():
    """The shipped suites stand for the other kinds of state; this one has version 2 states."""
    suite = fairgrid.load_suite(Path(__file__).parent / "format-1")
    assert verify_suite(suite.directory, bfs=True, workers=1).problems == []
    assert (len(suite["train"]), suite["validation"][0].initial_state["win"]) == (4, "pickup")
