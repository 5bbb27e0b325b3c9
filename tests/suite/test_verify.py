"""Corruption is detected and located even if the checksums were regenerated afterwards."""

import codecs
import json
import random
import re

import pytest

import fairgrid
from fairgrid.errors import InputError
from fairgrid.suite.checksums import write_checksums
from fairgrid.suite.tasks import compute_similarity_id, compute_task_id
from fairgrid.suite.verify import verify_suite

ROW_FILES = ["train.jsonl", "evaluation.jsonl", "candidates.jsonl"]
SOLUTIONS = "reference-solutions.audit-only.json"


def rewrite_rows(path, change):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    change(rows)
    path.write_text("".join(json.dumps(row, sort_keys=True, separators=(",", ":")) + "\n" for row in rows))


def rehash_and_verify(suite_directory, **options):
    write_checksums(
        suite_directory, [path.name for path in suite_directory.iterdir() if path.name != "checksums.json"]
    )
    return "\n".join(verify_suite(suite_directory, workers=1, **options).problems)


def edit_task_rows(suite_directory, task_id, change):
    for name in ROW_FILES:
        rewrite_rows(
            suite_directory / name,
            lambda rows: [change(row) for row in rows if row["metadata"]["task_id"] == task_id],
        )


def test_valid_suite_passes_every_check(suite_directory):
    result = verify_suite(suite_directory, bfs=True, native=True)
    assert result.problems == [] and result.counts["validation"] == 20


def set_cell(rows):
    rows[4]["initial_state"]["grid"][6][1] = [9, 0, 0]


def set_metadata(key, value):
    return lambda rows: rows[4]["metadata"].update({key: value})


@pytest.mark.parametrize("name", ROW_FILES)
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (set_cell, "5: task_id is .* but the state hashes to"),
        (set_metadata("task_id", "0" * 64), "5: task_id is 0+, but"),
        (set_metadata("split_group_id", "0" * 64), "5: split_group_id is 0+, but"),
        (set_metadata("image_sha256", "0" * 64), "5: image_sha256 is 0+, but"),
        (set_metadata("shortest_length", 3), "5: shortest_length is 3, but"),
        (set_metadata("door_position", 7), "5: door_position is 7, but"),
        (set_metadata("protocol", "other"), "5: protocol is other, but"),
        (set_metadata("seed", 9999), "5: seed "),
        (set_metadata("seed", "7"), "5: metadata: Expected `int`"),
        (lambda rows: rows[4].pop("metadata"), "5: .*missing required field `metadata`"),
        (lambda rows: rows.pop(4), "5: task .* is missing"),
        (lambda rows: rows.insert(5, rows[4]), "6: task .* is repeated from line 5"),
        (lambda rows: rows.insert(4, rows.pop(9)), "6: task .* is out of order"),
    ],
)
def test_corrupt_row_is_reported(suite_directory, name, corrupt, message):
    rewrite_rows(suite_directory / name, corrupt)
    assert re.search(f"{name}:{message}", rehash_and_verify(suite_directory))
    with pytest.raises(InputError, match=name):
        suite = fairgrid.load_suite(suite_directory)
        suite["train"], suite["validation"], suite.candidates


def test_relabelled_task_moved_into_training_is_detected(suite_directory, small_suite):
    task = small_suite["validation"][2]
    edit_task_rows(suite_directory, task.task_id, lambda row: row["metadata"].update(split="train"))
    moved = []
    rewrite_rows(suite_directory / "evaluation.jsonl", lambda rows: moved.append(rows.pop(2)))
    rewrite_rows(
        suite_directory / "train.jsonl",
        lambda rows: (rows.extend(moved), rows.sort(key=lambda r: r["metadata"]["task_id"])),
    )
    problems = rehash_and_verify(suite_directory)
    assert re.search(r"train.jsonl:\d+: task .* is in the wrong split", problems)
    assert re.search(r"evaluation.jsonl:3: task .* is missing", problems)


def test_task_dropped_from_every_file_is_detected(suite_directory, small_suite):
    removed_id = small_suite["train"][7].task_id
    for name in ROW_FILES:
        rewrite_rows(
            suite_directory / name,
            lambda rows: [rows.remove(row) for row in rows if row["metadata"]["task_id"] == removed_id],
        )
    assert re.search(
        rf"candidates.jsonl:\d+: task {removed_id[:12]} is missing", rehash_and_verify(suite_directory)
    )


def test_changed_cell_with_fresh_identities_fails_on_its_pixels(suite_directory, small_suite):
    def change_cell(rows):
        set_cell(rows)
        state, metadata = rows[4].values()
        solutions = json.loads((suite_directory / SOLUTIONS).read_text())
        solutions[compute_task_id(small_suite.world, state)] = solutions.pop(metadata["task_id"])
        (suite_directory / SOLUTIONS).write_text(json.dumps(solutions))
        metadata["task_id"] = compute_task_id(small_suite.world, state)
        metadata["split_group_id"] = compute_similarity_id(small_suite.world, state, "group")

    rewrite_rows(suite_directory / "candidates.jsonl", change_cell)
    for native in (False, True):
        assert "candidates.jsonl:5: image_sha256" in rehash_and_verify(suite_directory, native=native)


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda steps: [0, 1, *steps], "but search finds"), (lambda steps: [*steps[:-1], 0], "do not win")],
)
def test_bfs_finds_a_long_or_losing_solution(suite_directory, small_suite, change, message):
    task_id = small_suite.candidates[4].task_id
    solutions = json.loads((suite_directory / SOLUTIONS).read_text())
    solutions[task_id] = change(solutions[task_id])
    (suite_directory / SOLUTIONS).write_text(json.dumps(solutions))
    edit_task_rows(
        suite_directory, task_id, lambda row: row["metadata"].update(shortest_length=len(solutions[task_id]))
    )
    assert re.search(f"candidates.jsonl:5: .*{message}", rehash_and_verify(suite_directory, bfs=True))


def test_each_missing_file_is_reported(suite_directory):
    for path in sorted(suite_directory.iterdir()):
        content = path.read_bytes()
        path.unlink()
        if path.name == "checksums.json":
            assert "checksums.json" in verify_suite(suite_directory, workers=1).problems[0]
        else:
            assert f"{path}: No such file" in rehash_and_verify(suite_directory)
        path.write_bytes(content)


def test_changed_selection_record_is_detected(suite_directory):
    path = suite_directory / "evaluation-20.selection.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"boundaries": [1, 2, 3]}))
    assert "`boundaries` does not match" in rehash_and_verify(suite_directory)


def reorder_keys(text):
    rows = [json.loads(line) for line in text.splitlines()]
    flipped = [{key: dict(reversed(row[key].items())) for key in reversed(row)} for row in rows]
    return "\n".join(
        json.dumps(row | {"metadata": row["metadata"] | {"note": "mine"}}) for row in flipped
    ).encode()


@pytest.mark.parametrize(
    "reserialize",
    [
        lambda text: codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\n \n"),
        reorder_keys,
    ],
)
def test_reserialized_files_read_the_same_but_fail_their_checksums(suite_directory, small_suite, reserialize):
    for name in ROW_FILES:
        (suite_directory / name).write_bytes(reserialize((suite_directory / name).read_bytes()))
    suite = fairgrid.load_suite(suite_directory)
    assert suite == small_suite and list(suite["train"].states) == list(small_suite["train"].states)
    problems = verify_suite(suite_directory, workers=1).problems
    assert len(problems) == 3 and all("SHA-256 is" in problem for problem in problems)
    assert rehash_and_verify(suite_directory) == ""


def test_no_corruption_passes_or_ends_in_a_traceback(suite_directory):
    rng, paths = random.Random(0), sorted(suite_directory.iterdir())
    for _ in range(60):
        path = rng.choice(paths)
        content = path.read_bytes()
        offset = rng.randrange(len(content) - 2)
        garbage = rng.choice([b"", b"\xff", b"-1", b"null", b"[" * 5000, b'"', b"9" * 30, b"\0"])
        path.write_bytes(content[:offset] + garbage + content[offset + rng.choice([1, 1, 3, 10**7]) :])
        assert verify_suite(suite_directory, workers=1).problems or json.loads(
            path.read_bytes()
        ) == json.loads(content)
        path.write_bytes(content)


def test_overlong_line_is_rejected(suite_directory):
    (suite_directory / "train.jsonl").write_bytes(b" " * 17 * 2**20)
    with pytest.raises(InputError, match=r"train.jsonl:1: the line is longer than the limit"):
        fairgrid.load_suite(suite_directory)["train"]


def test_later_format_asks_for_an_upgrade(suite_directory):
    (suite_directory / "suite.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="upgrade fairgrid"):
        fairgrid.load_suite(suite_directory)
