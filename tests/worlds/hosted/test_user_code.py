"""Loading user code from files, packages and modules."""

import subprocess
import sys

import pytest

import fairgrid
from fairgrid.errors import InputError
from fairgrid.user_code import load_object

WORLD = """
import random
import numpy as np
from minigrid.core.grid import Grid
from minigrid.core.mission import MissionSpace
from minigrid.core.world_object import Goal
from minigrid.minigrid_env import MiniGridEnv
from ..sizes import SIDE

ROW = random.randint(1, 6)

class Yard(MiniGridEnv):
    def __init__(self):
        missions = MissionSpace(lambda name: f"find {name}", [[str(n) for n in range(99)]])
        super().__init__(missions, grid_size=SIDE, max_steps=random.randint(50, 999))
        self.max_steps += int(np.random.randint(999))
        self.column = self._rand_int(1, SIDE - 1)

    def _gen_grid(self, width, height):
        self.grid = Grid(width, height)
        self.grid.wall_rect(0, 0, width, height)
        self.put_obj(Goal(), self.column, ROW)
        self.place_agent()
"""


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@pytest.mark.parametrize("packages", [(), ("pkg/__init__.py", "pkg/envs/__init__.py")])
def test_a_world_in_a_package_builds_the_same_however_it_is_named(project, packages):
    write_files(
        project, {"pkg/envs/world.py": WORLD, "pkg/sizes.py": "SIDE = 8"} | dict.fromkeys(packages, "")
    )
    first = fairgrid.build_suite("a", "pkg/envs/world.py:Yard", seeds=range(24), workers=2)
    if not packages:  # one new process is enough to show that the build is deterministic
        assert fairgrid.build_suite("b", "pkg.envs.world:Yard", seeds=range(24), workers=1) == first
        return
    command = ["build", "--env", "pkg.envs.world:Yard", "--seeds", "24", "--workers", "1", "--out", "b"]
    subprocess.run([sys.executable, "-P", "-m", "fairgrid", *command], check=True, capture_output=True)
    assert fairgrid.load_suite("b") == first


def test_modules_with_equal_names_and_edited_modules_are_reloaded(project):
    for directory in "ab":
        write_files(
            project,
            {f"{directory}/mine.py": "from beside import X", f"{directory}/beside.py": f"X = {directory!r}"},
        )
    assert [load_object(f"{directory}/mine.py:X").value for directory in "aba"] == ["a", "b", "a"]
    write_files(project, {"a/beside.py": "X = 'c'"})
    assert load_object("a/mine.py:X").value == "c"


@pytest.mark.parametrize("name", ["random.py", "my world.py", "v1.2.py", "json/__init__.py"])
def test_any_file_name_loads_without_shadowing_a_library(project, name):
    load_object("json:dumps")  # a library whose files were hashed is still not unloaded
    write_files(project, {name: "X = 7"})
    assert load_object(f"{name}:X").value == 7
    assert sys.modules["random"].randint and sys.modules["json"].loads


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("bad.py:X", r"bad.py:2: ZeroDivisionError"),
        ("bad:X", r"bad.py:2: ZeroDivisionError"),
        ("good.py:Y", "defines no 'Y'"),
        ("absent.py:X", "no such file"),
        ("absent:X", "No module named 'absent'"),
        ("good.py", "FILE.py:NAME"),
    ],
)
def test_an_error_names_its_file_and_line(project, target, cause):
    write_files(project, {"bad.py": "X = 1\n1 / 0", "good.py": "X = 1"})
    with pytest.raises(InputError, match=cause):
        load_object(target)


def test_a_lazily_imported_module_is_replaced_by_one_in_another_directory(project):
    source = "def get_value():\n    import lazy_constants\n    return lazy_constants.VALUE\n"
    for directory in "ab":
        files = {"entry.py": source, "lazy_constants.py": f"VALUE = {directory!r}"}
        write_files(project / directory, files)
    assert [load_object(f"{directory}/entry.py:get_value").value() for directory in "aba"] == ["a", "b", "a"]
