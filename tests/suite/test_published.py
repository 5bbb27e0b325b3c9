"""The DoorKey dataset in its author's layout, where only the format of the rows is known."""

import codecs
import json
import re
import shutil

import pytest

import fairgrid
from fairgrid.errors import CheckError, InputError
from hub.stand_in import MockHubServer
from hub.users import SubprocessRunner, read_directory_files
from suite.test_verify import rewrite_rows, set_cell, set_metadata

REPO = "zhangdw/minigrid"
OTHER_FILES = {
    "README.md": b"# DoorKey",
    "checksums.json": b'{"files": [{"path": "x", "sha": 1}]}',
    "code/restore_and_verify.py": b"raise SystemExit('never run')",
    "fairness/checksums.json": b"[]",
    "fairness/evaluation-256.selection.json": b"{}",
    "fairness/provenance.json": b"not even JSON",
}


@pytest.fixture(scope="module")
def files(doorkey):
    def reserialize(name, **changes):
        rows = map(json.loads, (doorkey.directory / name).read_text().splitlines())
        lines = (json.dumps(row | {"metadata": row["metadata"] | {"note": 1} | changes}) for row in rows)
        return codecs.BOM_UTF8 + "\r\n".join(lines).encode()

    return OTHER_FILES | {
        "fairness/train.jsonl": (doorkey.directory / "train.jsonl").read_bytes(),
        "fairness/evaluation.jsonl": reserialize("evaluation.jsonl", split="evaluation"),
        "fairness/candidates.jsonl": reserialize("candidates.jsonl", split="candidate"),
    }


@pytest.fixture
def root(files, tmp_path):
    for name, content in files.items():
        (path := tmp_path / "minigrid" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return tmp_path / "minigrid"


def test_download_loads_evaluates_and_verifies_unmodified(root, files, doorkey, cli, tmp_path):
    assert fairgrid.load_suite(root) == fairgrid.load_suite(root / "fairness") == doorkey
    assert len(fairgrid.load_dataset(root, split="validation", cache_dir=tmp_path / "rows")) == 256
    assert cli("eval", root, "--policy", "oracle", "-n", 2, "--out", tmp_path / "run").exit_code == 0
    result = cli("verify", root, "--workers", 1)
    assert result.exit_code == 0 and "checksums\n" not in result.stdout
    assert f"not checked, as their formats are not known: {', '.join(OTHER_FILES)}\n" in result.stdout
    assert read_directory_files(root) == files
    shutil.rmtree(root)
    assert cli("report", tmp_path / "run").exit_code == 0


def test_candidates_in_another_format_are_reported_and_corrupt_ones_fail(root, cli):
    path = root / "fairness/candidates.jsonl"
    path.write_bytes(path.read_bytes().replace(b'"seed": 387', b'"seed": 388'))
    assert "candidates.jsonl:1: seed is 388, but" in cli("verify", root).stderr
    path.write_text('{"id": 1}')
    report = json.loads(cli("verify", root, "--json", "--workers", 1).stdout)
    assert report["ok"] and "fairness/candidates.jsonl" in report["unchecked"]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (set_cell, "5: task_id is .* but the state hashes to"),
        (set_metadata("image_sha256", "0" * 64), "5: image_sha256 is 0+, but"),
        (set_metadata("shortest_length", 3), "5: shortest_length is 3, but"),
        (set_metadata("seed", 9999), "5: seed is 9999, but"),
        (set_metadata("split", "train"), "5: the row is marked train"),
        (lambda rows: rows[4]["metadata"].pop("protocol"), "5: metadata: Expected `str`"),
        (lambda rows: rows[4]["initial_state"].pop("grid"), "5: task_id is"),
        (lambda rows: rows[0].pop("metadata"), "1: .*missing required field `metadata`"),
        (lambda rows: rows.pop(4), "5: task .* is missing"),
        (lambda rows: rows.insert(5, rows[4]), "6: task .* is repeated from line 5"),
    ],
)
def test_corrupt_row_is_reported(root, doorkey, cli, corrupt, message):
    (root / "fairness/candidates.jsonl").unlink()
    rewrite_rows(
        shutil.copy(doorkey.directory / "evaluation.jsonl", root / "fairness/evaluation.jsonl"), corrupt
    )
    with pytest.raises(InputError, match=f"evaluation.jsonl:{message}"):
        fairgrid.load_suite(root)
    result = cli("verify", root)
    assert result.exit_code == 1 and re.search(f"evaluation.jsonl:{message}", result.stderr)


def test_validation_task_in_training_and_a_missing_split_fail(root, doorkey, cli):
    leaked = doorkey["validation"].lines[-1].replace(b'"validation"', b'"train"')
    (root / "fairness/train.jsonl").write_bytes(b"\n".join([*doorkey["train"].lines, leaked]))
    (root / "fairness/evaluation.jsonl").unlink()
    problems = cli("verify", root).stderr
    assert re.search(r"train.jsonl:2887: task \w+ is not one of", problems)
    assert "evaluation.jsonl: No such file" in problems


def test_hub_revision_and_its_download_verify(files, doorkey, cli, tmp_path):
    with MockHubServer() as hub:
        good = hub.commit(REPO, files)
        bad = hub.commit(REPO, {"fairness/train.jsonl": files["fairness/train.jsonl"].partition(b"\n")[2]})
        other = hub.commit("some/thing", OTHER_FILES)
        user = SubprocessRunner(tmp_path, hub.url)
        result = user.fairgrid("verify", REPO, "--revision", good, "--workers", 1)
        assert ", ".join(OTHER_FILES) in result.stdout and not list(tmp_path.rglob("*.py"))
        assert "train.jsonl:1: task" in user.fairgrid("audit", REPO, "--revision", bad, status=2).stderr
        assert (
            "nor DoorKey rows" in user.fairgrid("audit", "some/thing", "--revision", other, status=2).stderr
        )
        directory = user.download(REPO, good, "--local-dir", tmp_path / "download")
        hub.is_down = True
        user.fairgrid("eval", REPO, "--revision", good, "--policy", "oracle", "-n", 1, "--out", "run")
        hub.shutdown()
    assert cli("report", tmp_path / "run").exit_code == 0

    assert fairgrid.load_suite(directory, revision=good) == doorkey
    with pytest.raises(CheckError, match="was downloaded from"):
        fairgrid.load_suite(directory, revision=bad)
    shutil.rmtree(directory / ".cache/huggingface/trees", ignore_errors=True)  # as older clients leave it
    assert "does not show completeness" in cli("verify", directory, "--revision", good, "--workers", 1).stdout
    (directory / "README.md").write_text("edited")
    with pytest.raises(CheckError, match=r"README\.md: content differs from commit"):
        fairgrid.load_suite(directory, revision=good)
