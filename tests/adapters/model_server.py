"""A loopback chat-completions server, and a helper that runs `vf-run` against it."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


@contextmanager
def serve(respond):
    """Serve `respond(request)`, which returns a reply, a (reply, finish reason) pair or an HTTP status."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            reply = respond(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if isinstance(reply, int):
                return self.send_error(reply)
            text, reason = reply if isinstance(reply, tuple) else (reply, "stop")
            choice = {"index": 0, "finish_reason": reason, "message": {"role": "assistant", "content": text}}
            body = {"id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def run_verifiers(working_directory, respond, *arguments):
    """Run `vf-run` and return the episodes that it logs."""
    with serve(respond) as url:
        local = ["--client.base-url", url, "--client.api-key-var", "UNSET_TEST_KEY"]
        command = [Path(sys.executable).with_name("vf-run"), *arguments, *local, "-m", "m"]
        environment = os.environ | {"PRIME_RUNS_MODE": "disabled"}
        run = subprocess.run(command, cwd=working_directory, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    (log,) = working_directory.glob("outputs/*/traces.jsonl")
    return [json.loads(line) for line in log.read_text().splitlines()]
