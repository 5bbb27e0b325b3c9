"""`FunctionalWorld` and world registration. test_conformance.py also runs over the corridor world."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fairgrid
from fairgrid.errors import CheckError, InputError, LimitError
from fairgrid.worlds import registry
from fairgrid.worlds.base import SUCCESS, TERMINATED
from worlds import corridor
from worlds.corridor import Corridor

STATE = {"schema": "corridor-state-v1", "max_steps": 20, "step_count": 0, "agent": 3, "goal": 6, "pit": 5}


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered_classes", {"corridor": Corridor})


def test_solver_avoids_the_pit_and_handles_terminal_states():
    solver = Corridor().solver
    assert solver.solve(STATE) == [0] * 9
    assert solver.solve(STATE | {"pit": 0}) == [1] * 3
    assert solver.solve(STATE | {"agent": 6}) == []
    assert solver.solve(STATE | {"agent": 5}) is None


def test_graph_merges_equal_roots_and_has_absorbing_terminal_nodes():
    graph = Corridor().solver.build_graph([STATE, STATE | {"step_count": 4}, STATE | {"agent": 7}])
    assert graph.roots.tolist() == [0, 0, 1]
    assert sorted(graph.outcome) == [0] * 10 + [TERMINATED, TERMINATED | SUCCESS]
    terminal_nodes = np.flatnonzero(graph.outcome)
    assert (graph.successor[terminal_nodes] == terminal_nodes[:, None]).all()
    assert not graph.reward[terminal_nodes].any()
    assert graph.get_state(graph.successor[0, 0], 7, STATE) == STATE | {"agent": 2, "step_count": 7}
    with pytest.raises(LimitError, match="more than 5 states"):
        Corridor().solver.build_graph([STATE], 5)


@pytest.mark.parametrize(
    ("solution", "message"),
    [([0] * 8, "does not end in success"), ([0] * 10, "ends before"), ([1, 1], "success")],
)
def test_verifier_rejects_a_wrong_solution(solution, message):
    with pytest.raises(CheckError, match=message):
        Corridor().verifier.certify(STATE, solution, "fresh")


def test_invalid_reply_and_lowest_return_use_min_reward():
    assert Corridor().step_state(STATE, 2) == (STATE | {"step_count": 1}, -0.01)
    assert Corridor().scorer.get_lowest_return(STATE | {"step_count": 5}) == pytest.approx(-0.15)
    with pytest.raises(InputError, match=r"min_reward \(0.0\), got -0.01"):
        type("NoCosts", (Corridor,), {"min_reward": 0.0})().step_state(STATE, 0)


def test_env_args_and_max_steps_reach_the_generator(tmp_path):
    @registry.register_world
    class FixedPit(Corridor):
        kind = "fixed-pit"

        def generate_state(self, rng, pit):
            return {"agent": rng.randrange(5), "goal": 6, "pit": pit}

    suite = fairgrid.build_suite("suite", "fixed-pit", {"pit": 9}, seeds=range(50), max_steps=4, workers=1)
    states = [task.initial_state for task in suite.candidates]
    actual = sorted((state["agent"], state["pit"], state["max_steps"]) for state in states)
    assert actual == [(2, 9, 4), (3, 9, 4), (4, 9, 4)]
    assert fairgrid.make(suite, observation="rgb").observation_space.shape == (16, 192, 3)
    with pytest.raises(InputError, match=r"env_args do not fit FixedPit.generate_state: .*'pit'"):
        fairgrid.build_suite(tmp_path, "fixed-pit", seeds=range(50), workers=1)


def test_a_suite_of_an_older_version_is_rejected(tmp_path):
    fairgrid.build_suite(tmp_path, "corridor", seeds=range(20), workers=1)
    manifest = json.loads((tmp_path / "suite.json").read_text())
    registry.register_world(type("NewRules", (Corridor,), {"version": 2}))
    with pytest.raises(InputError, match=r"corridor-v2.*got.*corridor-v1"):
        registry.load_world("corridor", manifest["world_config"])
    with pytest.raises(InputError, match="schema must be 'corridor-state-v2', got 'corridor-state-v1'"):
        registry.infer_world(STATE).validate_state(STATE)


@pytest.mark.parametrize(
    "kind", ["minigrid-maze", "babyai-x", "hosted", "doorkey-8x8-varied", "My World", ""]
)
def test_a_reserved_or_malformed_kind_is_rejected(kind):
    with pytest.raises(InputError, match=f"kind must match .* got {kind!r}"):
        registry.register_world(type("Invalid", (Corridor,), {"kind": kind}))


def test_an_entry_point_registers_a_world_for_the_cli_and_its_workers(tmp_path):
    (metadata_directory := tmp_path / "corridor-1.0.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: corridor\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text("[fairgrid.worlds]\ncorridor = corridor:Corridor\n")
    (tmp_path / "corridor.py").write_text(
        Path(corridor.__file__).read_text().replace("@register_world\n", "")
    )
    python_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "fairgrid", "build", "--env", "corridor", "--seeds", "300"]
    subprocess.run(
        [*command, "--workers", "2", "--out", "cli"], env=os.environ | {"PYTHONPATH": python_path}, check=True
    )
    assert fairgrid.load_suite("cli") == fairgrid.build_suite("api", "corridor", seeds=range(300), workers=1)


def test_prompts_reports_credit_and_export_need_no_further_code(cli, tmp_path):
    suite = fairgrid.build_suite("suite", "corridor", seeds=range(60), workers=1)
    dialogue = fairgrid.Dialogue(suite, "train", text_only=True)
    dialogue.reset(index=0)
    assert Corridor.instructions in dialogue.system
    assert Corridor().describe(suite["train"][0].initial_state) in dialogue.text()
    for command in (
        ["verify", "suite", "--bfs", "--workers", 1],
        ["eval", "suite", "--policy", "epsilon:0.3", "--rollouts", 4, "--out", "run"],
        ["report", "run", "--html", "report.html"],
        ["credit", "run"],
        ["export", tmp_path / "hub", "--suite", "suite"],
    ):
        result = cli(*command)
        assert result.exit_code == 0, result.output
