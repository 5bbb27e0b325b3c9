import json
import shutil
from pathlib import Path

import pytest

from evaluation.runs.chat_server import ChatServer, make_completion
from evaluation.runs.run_helpers import read_episodes_by_job, read_files

POLICY_SOURCE = "open('imported', 'w').close()\n\ndef reply(prompt):\n    return 'left'\n"


@pytest.fixture(autouse=True)
def clear_endpoint_variables(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


def edit_conditions(path, **changes):
    settings = json.loads(path.read_text())
    settings["conditions"] |= changes
    path.write_text(json.dumps(settings))


@pytest.mark.parametrize("options", [("-r", 2, "--split", "train"), ("--exact", "--task-ids", "ids")])
def test_run_json_alone_reproduces_every_file(cli, doorkey, options):
    Path("ids").write_text("\n".join(doorkey["validation"].task_ids[:3]))
    cli("eval", "-p", "epsilon:0.4", "-n", 2, "--seed", 7, "--label", "method=x", "--out", "first", *options)
    shutil.copy("first/run.json", "shared.json")
    assert cli("repeat", "shared.json", "--dry-run").exit_code == 0 and not Path("runs").exists()
    assert cli("repeat", "shared.json", "--out", "second").exit_code == 0
    assert read_files(Path("second")) == read_files(Path("first"))
    assert "already holds results" in cli("repeat", "first", "--out", "first").stderr


def test_function_runs_only_if_the_user_names_it(cli):
    Path("logged_policy.py").write_text(POLICY_SOURCE)
    cli("eval", "--policy", "logged_policy.py:reply", "-n", 1, "--history", 1, "--out", "first")
    Path("moved_policy.py").write_text(POLICY_SOURCE)
    assert cli("repeat", "first", "--policy", "moved_policy.py:reply", "--out", "second").exit_code == 0
    assert read_episodes_by_job(Path("second")) == read_episodes_by_job(Path("first"))
    Path("edited_policy.py").write_text(POLICY_SOURCE.replace("left", "right"))
    assert "another policy_sha256" in cli("repeat", "first", "--policy", "edited_policy.py:reply").stderr

    Path("imported").unlink()
    Path("unseen_policy.py").write_text(POLICY_SOURCE)
    for input_kind in ("own", "state", "prompt"):
        edit_conditions(Path("first/run.json"), policy="unseen_policy.py:reply", policy_input=input_kind)
        result = cli("repeat", "first")
        assert result.exit_code == 2 and "--policy" in result.stderr
    assert not Path("imported").exists() and not Path("runs").exists()


def test_key_goes_only_to_the_server_that_the_user_names(cli, monkeypatch):
    def answer(*_):
        return make_completion("<action>left</action>")

    with ChatServer(answer) as logged_server, ChatServer(answer) as own_server:
        options = "-n", 1, "--exact", "-t", 9, "--text-only", "-S", '{"stop": ["END"]}', "--out", "first"
        cli("eval", "-m", "tiny", "--base-url", logged_server.url, *options)
        logged_bodies = [request["body"] for request in logged_server.requests]
        monkeypatch.setenv("OPENAI_API_KEY", "test-key")
        result = cli("repeat", "first")
        assert result.exit_code == 2 and "--base-url" in result.stderr
        monkeypatch.setenv("OPENAI_BASE_URL", own_server.url)
        assert cli("repeat", "first").exit_code == 0
        assert [request["body"] for request in own_server.requests] == logged_bodies

        own_server.requests.clear()
        fields = {"extra_body": {"api_base": logged_server.url}}
        edit_conditions(Path("first/run.json"), sampling={"temperature": 0, **fields})
        assert "['extra_body'] contain text" in cli("repeat", "first").stderr and not own_server.requests
        assert cli("repeat", "first", "-S", json.dumps(fields)).exit_code == 0
        assert len(logged_server.requests) == len(logged_bodies)


def test_changed_condition_and_unused_option_are_rejected(cli):
    cli("eval", "--policy", "random", "-n", 1, "--out", "first")
    assert "base_url has no effect" in cli("repeat", "first", "--base-url", "unused").stderr
    assert "another policy (was 'random'" in cli("repeat", "first", "--policy", "oracle").stderr
    edit_conditions(Path("first/run.json"), system_prompt="An older prompt.")
    assert "another system_prompt" in cli("repeat", "first").stderr


@pytest.mark.needs("torch", "transformers")
def test_local_model_is_identified_by_its_weights(cli, tmp_path):
    from evaluation.policies.tiny_models import save_tiny_model

    for seed in range(2):
        save_tiny_model("llama", tmp_path / f"model-{seed}", seed)
    options = "--text-only", "--exact", "-n", 1, "-t", 2, "--out", "first"
    assert cli("eval", "--hf", tmp_path / "model-0", *options).exit_code == 0
    assert "pass it with --hf" in cli("repeat", "first").stderr
    assert "another policy_sha256" in cli("repeat", "first", "--hf", tmp_path / "model-1").stderr
    shutil.copytree(tmp_path / "model-0", "moved")
    assert cli("repeat", "first", "--hf", "moved", "--out", "second").exit_code == 0
    assert cli("repeat", "second", "--out", "third", "--max-tokens-total", 10**5).exit_code == 0
    assert Path("third/answers.jsonl").read_text() == Path("first/answers.jsonl").read_text()
