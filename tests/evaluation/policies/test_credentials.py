import base64
import html
import json
from urllib.parse import quote

import pytest

import fairgrid
from evaluation.runs.chat_server import ChatServer, make_completion
from evaluation.runs.run_helpers import read_files, read_json_lines
from fairgrid.evaluation.policies.credentials import Redactor, mask_credentials

KEY = "Zq7/SECRET+abc&DEF/0123456789=="


def escape_json(text):
    return json.dumps(text)[1:-1].replace("/", "\\/")


ENCODERS = {
    "plain": str,
    "json": escape_json,
    "nested_json": lambda key: escape_json(escape_json(key)),
    "unicode": lambda key: "".join(f"\\u{ord(character):04X}" for character in key),
    "percent": lambda key: quote(key, safe=""),
    "nested_percent": lambda key: quote(quote(key, safe="")),
    "html": lambda key: html.escape(key).replace("/", "&#x2F;"),
    "hex": lambda key: key.encode().hex(),
    "prefix": lambda key: key[:20],
}


def read_outputs(result, output_directory):
    return result.output + b"".join(read_files(output_directory).values()).decode()


@pytest.mark.parametrize("encoding", ENCODERS)
def test_a_key_is_redacted_in_every_encoding(encoding):
    assert Redactor([KEY]).redact_text(f"bad key {ENCODERS[encoding](KEY)} here") == "bad key *** here"


@pytest.mark.parametrize("prefix", ["", "a", "ab"])
def test_a_key_is_redacted_at_every_base64_alignment(prefix):
    redacted = Redactor([KEY]).redact_text(base64.b64encode((prefix + KEY).encode()).decode())
    assert "***" in redacted and len(redacted) <= 11


def test_text_without_a_key_is_unchanged():
    text = r"100%25 &amp; \boxed{left} \/ \ud83d &#" + "9" * 5000 + ";"
    assert Redactor([KEY]).redact_text(text) == text


def test_an_error_body_with_an_escaped_key_is_redacted(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ChatServer(lambda number, body: (400, f'{{"error": "bad {escape_json(KEY)}"}}')) as server:
        result = cli("eval", "-m", "m", "-b", server.url, "-n", 1, "--retries", 0, "--out", tmp_path)
    assert "bad ***" in result.stderr and "SECRET" not in read_outputs(result, tmp_path)


@pytest.mark.parametrize("command", [("eval",), ("eval", "--exact"), ("probe", "--ask", "door")])
def test_a_reply_that_quotes_the_key_is_redacted(cli, tmp_path, monkeypatch, command):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    body = json.loads(make_completion(f"Your key is {KEY}", reasoning_content=KEY)[1])
    response = 200, json.dumps(body | {"model": KEY, "system_fingerprint": KEY})
    with ChatServer(lambda number, body: response) as server:
        result = cli(*command, "-m", "m", "-b", server.url, "-n", 1, "--text-only", "--out", tmp_path)
    outputs = read_outputs(result, tmp_path)
    assert result.exit_code == 0 and "Your key is ***" in outputs and "SECRET" not in outputs


def test_a_placeholder_key_does_not_change_replies(tmp_path):
    with ChatServer(lambda number, body: make_completion("<action>left</action>")) as server:
        endpoint = fairgrid.Endpoint("m", server.url, api_key="a")
        fairgrid.run_eval(policy=endpoint, tasks=1, text_only=True, out=tmp_path)
    assert set(read_json_lines(tmp_path)[0]["actions"]) == {"left"}


@pytest.mark.parametrize(
    "options",
    [
        ("-S", '{"api_key": "SECRET"}'),
        ("-S", '{"extra_headers": {"Authorization": "SECRET"}}'),
        ("-S", '{"extra_body": {"providers": [{"apiKey": "SECRET"}]}}'),
        ("-S", '{"proxy": "http://me:SECRET@localhost"}'),
        ("-S", json.dumps({"user": KEY})),
        ("--label", f"owner={KEY}"),
    ],
)
@pytest.mark.parametrize("command", ["eval", "probe"])
def test_a_credential_in_stored_settings_is_refused(cli, tmp_path, monkeypatch, command, options):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ChatServer(lambda number, body: make_completion("left")) as server:
        result = cli(command, "-m", "m", "-b", server.url, "-n", 1, *options, "--out", tmp_path / "run")
    assert (result.exit_code, server.requests, (tmp_path / "run").exists()) == (2, [], False)
    assert "stored" in result.stderr and "SECRET" not in result.output


def test_ordinary_sampling_arguments_are_not_credentials():
    sampling = {"max_tokens": 9, "stop_token_ids": [2], "eos_token": "</s>", "prompt_cache_key": "run-1"}
    assert mask_credentials(sampling) == sampling


def test_a_key_in_a_stored_run_reaches_no_report(cli, tmp_path):
    fairgrid.run_eval(policy="random", tasks=1, out=tmp_path)
    settings = json.loads((tmp_path / "run.json").read_text())
    settings["conditions"]["sampling"] = {"api_key": KEY, "extra_headers": {"Authorization": KEY}}
    (tmp_path / "run.json").write_text(json.dumps(settings))
    result = cli("report", tmp_path, "--format", "csv")
    assert "api_key" in result.stdout and "SECRET" not in result.output


def test_a_functions_replies_and_exceptions_are_redacted(tmp_path, monkeypatch):
    monkeypatch.setenv("VENDOR_API_KEY", KEY)
    fairgrid.run_eval(policy=lambda prompt: f"key {KEY}", tasks=1, out=tmp_path / "replies")
    assert set(read_json_lines(tmp_path / "replies")[0]["replies"]) == {"key ***"}

    def raise_error(prompt):
        raise PermissionError(f"bad key {KEY}")

    with pytest.raises(fairgrid.IncompleteRunError, match=r"bad key \*\*\*") as raised:
        fairgrid.run_eval(policy=raise_error, tasks=1, out=tmp_path / "error")
    assert raised.value.__cause__.__cause__ is None
