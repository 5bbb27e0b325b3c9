import json
import shutil

import pytest

from fairgrid.suite.release import check_release
from hub.users import CHECKOUT


@pytest.fixture
def checkout_copy(checkout, tmp_path):
    return shutil.copytree(checkout, tmp_path / "copy", ignore=shutil.ignore_patterns("fairgrid", "docs"))


def test_our_root_checksums_are_current():
    assert list(check_release(CHECKOUT)) == [], "run `python -m fairgrid.suite.release`"


def test_release_module_writes_root_checksums(user, checkout):
    root = shutil.copytree(checkout, user.home / "copy")
    (root / "checksums.json").unlink()
    assert "checksums.json" in user.fairgrid("verify", cwd=root / "code", status=1).stderr
    user.python("-m", "fairgrid.suite.release", cwd=root / "code")
    listed = json.loads((root / "checksums.json").read_bytes())
    assert {name for name in listed if not name.startswith("fairness/")} == {
        "minigrid.py",
        "requirements.txt",
        "code/restore_and_verify.py",
        "code/minigrid_fairness.py",
        "code/minigrid_protocol.py",
    }
    assert sum(name.startswith("fairness/") for name in listed) == 3 * 8
    assert f"root checksums ({root})" in user.python(root / "code/restore_and_verify.py").stdout


@pytest.mark.parametrize(
    "name", ["minigrid.py", "code/minigrid_protocol.py", "fairness/suites/boxes/suite.json"]
)
@pytest.mark.parametrize("corruption", ["changed", "missing", "unlisted"])
def test_corruption_to_a_checkout_fails(cli, checkout_copy, name, corruption):
    if corruption == "changed":
        (checkout_copy / name).write_bytes((checkout_copy / name).read_bytes() + b"\n")
    elif corruption == "missing":
        (checkout_copy / name).unlink()
    else:
        listed = json.loads((checkout_copy / "checksums.json").read_bytes())
        (checkout_copy / "checksums.json").write_text(
            json.dumps({key: listed[key] for key in listed if key != name})
        )
    result = cli("verify", checkout_copy, "--workers", 1)
    assert result.exit_code == 1
    assert name in result.stderr


@pytest.mark.parametrize("name", ["checksums.json", "export.json", "fairness", "data", "code/fairgrid/hub"])
def test_export_with_a_missing_path_fails(cli, suite_export, tmp_path, name):
    root = shutil.copytree(suite_export, tmp_path / "export")
    (root / name).rename(tmp_path / "gone")
    result = cli("verify", root, "--workers", 1)
    assert result.exit_code == 1
    assert name in result.stderr


def test_all_checks_every_suite(cli, checkout_copy):
    report = json.loads(cli("verify", checkout_copy, "--all", "--json", "--workers", 1).stdout)
    assert (report["ok"], report["counts"]["validation"], report["root"]) == (True, 8, str(checkout_copy))
    assert report["suites"].keys() == {"doorkey-8x8", "boxes", "courier"}
    path = checkout_copy / "fairness/suites/courier/train.jsonl"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[1:]))
    assert "courier/train.jsonl:1: task" in cli("verify", checkout_copy, "--all", "--workers", 1).stderr


def test_bare_suite_needs_no_root_checksums(cli, small_suites, tmp_path):
    shutil.copytree(small_suites["courier"].directory, tmp_path / "fairness")
    for directory in (tmp_path, tmp_path / "fairness"):
        result = cli("verify", directory, "--workers", 1)
        assert (result.exit_code, "root checksums" in result.stdout) == (0, False)
    assert cli("verify", small_suites["courier"].directory, "--all").exit_code == 2
