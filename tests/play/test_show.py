import hashlib

import numpy as np
import pytest
from PIL import Image, ImageSequence

import fairgrid


def test_png_matches_the_task_image_hash(cli, doorkey, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task = doorkey["validation"][0]
    assert cli("show", task.task_id[:6]).exit_code == 0
    with Image.open(f"{task.task_id[:12]}.png") as image:
        assert hashlib.sha256(image.tobytes()).hexdigest() == task.metadata["image_sha256"]


@pytest.mark.parametrize("suite", ["doorkey-8x8", "multiroom", "lava-crossing", "robocourier"])
def test_gif_contains_every_solution_frame_losslessly(cli, suite, tmp_path):
    env = fairgrid.make(suite, observation="rgb")
    task = env.tasks[0]
    assert cli("show", task.task_id, "--suite", suite, "--out", tmp_path / "a.GIF").exit_code == 0
    expected = [
        env.reset(options={"index": 0})[0],
        *(env.step(action)[0] for action in env.world.solver.solve(task.initial_state)),
    ]
    with Image.open(tmp_path / "a.GIF") as gif:
        assert np.array_equal(
            [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)], expected
        )


def test_existing_file_is_not_overwritten(cli, doorkey, tmp_path):
    (existing_path := tmp_path / "mine.png").write_text("mine")
    assert cli("show", doorkey["train"][0].task_id, "--out", existing_path).exit_code == 2
    assert existing_path.read_text() == "mine"


def test_task_id_is_resolved_in_other_shipped_suites(cli, tmp_path):
    task_id = fairgrid.load_suite("doorkey-16x16")["validation"].task_ids[0]
    assert "doorkey-16x16, validation" in cli("show", task_id[:12], "--out", tmp_path / "a.png").output
