"""Of two writers with conflicting outputs, exactly one succeeds and its output is kept."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from fairgrid.training.demonstrations import tables

STORED_SUITE = Path(__file__).parents[1] / "released" / "stored" / "empty"


@pytest.mark.parametrize(
    ("options", "error", "file_names"),
    [
        (["--noise", 0.5], "already exists", ["train.parquet"]),
        (
            ["--split", "validation", "--tag", "answer"],
            "not of this suite and settings",
            ["validation.parquet"],
        ),
        (["--split", "validation", "--noise", 0.5], None, ["train.parquet", "validation.parquet"]),
    ],
)
def test_overlapping_demos_commands_lose_no_file(cli, tmp_path, monkeypatch, options, error, file_names):
    command = "demos", tmp_path, "--suite", STORED_SUITE, "--text-only", "--workers", 1
    write_tables = tables.write_tables

    def write_after_other_command(*arguments):
        monkeypatch.setattr(tables, "write_tables", write_tables)
        assert cli(*command, *options).exit_code == 0
        return write_tables(*arguments)

    monkeypatch.setattr(tables, "write_tables", write_after_other_command)
    result = cli(*command, "--noise", 0.1)
    assert result.exit_code == (2 if error else 0) and (error or "") in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == file_names
    metadata = json.loads(pq.read_schema(tmp_path / file_names[-1]).metadata[b"fairgrid"])
    assert metadata["noise"] != 0.1
