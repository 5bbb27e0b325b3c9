"""After a hosted class or a suite directory changes, no cache or stored output serves the old one."""

import json
import shutil
from pathlib import Path

import pytest

import fairgrid
from fairgrid.adapters.config import parse_adapter_config
from fairgrid.errors import InputError
from fairgrid.evaluation.runs.replay import replay_run

STORED = Path(__file__).parents[2] / "released" / "stored"
ENV = "bonus.py:KeyBonus"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))


def edit_world():
    """Add a cost in a state that the suite's sample episodes do not reach, so that the class still loads."""
    source = Path("bonus.py").read_text()
    cost = "0.01 - 0.5 * (self.grid.get(3, 3) is None)"
    assert source.count("0.01") == 1
    Path("bonus.py").write_text(source.replace("0.01", cost))


def test_load_demonstrations_does_not_return_rows_of_the_old_class():
    def load_rows():
        return fairgrid.load_demonstrations("bonus", "validation", env=ENV, text_only=True, cache_dir="cache")

    original = load_rows()
    assert load_rows().cache_files == original.cache_files
    edit_world()
    assert load_rows().cache_files != original.cache_files


def test_load_demonstrations_raises_the_same_error_as_with_an_empty_cache():
    source = Path("bonus.py").read_text()
    options = {"env": ENV, "text_only": True}
    assert len(fairgrid.load_demonstrations("bonus", "validation", cache_dir="cache", **options))
    # The oracle's search reaches this state, but the suite's sample episodes do not.
    assertion = "assert getattr(self.grid.get(3, 2), 'type', '') != 'key', 'dropped key'"
    Path("bonus.py").write_text(
        source.replace("return observation", f"{assertion}\n        return observation")
    )
    for cache_directory in ("empty-cache", "cache"):
        with pytest.raises(InputError, match="dropped key"):
            fairgrid.load_demonstrations("bonus", "validation", cache_dir=cache_directory, **options)


def test_demos_directory_does_not_mix_versions_of_a_class(cli):
    command = "demos", "demos", "--suite", "bonus", "--env", ENV, "--text-only", "--workers", 1
    assert cli(*command, "--split", "validation").exit_code == 0
    edit_world()
    result = cli(*command)
    assert result.exit_code == 2 and "not of this suite and settings" in result.stderr


def test_run_is_neither_resumed_nor_replayed_with_an_edited_class():
    options = {"policy": "oracle", "env": ENV, "out": "run"}
    fairgrid.run_eval("bonus", tasks=1, **options)
    assert json.loads(Path("run/run.json").read_text())["conditions"]["world_sha256"]
    assert replay_run(Path("run"), env=ENV).summary["episodes"] == 1
    edit_world()
    with pytest.raises(InputError, match="world_sha256"):
        fairgrid.run_eval("bonus", resume=True, **options)
    with pytest.raises(InputError, match="world_sha256"):
        replay_run(Path("run"), env=ENV)


def test_trainer_setting_reloads_an_edited_class():
    options = {"suite": "bonus", "split": "train", "env": ENV}
    original = parse_adapter_config(options).suite
    assert parse_adapter_config(options).suite is original
    edit_world()
    assert parse_adapter_config(options).suite.world.code_sha256 != original.world.code_sha256


def test_trainer_setting_reloads_a_replaced_suite_directory():
    options = {"suite": "empty", "split": "train"}
    parse_adapter_config(options)
    shutil.rmtree("empty")
    Path("bonus").rename("empty")
    assert parse_adapter_config(options).suite.digest == fairgrid.load_suite("empty").digest
