"""`python socket_audit.py LOG MODULE ARGUMENTS` runs a module, and logs its IP socket calls as JSON lines.

A call with an address other than 127.0.0.1 is logged and then fails, so nothing leaves the machine.
"""

import json
import runpy
import sys
from pathlib import Path

# urllib3 binds the IPv6 address on import, without listening, to detect IPv6 support.
LOOPBACK_HOSTS = {"127.0.0.1", "::1"}


def make_audited_command(log_path, module, *arguments):
    return [sys.executable, "-P", __file__, *map(str, (log_path, module, *arguments))]


def read_socket_calls(log_path):
    """Return the logged (event, host, port) triples, except urllib3's probe."""
    calls = {tuple(json.loads(line)) for line in log_path.read_text().splitlines()}
    return calls - {("socket.bind", "::1", 0)}


def log_socket_call(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host, port = arguments[1][:2]
    elif event == "socket.getaddrinfo":
        host, port = arguments[:2]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    print(json.dumps([event, host, port]), file=log_file, flush=True)
    if host not in LOOPBACK_HOSTS:
        raise PermissionError(f"host must be a loopback address, got {host!r}")


if __name__ == "__main__":
    _, log_name, *sys.argv = sys.argv
    with Path(log_name).open("w") as log_file:
        sys.addaudithook(log_socket_call)
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
