"""Lazy images become exact PNGs when rows are saved, converted, cast or joined."""

import hashlib
import io
import pickle
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import fairgrid
from fairgrid.hub.image import StateImage, image_cell

STORED = Path(__file__).with_name("lazy-rows-1")
USER_IMAGE = Image.new("RGB", (3, 2), "teal")
STOCK = """
import hashlib, sys
sys.modules["fairgrid"] = None
import datasets
datasets.config.USE_PARQUET_EXPORT = False
for rows in {}:
    assert type(rows.features["image"]) is datasets.Image and len(rows) == 6
    for row in rows:
        assert hashlib.sha256(row["image"].tobytes()).hexdigest() == row["metadata"]["image_sha256"]
"""


@pytest.fixture(autouse=True)
def use_temporary_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.getbasetemp() / "datasets")


@pytest.fixture
def rows():
    rows = fairgrid.load_dataset(split="validation").shuffle(0).select(range(6))
    return rows.map(lambda row: {"n": 1})


@pytest.fixture
def hashes(rows):
    return [metadata["image_sha256"] for metadata in rows["metadata"]]


def hash_png_cells(cells):
    images = [Image.open(io.BytesIO(cell["bytes"]), formats=["PNG"]) for cell in cells]
    return [hashlib.sha256(image.tobytes()).hexdigest() for image in images]


def read_stored_cells(rows, column="image"):
    batches = rows.with_format("arrow").iter(100)
    return [cell for table in batches for cell in table[column].to_pylist()]


RAW = datasets.Image(decode=False)
CONVERSIONS = {
    "to_pandas": lambda rows: rows.to_pandas()["image"],
    "to_pandas in batches": lambda rows: [cell for part in rows.to_pandas(4, True) for cell in part["image"]],
    "to_list": lambda rows: [row["image"] for row in rows.to_list()],
    "to_dict": lambda rows: rows.to_dict()["image"],
    "undecoded": lambda rows: [row["image"] for row in rows.cast_column("image", RAW)],
    "mode": lambda rows: read_stored_cells(
        rows.cast_column(column="image", feature=datasets.Image(mode="RGB"))
    ),
    "cast": lambda rows: read_stored_cells(rows.cast(datasets.Features(rows.features | {"image": RAW}))),
    "map": lambda rows: read_stored_cells(
        rows.map(features=datasets.Features(rows.features | {"image": RAW}))
    ),
    "renamed": lambda rows: rows.rename_column("image", "frame").to_dict()["frame"],
    "nested": lambda rows: [cell for batch in rows.batch(4).to_dict()["image"] for cell in batch],
    "formatted": lambda rows: rows.with_format("numpy").to_pandas()["image"],
    "splits": lambda rows: read_stored_cells(datasets.DatasetDict(a=rows).cast_column("image", RAW)["a"]),
    "interleave": lambda rows: read_stored_cells(datasets.interleave_datasets([rows, rows]))[::2],
    "stream cast": lambda rows: [
        row["image"] for row in rows.to_iterable_dataset().cast_column("image", RAW)
    ],
    "stream undecoded": lambda rows: [row["image"] for row in rows.to_iterable_dataset().decode(False)],
    "stream join": lambda rows: read_stored_cells(
        datasets.concatenate_datasets([rows.to_iterable_dataset()])
    ),
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_conversion_materializes_exact_pngs(rows, hashes, conversion):
    assert hash_png_cells(CONVERSIONS[conversion](rows)) == hashes
    assert all(len(cell["bytes"]) < 1500 for cell in read_stored_cells(rows))  # the rows themselves stay lazy


@pytest.mark.parametrize("order", [1, -1])
def test_lazy_column_concatenates_with_user_images(rows, hashes, order):
    user_dataset = datasets.Dataset.from_dict(
        {"image": [USER_IMAGE]}, datasets.Features(image=datasets.Image())
    )
    joined = datasets.concatenate_datasets([user_dataset, rows.select_columns("image")][::order])
    expected = [[hashlib.sha256(USER_IMAGE.tobytes()).hexdigest()], hashes][::order]
    assert hash_png_cells(read_stored_cells(joined)) == expected[0] + expected[1]


def test_other_changes_keep_images_lazy_and_a_cast_keeps_the_format(rows):
    assert type(rows.cast_column("n", datasets.Value("int8")).features["image"]) is StateImage
    grey = rows.with_format("numpy", ["image"]).cast_column("image", datasets.Image(mode="L"))
    assert {name: array.shape for name, array in grey[:2].items()} == {"image": (2, 448, 448)}


@pytest.mark.skipif(not hasattr(datasets.Dataset, "__arrow_c_stream__"), reason="needs a later datasets")
@pytest.mark.parametrize("streaming", [False, True])
def test_conversions_of_loaded_rows_contain_pngs(streaming, doorkey, tmp_path):
    dataset = fairgrid.load_dataset(split="validation", streaming=streaming).take(3)
    expected = [task.metadata["image_sha256"] for task in doorkey["validation"][:3]]
    dataset.to_parquet(tmp_path / "rows.parquet")
    assert hash_png_cells(pq.read_table(tmp_path / "rows.parquet")["image"].to_pylist()) == expected
    assert b"StateImage" not in pq.read_schema(tmp_path / "rows.parquet").serialize().to_pybytes()
    assert hash_png_cells(pa.table(dataset)["image"].to_pylist()) == expected
    assert hash_png_cells(dataset.to_pandas()["image"]) == expected
    assert hash_png_cells(row["image"] for row in dataset.to_list()) == expected


def test_import_wraps_nothing_and_wrappers_leave_other_datasets_intact(user, rows):
    (user.home / "rows.pickle").write_bytes(pickle.dumps(rows))
    program = """
import copy, pathlib, pickle
import datasets
from datasets.fingerprint import Hasher

def list_attributes():
    owners = [datasets.combine, datasets.Dataset, datasets.IterableDataset, datasets.DatasetDict]
    return [dict(vars(owner)) for owner in owners]

def hash_methods():
    assert pickle.loads(pickle.dumps(other.to_dict))() == copy.deepcopy(other.to_dict)() == {"x": [1]}
    return [Hasher.hash(method) for method in (other.to_dict, other.map, datasets.Dataset.to_list)]

other = datasets.Dataset.from_dict({"x": [1]})
expected_hashes, expected_attributes = hash_methods(), list_attributes()
import fairgrid
fairgrid.load_dataset(split="validation", streaming=True, lazy=False)
assert list_attributes() == expected_attributes

lazy = pickle.loads(pathlib.Path("rows.pickle").read_bytes())
assert lazy.to_list()[0]["image"]["bytes"].startswith(b"\\x89PNG")
assert hash_methods() == expected_hashes
"""
    user.python("-c", program)


def test_user_lazy_column_and_empty_dataset_materialize(doorkey, tmp_path):
    task = doorkey["validation"][0]
    cells = [image_cell(doorkey.world, task.initial_state), None]
    user_dataset = datasets.Dataset.from_dict({"image": cells}, datasets.Features(image=StateImage()))
    rendered, null_cell = user_dataset.to_dict()["image"]
    assert (hash_png_cells([rendered]), null_cell) == ([task.metadata["image_sha256"]], None)
    user_dataset.select([]).to_parquet(tmp_path / "none.parquet")
    assert b"StateImage" not in pq.read_schema(tmp_path / "none.parquet").metadata[b"huggingface"]


def test_saved_and_pushed_rows_open_with_stock_datasets(rows, user):
    rows.save_to_disk(user.home / "saved")
    datasets.DatasetDict(train=rows).save_to_disk(user.home / "splits")
    rows.to_parquet(user.home / "rows.parquet")
    stream = rows.to_iterable_dataset()
    (stream if hasattr(stream, "to_parquet") else rows).to_parquet(user.home / "stream.parquet")  # from 4.0
    push = """
import datasets, fairgrid
rows = fairgrid.load_dataset(split="validation").take(6)
rows.push_to_hub("someone/rows")
datasets.DatasetDict(train=rows).push_to_hub("someone/splits")
"""
    user.python("-c", push)
    loaded = """[
    datasets.load_from_disk("saved"), datasets.load_from_disk("splits")["train"],
    *map(datasets.Dataset.from_parquet, ["rows.parquet", "stream.parquet"]),
    datasets.load_dataset("someone/rows", split="validation"),
    datasets.load_dataset("someone/splits", split="train"),
]"""
    user.python("-c", STOCK.format(loaded))


def test_lazy_rows_that_version_0_1_saved_still_open(user):
    shutil.copytree(STORED, user.home / "old")
    program = """
import datasets, fairgrid, hashlib
for rows in datasets.load_from_disk("old/saved"), datasets.Dataset.from_parquet("old/rows.parquet"):
    actual = [hashlib.sha256(row["image"].tobytes()).hexdigest() for row in rows]
    assert actual == [row["metadata"]["image_sha256"] for row in rows] and len(actual) == 2
    assert rows.to_list()[0]["image"]["bytes"].startswith(b"\\x89PNG")
"""
    user.python("-c", program)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("del datasets.combine._concatenate_map_style_datasets", "_concatenate_map_style_datasets"),
        ("del datasets.features.features.register_feature", "register_feature"),
        ("datasets.DatasetBuilder._relative_data_dir = lambda *_, **__: 'same'", "ignores the hash"),
    ],
)
def test_change_in_private_parts_of_datasets_is_a_clear_error(user, change, cause):
    program = f"""
import datasets
{change}
import fairgrid
try:
    fairgrid.load_dataset()
except fairgrid.FairgridError as error:
    print(error)
"""
    assert cause in user.python("-c", program).stdout
