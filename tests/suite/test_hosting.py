"""A build falls back to a hosted world at whichever seed the engine rejects the env."""

import pytest

import fairgrid
from fairgrid.suite import generate
from suite import generators

OPTIONS = {"seeds": range(24), "workers": 1}


def test_failed_cross_check_gives_a_hosted_suite(tmp_path, capsys):
    suite = fairgrid.build_suite(tmp_path, generators.ShrinkingBudget, seeds=range(4), workers=1)
    assert suite.world.kind == "hosted" and "rules that are not modelled" in capsys.readouterr().err


def test_rejection_at_a_late_seed_gives_a_hosted_suite_and_a_notice(cli, tmp_path):
    env = "--env", f"{generators.__file__}:RareObject"
    built = cli("build", "--out", tmp_path, *env, "--seeds", 24, "--workers", 2)
    assert built.exit_code == 0 and "cannot model" in built.stdout and "RareObject is hosted" in built.stdout
    assert fairgrid.load_suite(tmp_path).world.kind == "hosted"

    assert "name the class with --env" in cli("verify", tmp_path).stdout
    rejected = cli("verify", tmp_path, "--bfs")
    assert rejected.exit_code == 2 and rejected.stderr.count("--env") == 1
    assert cli("verify", tmp_path, "--bfs", *env, "--workers", 1).exit_code == 0
    assert cli("verify", tmp_path, "--env", f"{generators.__file__}:Paraphrased").exit_code != 0
    assert "Solutions were not compared" in cli("audit", tmp_path).stderr
    assert "solution states" in cli("audit", tmp_path, *env).stdout


def test_interrupted_hosted_build_resumes_to_the_same_suite(tmp_path, monkeypatch, capsys):
    expected = fairgrid.build_suite(tmp_path / "whole", generators.RareObject, **OPTIONS)
    assert expected.world.spec.is_runnable and "is hosted" in capsys.readouterr().err
    process_seed = generate._process_seed

    def interrupt_at_seed(source, seed, *rest):
        if source.world.kind == "hosted" and seed == 21:
            raise KeyboardInterrupt
        return process_seed(source, seed, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(generate, "_process_seed", interrupt_at_seed)
        fairgrid.build_suite(tmp_path / "resumed", generators.RareObject, **OPTIONS)
    assert fairgrid.build_suite(tmp_path / "resumed", generators.RareObject, **OPTIONS) == expected
