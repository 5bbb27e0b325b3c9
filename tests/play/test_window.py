"""The keyboard game, in a real window on a virtual X display."""

import os
import subprocess
import sys

import pytest

KEYS = ["Left", "Right", "Up", "Tab", "space"]


@pytest.fixture
def display_environment():
    read_fd, write_fd = os.pipe()
    with subprocess.Popen(
        ["Xvfb", "-displayfd", str(write_fd), "-nolisten", "tcp"], pass_fds=[write_fd]
    ) as server:
        os.close(write_fd)
        with os.fdopen(read_fd) as display_pipe:
            yield os.environ | {"DISPLAY": f":{display_pipe.readline().strip()}", "SDL_VIDEODRIVER": "x11"}
        server.terminate()


@pytest.mark.needs("Xvfb", "xdotool")
def test_task_is_solved_with_the_keyboard(doorkey, display_environment):
    task = doorkey["train"][0]
    command = [sys.executable, "-m", "fairgrid", "play", "--task", task.task_id[:8]]
    game = subprocess.Popen(command, env=display_environment, stdout=subprocess.PIPE, text=True)
    try:
        focus_command = (
            f"xdotool search --sync --onlyvisible --all --pid {game.pid} --class . windowfocus --sync".split()
        )
        subprocess.run(focus_command, env=display_environment, check=True, timeout=60)
        solution = [KEYS[action] for action in doorkey.world.solver.solve(task.initial_state)]
        presses = ["Left", "x", "BackSpace", *solution, "Up", "Escape"]
        subprocess.run(["xdotool", "key", "--delay", "60", *presses], env=display_environment, check=True)
        assert game.communicate(timeout=60)[0] == f"{task.task_id[:12]}: success, reward 0.775\n"
        assert game.returncode == 0
    finally:
        game.kill()


def test_missing_display_is_reported():
    headless_environment = {
        key: value for key, value in os.environ.items() if "DISPLAY" not in key and "SDL" not in key
    }
    command = [sys.executable, "-m", "fairgrid", "play"]
    result = subprocess.run(command, env=headless_environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2 and "cannot open a window" in result.stderr
