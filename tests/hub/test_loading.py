import hashlib
import json
import pickle
import shutil

import datasets
import pytest

import fairgrid
from fairgrid.errors import InputError
from fairgrid.hub.arrow import build_task_table, get_row_schema, make_png_cell
from fairgrid.hub.image import StateImage, image_cell
from fairgrid.suite.shipped import list_shipped_suites
from fairgrid.suite.tasks import compute_task_id


@pytest.fixture(autouse=True)
def use_temporary_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.getbasetemp() / "datasets")


@pytest.fixture
def rows():
    return fairgrid.load_dataset("doorkey-8x8", split="validation[:12]")


def assert_exact_images(rows, count):
    hashes = [
        (hashlib.sha256(row["image"].tobytes()).hexdigest(), row["metadata"]["image_sha256"]) for row in rows
    ]
    assert len(hashes) == count
    assert all(actual == recorded for actual, recorded in hashes)


def test_first_row_has_the_published_values():
    splits = fairgrid.load_dataset()
    assert splits.num_rows == {"train": 2886, "validation": 256}
    row = splits["train"][0]
    image, state, metadata = row.pop("image"), row.pop("initial_state"), row.pop("metadata")
    assert (image.size, image.mode, metadata["seed"]) == ((448, 448), "RGB", 387)
    assert hashlib.sha256(image.tobytes()).hexdigest().startswith("035cd972c29623c4")
    env = fairgrid.restore_native(state).unwrapped
    assert env.grid.get(*row.pop("key_position")).type == "key"
    assert row == {
        "mission": "use the key to open the door and then get to the goal",
        "agent_position": [1, 3],
        "agent_direction": "south",
        "door_position": [metadata["wall_position"], 2],
        "door_state": "locked",
        "goal_position": [6, 6],
        "holding": None,
    }


@pytest.mark.parametrize("name", list_shipped_suites())
def test_arrow_round_trips_every_shipped_suite(name):
    suite = fairgrid.load_suite(name)
    world, split = suite.world, suite["validation"] or suite["train"]
    tasks = split[:: 1 + len(split) // 10]
    rows = build_task_table(world, tasks, image_cell, get_row_schema(world)).to_pylist()
    for row, task in zip(rows, tasks, strict=True):
        assert compute_task_id(world, row["initial_state"]) == task.task_id
        assert row["metadata"] == task.metadata
        assert row.items() >= world.columns.get_features(task.initial_state).items()
        for cell in (row["image"], make_png_cell(world, task.initial_state)):
            pixels = StateImage().decode_example(cell).tobytes()
            assert hashlib.sha256(pixels).hexdigest() == task.metadata["image_sha256"]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", ["doorkey", "boxes", "courier"])
def test_rows_are_the_tasks(small_suites, name, streaming):
    suite = small_suites[name]
    for split, rows in fairgrid.load_dataset(suite.directory, streaming=streaming).items():
        assert isinstance(rows, datasets.IterableDataset if streaming else datasets.Dataset)
        assert [compute_task_id(suite.world, row["initial_state"]) for row in rows] == suite[split].task_ids
        assert_exact_images(rows, len(suite[split]))


OPERATIONS = {
    "select": lambda rows: rows.select(range(11, -1, -1)),
    "filter": lambda rows: rows.filter(lambda row: row["image"].width == 448),
    "map": lambda rows: rows.map(lambda row: {"length": row["metadata"]["shortest_length"]}),
    "map that returns images": lambda rows: rows.map(lambda row: {"image": row["image"].copy()}),
    "map in processes": lambda rows: rows.map(
        lambda batch: {"n": batch["mission"]}, batched=True, num_proc=2
    ),
    "shuffle": lambda rows: rows.shuffle(0).flatten_indices(),
    "numpy": lambda rows: rows.with_format("numpy"),
    "pickle": lambda rows: pickle.loads(pickle.dumps(rows)),
    "concatenate": lambda rows: datasets.concatenate_datasets([rows.take(5), rows.skip(5)]),
    "iterable": lambda rows: rows.to_iterable_dataset(3).shuffle(0).map(lambda row: {"n": 1}),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_dataset_operation_preserves_images(rows, operation):
    assert_exact_images(OPERATIONS[operation](rows), 12)


def test_stream_is_sharded_and_pickles():
    stream = fairgrid.load_dataset(split="train", streaming=True)
    assert stream.num_shards == 12
    assert_exact_images(pickle.loads(pickle.dumps(stream)).shuffle(0, buffer_size=4).take(6), 6)


def test_lazy_column_holds_no_pixels_and_a_plain_one_opens_without_fairgrid(rows, small_suites, user):
    assert rows.data["image"][0]["bytes"].as_py().startswith(b"fairgrid-state-1\n")
    fairgrid.load_dataset(small_suites["doorkey"], split="validation", lazy=False).save_to_disk(
        user.home / "saved"
    )
    program = (
        "import sys, datasets; sys.modules['fairgrid'] = None; print(datasets.load_from_disk('saved')[0])"
    )
    assert "size=448x448" in user.python("-c", program).stdout


def test_cache_is_invalidated_when_files_change(small_suites, tmp_path):
    directory = shutil.copytree(small_suites["doorkey"].directory, tmp_path / "suite")
    assert len(fairgrid.load_dataset(directory, split="validation")) == 8
    path = directory / "evaluation.jsonl"
    path.write_bytes(
        path.read_bytes().replace(b'"agent_dir":', b'"agent_dir":1', 1).replace(b":10,", b":1,", 1)
    )
    with pytest.raises(InputError, match=r"evaluation\.jsonl:1"):
        fairgrid.load_dataset(directory, split="validation")
    shutil.copytree(small_suites["courier"].directory, directory, dirs_exist_ok=True)
    assert len(fairgrid.load_dataset(directory, split="validation")) == 4


def test_reserialized_file_gives_the_same_rows(small_suites, tmp_path):
    directory = shutil.copytree(small_suites["courier"].directory, tmp_path / "suite")
    path = directory / "evaluation.jsonl"
    tasks = [json.loads(line) for line in path.read_bytes().splitlines()]
    lines = [
        json.dumps({"metadata": task["metadata"] | {"note": 1}, "initial_state": task["initial_state"]})
        for task in tasks
    ]
    path.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    rows = fairgrid.load_dataset(directory, split="validation").select_columns(["initial_state", "metadata"])
    assert rows.to_list() == tasks


@pytest.mark.parametrize("streaming", [False, True])
def test_unknown_split_is_rejected(streaming):
    with pytest.raises(InputError, match=r"'test'.*validation"):
        fairgrid.load_dataset(split="test", streaming=streaming)
