import os
import resource
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

import custom_worlds
import fairgrid
from fairgrid.errors import InputError, MissingDependencyError
from fairgrid.suite import build, generate, journal
from fairgrid.suite.build import reselect_suite
from fairgrid.suite.manifest import STAGING_DIRECTORY

BUILD = [sys.executable, "-m", "fairgrid", "build", "--out"]


def read_data_files(directory):
    """Read the files of a suite, except the two that depend on package versions."""
    files = {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}
    assert files.pop("provenance.json") and files.pop("checksums.json")
    return files


def test_killed_build_resumes_to_the_shipped_bytes(doorkey, tmp_path):
    out = tmp_path / "release"
    first = subprocess.Popen(
        [*BUILD, out, "--workers", "3"], env=os.environ | {"PYTHONHASHSEED": "1"}, start_new_session=True
    )
    wal_path = out / STAGING_DIRECTORY / "seeds.sqlite-wal"
    while not wal_path.exists() or wal_path.stat().st_size < 1_000_000:  # well into solving
        assert first.poll() is None
        time.sleep(0.01)
    first.kill()
    first.wait()
    with pytest.raises(InputError, match="not a finished suite"):
        fairgrid.load_suite(out)
    with pytest.raises(InputError, match="unfinished build with other inputs"):
        fairgrid.build_suite(out, seeds=range(10))
    with sqlite3.connect(wal_path.with_name("seeds.sqlite")) as database:
        assert 0 < database.execute("SELECT count(*) FROM solved").fetchone()[0] < 3343
    database.close()

    subprocess.run([*BUILD, out, "--workers", "1"], env=os.environ | {"PYTHONHASHSEED": "2"}, check=True)
    assert read_data_files(out) == read_data_files(doorkey.directory)
    assert not (out / STAGING_DIRECTORY).exists()


def test_resuming_repeats_no_finished_work(tmp_path, monkeypatch):
    processed_seeds, process_seed = [], generate._process_seed

    def interrupt_once(source, seed, *rest):
        if len(processed_seeds) == 200:
            processed_seeds.append("stop")
            raise KeyboardInterrupt
        processed_seeds.append(seed)
        return process_seed(source, seed, *rest)

    arguments = {"env": custom_worlds.RareBox, "seeds": range(400), "workers": 1}
    expected = fairgrid.build_suite(tmp_path / "whole", **arguments)
    monkeypatch.setattr(generate, "_process_seed", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        fairgrid.build_suite(tmp_path / "resumed", **arguments)
    assert fairgrid.build_suite(tmp_path / "resumed", **arguments) == expected
    assert len(processed_seeds) <= len(expected.candidates) + 64 + 1  # at most one chunk again


@pytest.mark.parametrize(("module", "function"), [(build, "make_source"), (generate, "_generate_state")])
def test_failure_before_any_result_leaves_no_files(tmp_path, monkeypatch, module, function):
    def raise_missing_dependency(*arguments):
        raise MissingDependencyError("labmaze is not installed")

    monkeypatch.setattr(module, function, raise_missing_dependency)
    for output_directory in (tmp_path / "parent" / "suite", tmp_path):
        with pytest.raises(MissingDependencyError, match="labmaze"):
            fairgrid.build_suite(output_directory, seeds=range(4), workers=1)
        assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"holdout": "scene"}, "holdout must be one of 'state', 'layout', got 'scene'"),
        ({"validation": -1}, "validation must be an integer >= 0, got -1"),
        ({"max_steps": 0}, "max_steps must be an integer >= 1, got 0"),
        ({"workers": 1.5}, "workers must be an integer >= 1, got 1.5"),
        ({"success": "won"}, "success must be one of .* got 'won'"),
        ({"seeds": range(0, 9, 2)}, r"seeds must be .* got range\(0, 9, 2\)"),
        ({"keep_out": ["doorkey-8x8"]}, r"keep_out must be .* got \['doorkey-8x8'\]"),
    ],
)
def test_invalid_argument_is_reported_with_its_value(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        fairgrid.build_suite(tmp_path, **options)


def test_selecting_again_gives_the_same_bytes(doorkey, tmp_path, cli):
    assert cli("select", "--out", tmp_path / "again").exit_code == 0
    assert read_data_files(tmp_path / "again") == read_data_files(doorkey.directory)


def test_selecting_again_equals_building_with_that_split(small_suite, tmp_path):
    built = fairgrid.build_suite(tmp_path / "a", seeds=range(150), validation=9, holdout="layout", workers=1)
    assert read_data_files(
        reselect_suite(small_suite, tmp_path / "b", 9, "layout").directory
    ) == read_data_files(built.directory)


def test_compression_changes_no_row(small_suite, tmp_path):
    compressed = fairgrid.build_suite(
        tmp_path / "s", seeds=range(150), validation=20, compress=True, workers=1
    )
    assert (compressed.directory / "train.jsonl.gz").exists()
    assert compressed.digest == small_suite.digest and compressed["train"].lines == small_suite["train"].lines


def test_build_never_overwrites_other_files_or_another_suite(suite_directory, tmp_path):
    before = read_data_files(suite_directory)
    for other in ({"seeds": range(99)}, {"seeds": range(150), "validation": 5}):
        with pytest.raises(InputError, match="another suite"):
            fairgrid.build_suite(suite_directory, workers=1, **other)
    fairgrid.build_suite(suite_directory, seeds=range(150), validation=20, workers=1)
    assert read_data_files(suite_directory) == before

    (notes := tmp_path / "mine" / "train.jsonl").parent.mkdir()
    notes.write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        fairgrid.build_suite(notes.parent)
    assert list(notes.parent.iterdir()) == [notes] and notes.read_text() == "mine"


@pytest.mark.parametrize("max_file_size", [30_000, 150_000])
def test_build_fails_cleanly_on_a_full_disk_and_resumes(small_suite, tmp_path, max_file_size):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))

    command = [*BUILD, tmp_path / "s", "--seeds", "0:150", "--validation", "20"]
    failed = subprocess.run(command, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert failed.returncode == 2 and "error: " in failed.stderr and "Traceback" not in failed.stderr
    assert not (tmp_path / "s" / "checksums.json").exists()
    subprocess.run(command, check=True)
    assert read_data_files(tmp_path / "s") == read_data_files(small_suite.directory)


def test_dask_cluster_gives_the_same_bytes_though_a_worker_is_killed(tmp_path):
    from distributed import Client, LocalCluster

    arguments = {"env": f"{custom_worlds.__file__}:BoxedKey", "seeds": range(1200)}
    expected = fairgrid.build_suite(tmp_path / "local", **arguments)
    cluster = LocalCluster(n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        finished, killed = threading.Event(), []

        def kill_a_busy_worker():
            pids = client.run(os.getpid)
            while not killed and not finished.wait(0.01):
                if busy := [worker for worker, tasks in client.processing().items() if tasks]:
                    os.kill(pids[busy[0]], signal.SIGKILL)
                    killed.append(busy[0])

        killer = threading.Thread(target=kill_a_busy_worker)
        killer.start()
        try:
            fairgrid.build_suite(tmp_path / "cluster", scheduler=cluster.scheduler_address, **arguments)
        finally:
            finished.set()
            killer.join()
    assert killed
    assert read_data_files(tmp_path / "cluster") == read_data_files(expected.directory)


SPAWNING_SCRIPT = """
import sys
import fairgrid
from minigrid.envs import DoorKeyEnv

class Mine(DoorKeyEnv):
    pass

print(len(fairgrid.build_suite(sys.argv[1], Mine, seeds=range(40), workers=2).candidates))
"""


def test_script_needs_no_main_guard_where_workers_are_spawned(tmp_path):
    (script := tmp_path / "script.py").write_text(SPAWNING_SCRIPT)
    result = subprocess.run([sys.executable, script, tmp_path / "s"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "40\n"), result.stderr


def test_journal_of_another_code_version_is_discarded(tmp_path, monkeypatch):
    for code, row_count in [("aaaaaaa", 0), ("aaaaaaa", 1), ("bbbbbbb", 0)]:
        monkeypatch.setattr(journal, "compute_code_digest", lambda code=code: code)
        with closing(journal.Journal(tmp_path / "seeds.sqlite", "job")) as opened:
            assert len(opened.read_seeds(range(9))) == row_count
            opened.add_seeds([(row_count, b"digest")])


def test_rebuild_keeps_edited_files(suite_directory):
    (suite_directory / "train.jsonl").write_text("mine")
    with pytest.raises(InputError, match="was modified after the build"):
        fairgrid.build_suite(suite_directory, seeds=range(150), validation=20, workers=1)
    assert (suite_directory / "train.jsonl").read_text() == "mine"
