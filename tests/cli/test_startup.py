"""The command line starts quickly and prints in any terminal encoding."""

import os
import subprocess
import sys

import pytest


def test_help_imports_nothing_heavy():
    report = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fairgrid", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip().split(".")[0] for line in report.stderr.splitlines()}
    assert "verify" in report.stdout and "click" in imported
    assert not imported & {
        "numpy",
        "numba",
        "gymnasium",
        "minigrid",
        "datasets",
        "scipy",
        "PIL",
        "openai",
        "pyarrow",
    }


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_commands_print_in_any_encoding(cli, tmp_path, encoding):
    run = tmp_path / "路线"
    assert cli("eval", "-p", "epsilon:0.5", "-n", 4, "-r", 4, "--out", run).exit_code == 0
    for command in "credit", "report":
        result = subprocess.run(
            [sys.executable, "-m", "fairgrid", command, run],
            env=os.environ | {"PYTHONIOENCODING": encoding},
            capture_output=True,
        )
        assert (result.returncode, b"Traceback" in result.stderr) == (0, False)
        assert b"doorkey-8x8" in result.stdout
