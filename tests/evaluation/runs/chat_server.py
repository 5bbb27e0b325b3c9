"""A chat-completions server on loopback, whose answers and faults a test scripts."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def make_completion(content, finish_reason="stop", **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return 200, json.dumps({"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 3}})


class ChatServer(ThreadingHTTPServer):
    """`answer(request_index, body)` returns a status, a text and optionally headers; None to disconnect; or
    a function that writes to the socket.
    """

    request_queue_size = 256

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.requests, self.lock = answer, [], threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass  # a client that timed out or was killed


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            request_index = len(self.server.requests)
            self.server.requests.append({"path": self.path, "headers": self.headers, "body": body})
        self.close_connection = True
        with suppress(ConnectionError):
            if answer := self.server.answer(request_index, body):
                answer(self.wfile) if callable(answer) else self._send_response(*answer)

    def _send_response(self, status, text, headers=None):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text.encode())))
        for name, value in (headers or {"Retry-After-Ms": "1"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())
        self.close_connection = False

    def log_message(self, *arguments):
        pass
