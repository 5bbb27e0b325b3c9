import json
import shutil

import pyarrow.parquet as pq
import pytest
from huggingface_hub import DatasetCard

from fairgrid.hub import export as exporting
from fairgrid.suite.checksums import write_checksums
from hub.users import read_directory_files


def test_export_contains_exactly_the_checksummed_files(release_export, checkout):
    files = read_directory_files(release_export)
    assert json.loads(files["checksums.json"]).keys() == files.keys() - {"checksums.json"}
    assert not [name for name in files if "/" not in name and name.endswith(".py")]
    assert "code/__init__.py" not in files
    for directory in ("fairness", "code"):
        assert read_directory_files(release_export / directory) == read_directory_files(checkout / directory)


def test_card_names_what_was_exported(release_export):
    card = DatasetCard.load(release_export / "README.md")
    assert (card.data.license, card.text.strip()) == ("mit", "# A card")
    configs = card.data["configs"]
    assert [(config["config_name"], config.get("default")) for config in configs] == [
        ("doorkey-8x8", True),
        ("boxes", None),
        ("courier", None),
    ]
    tables = {f"data/{name}" for name in read_directory_files(release_export / "data")}
    assert {file["path"] for config in configs for file in config["data_files"]} == tables
    assert len(tables) == 5


def test_one_suite_gets_its_own_card(suite_export):
    card = DatasetCard.load(suite_export / "README.md")
    assert [config["config_name"] for config in card.data["configs"]] == ["my-doors"]
    assert card.data.license is None
    assert "| validation | 8 |" in card.text
    assert "MiniGrid-DoorKey-8x8-v0" in card.text
    assert (suite_export / "preview.png").read_bytes().startswith(b"\x89PNG")


def test_export_over_an_earlier_export_is_reproducible(
    cli, small_suites, suite_export, release_export, tmp_path
):
    output_directory = shutil.copytree(release_export, tmp_path / "out")
    result = cli(
        "export", output_directory, "--suite", small_suites["doorkey"].directory, "--workers", 2, "--json"
    )
    assert json.loads(result.stdout)["configs"]["my-doors"]["validation"] == 8
    assert read_directory_files(output_directory) == read_directory_files(suite_export)
    assert list(tmp_path.iterdir()) == [output_directory]


@pytest.mark.parametrize("name", ["README.md", "notes.txt", ".git/HEAD"])
@pytest.mark.parametrize("over_an_export", [False, True])
def test_export_does_not_overwrite_user_files(
    cli, small_suites, suite_export, tmp_path, name, over_an_export
):
    if over_an_export:
        shutil.copytree(suite_export, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = read_directory_files(tmp_path)
    result = cli("export", tmp_path, "--suite", small_suites["courier"].directory)
    assert (result.exit_code, read_directory_files(tmp_path)) == (2, before)
    assert "choose a new" in result.stderr


def test_full_disk_leaves_the_earlier_export(cli, small_suites, suite_export, tmp_path, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(exporting, "write_checksums", raise_disk_full)
    output_directory = shutil.copytree(suite_export, tmp_path / "out")
    result = cli("export", output_directory, "--suite", small_suites["courier"].directory)
    assert (result.exit_code, result.stderr) == (2, "error: No space left on device\n")
    assert read_directory_files(output_directory) == read_directory_files(suite_export)
    assert list(tmp_path.iterdir()) == [output_directory]


def test_staging_files_of_a_killed_export_are_discarded(cli, small_suites, suite_export, tmp_path):
    (tmp_path / ".out.fairgrid-export/new").mkdir(parents=True)
    (tmp_path / ".out.fairgrid-export/new/half").write_text("")
    assert cli("export", tmp_path / "out", "--suite", small_suites["doorkey"].directory).exit_code == 0
    assert read_directory_files(tmp_path / "out") == read_directory_files(suite_export)
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_corrupt_suite_is_not_exported(cli, small_suites, tmp_path):
    directory = shutil.copytree(small_suites["doorkey"].directory, tmp_path / "suite")
    (directory / "provenance.json").unlink()
    result = cli("export", tmp_path / "out", "--suite", directory)
    assert (result.exit_code, (tmp_path / "out").exists()) == (1, False)
    assert "provenance.json" in result.stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda table, train: train, "has 32 rows"),
        (lambda table, train: train[:8], "row 0: image differs"),
        (
            lambda table, train: table.set_column(0, "image", table["image"].take([0] * 8)),
            "row 1: image differs",
        ),
        (lambda table, train: table.drop_columns("metadata"), "has no column metadata"),
    ],
)
def test_tables_must_hold_the_suites_rows(cli, suite_export, tmp_path, change, cause):
    output_directory = shutil.copytree(suite_export, tmp_path / "out")
    path, train = (output_directory / f"data/my-doors/{split}.parquet" for split in ("validation", "train"))
    pq.write_table(change(pq.read_table(path), pq.read_table(train)), path)
    write_checksums(output_directory, json.loads((output_directory / "checksums.json").read_text()))
    result = cli("verify", output_directory)
    assert result.exit_code == 1 and f"validation.parquet: {cause}" in result.output
