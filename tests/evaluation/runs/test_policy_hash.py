"""A run of a function object does not resume after the function's code has changed."""

import functools
import importlib
import json
import subprocess
import sys

import pytest

import fairgrid
from fairgrid.errors import InputError

POLICY_SOURCE = """
import hashed_constants

def reply(prompt):
    return hashed_constants.ACTION

class Agent:
    def __call__(self, prompt):
        return reply(prompt)
"""
SCRIPT_SOURCE = """
import fairgrid
import hashed_constants

def reply(prompt):
    return hashed_constants.ACTION{suffix}

fairgrid.run_eval(policy=reply, tasks=1, text_only=True, out="run", resume={resume})
"""


@pytest.fixture
def policy_module(tmp_path, monkeypatch):
    (tmp_path / "hashed_constants.py").write_text("ACTION = 'left'")
    (tmp_path / "hashed_policy.py").write_text(POLICY_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("hashed_policy")
    del sys.modules["hashed_policy"], sys.modules["hashed_constants"]


@pytest.mark.parametrize("filename", ["hashed_policy.py", "hashed_constants.py"])
@pytest.mark.parametrize(
    "get_policy",
    [
        lambda module: module.reply,
        lambda module: functools.partial(module.reply),
        lambda module: module.Agent(),
    ],
    ids=["function", "partial", "instance"],
)
def test_resume_is_refused_after_an_edit(policy_module, tmp_path, get_policy, filename):
    options = {
        "policy": get_policy(policy_module),
        "text_only": True,
        "out": tmp_path / "run",
        "resume": True,
    }
    fairgrid.run_eval(tasks=1, **options)
    assert fairgrid.run_eval(tasks=2, **options)["episodes"] == 2
    (tmp_path / filename).write_text((tmp_path / filename).read_text() + "\nACTION = 'right'")
    with pytest.raises(InputError, match="policy_sha256"):
        fairgrid.run_eval(tasks=3, **options)


def test_run_stored_without_a_hash_resumes(policy_module, tmp_path):
    options = {"policy": policy_module.reply, "text_only": True, "out": tmp_path / "run", "resume": True}
    fairgrid.run_eval(tasks=1, **options)
    settings = json.loads((path := tmp_path / "run/run.json").read_text())
    settings["conditions"]["policy_sha256"] = None
    path.write_text(json.dumps(settings))
    assert fairgrid.run_eval(tasks=2, **options)["episodes"] == 2


def test_script_may_change_only_outside_the_policy(policy_module, tmp_path):
    def run_script(resume, suffix=""):
        (tmp_path / "script.py").write_text(SCRIPT_SOURCE.format(resume=resume, suffix=suffix))
        return subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)

    assert run_script(resume=False).returncode == run_script(resume=True).returncode == 0
    assert "policy_sha256" in run_script(resume=True, suffix=".upper()").stderr
    (tmp_path / "hashed_constants.py").write_text("ACTION = 'right'")
    assert "policy_sha256" in run_script(resume=True).stderr
