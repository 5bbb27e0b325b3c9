import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fairgrid.errors import InputError
from fairgrid.files import write_atomically, write_new_file

WRITER = """
import pathlib, sys
from fairgrid.files import write_atomically
with write_atomically(pathlib.Path(sys.argv[1])) as file:
    file.write(b"theirs")
    print(flush=True)
    input()
"""


@pytest.mark.parametrize("killed", [True, False])
def test_only_a_killed_writers_partial_file_is_removed(tmp_path, killed):
    (tmp_path / ".notes.partial").write_text("someone's own")
    (tmp_path / ".page.html.0123abcd.partial").write_text("left by version 0.1")
    command = [sys.executable, "-c", WRITER, tmp_path / "a"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        if killed:
            writer.send_signal(signal.SIGKILL)
            writer.wait()
        with write_atomically(tmp_path / "a") as file:
            file.write(b"ours")
        if not killed:
            writer.communicate(b"\n")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".notes.partial", "a"]
    assert (tmp_path / "a").read_bytes() == (b"ours" if killed else b"theirs")


def test_write_new_accepts_exactly_one_of_concurrent_writers(tmp_path):
    writer_count = 8
    barrier = threading.Barrier(writer_count, timeout=30)

    def write_content(index):
        barrier.wait()
        try:
            write_new_file(tmp_path / "plot.svg", content := bytes([index]) * 100_000)
        except InputError:
            return None
        return content

    with ThreadPoolExecutor(writer_count) as executor:
        written = list(filter(None, executor.map(write_content, range(writer_count))))
    assert len(written) == 1
    assert [path.read_bytes() for path in tmp_path.iterdir()] == written
