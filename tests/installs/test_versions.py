"""The versions that fairgrid allows, those that it pins, and those of its extras."""

import json
import re
import sys

import pytest

from evaluation.runs.chat_server import ChatServer, make_completion
from hub.users import CHECKOUT, SubprocessRunner

pytestmark = pytest.mark.installs

CORE_TESTS = [
    "tests/worlds/grid/test_differential.py",
    "tests/hub/test_materialize.py",
    "tests/hub/test_loading.py",
    "tests/play/test_env.py",
    "tests/play/test_show.py",
    "tests/suite/test_release.py",
]
SMOKE_COMMANDS = """
fairgrid verify --bfs
fairgrid eval --policy epsilon:0.5 -n 16 -r 4 --out run
fairgrid report run --html page.html
fairgrid credit run
"""
# What each extra is for. CI installs the other extras for their own tests.
EXTRA_IMPORTS = {
    "dask": "from distributed import Client, KilledWorker",
    "inspect": "import fairgrid.adapters.inspect_ai",
    "openenv": "import fairgrid.adapters.openenv_server",
    "minari": "import fairgrid.adapters.minari, h5py",
    "verifiers": "import fairgrid_tasks, robocourier.taskset",
}


def resolve_requirements(tmp_path, *arguments):
    command = "pip", "compile", "--no-header", "--no-annotate", CHECKOUT / "pyproject.toml", *arguments
    return SubprocessRunner(tmp_path).run(sys.executable, "-m", "uv", *command).stdout


def test_core_works_on_the_oldest_versions(make_environment):
    requirements = "-r", CHECKOUT / "pyproject.toml", "-e", CHECKOUT, "pytest>=8", "hypothesis>=6.100"
    user = make_environment("3.12", "--resolution", "lowest-direct", *requirements)
    assert user.python("-c", "import numba; print(numba.__version__)").stdout.strip() == "0.61.2"
    for line in SMOKE_COMMANDS.strip().splitlines():
        user.fairgrid(*line.split()[1:])
    user.python("-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *CORE_TESTS, cwd=CHECKOUT)


@pytest.mark.parametrize("extra", EXTRA_IMPORTS)
def test_extra_installs_and_imports(make_environment, wheel, extra):
    make_environment("3.14", f"{wheel}[{extra}]").python("-c", EXTRA_IMPORTS[extra])


def test_openai_extra_plays_a_model(make_environment, wheel):
    user = make_environment("3.14", f"{wheel}[openai]")
    with ChatServer(lambda number, body: make_completion("left")) as server:
        result = user.fairgrid("eval", "-m", "any", "-b", server.url, "-n", 1, "--json")
    assert json.loads(result.stdout)["invalid_rate"] == 0


def test_it_resolves_beside_the_vllm_that_verl_agent_needs(tmp_path):
    (tmp_path / "trainer.in").write_text("vllm==0.11.0")
    assert "numba==0.61.2" in resolve_requirements(tmp_path, "trainer.in", "--python-version", "3.12")


@pytest.mark.parametrize("python", ["3.12", "3.14", "3.15"])
def test_constraints_pin_every_package_of_the_readmes_commands(tmp_path, python):
    pins = (CHECKOUT / "constraints.txt").read_text()
    assert "://" not in pins
    needed = resolve_requirements(
        tmp_path, "--extra", "test", "-c", CHECKOUT / "constraints.txt", "--python-version", python
    )
    unpinned = set(needed.split()) - set(re.findall(r"^\S+", pins, re.MULTILINE))
    assert unpinned <= {"mcp==2.2.0"}  # verifiers pins it, and OpenEnv needs another version
