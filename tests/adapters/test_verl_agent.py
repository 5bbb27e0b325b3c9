import datasets
import numpy as np
import pytest

from fairgrid.adapters.verl_agent import make_envs, write_tasks
from fairgrid.errors import InputError


def make_managers(**options):
    return make_envs(
        {"data": {"train_batch_size": 3}, "env": {"seed": 0, "rollout": {"n": 2}, "fairgrid": options}}
    )


@pytest.mark.parametrize("anchor_time", [True, False])
def test_anchors_include_the_step_count_only_on_request(doorkey, anchor_time):
    train, _ = make_managers(anchor_time=True) if anchor_time else make_managers()
    start = train.reset([{"task_id": doorkey["train"].task_ids[0]}] * 2)[0]["anchor"]
    diverged = train.step(["left", "right"])[0]["anchor"]
    converged = train.step(["right", "left"])[0]["anchor"]
    assert diverged[0] != diverged[1]
    assert converged[0] == converged[1]
    assert (converged == start) != anchor_time


def test_dynamic_sampling_draws_new_groups_only_in_training():
    train, validation = make_managers()
    first, second = ([info["task_id"] for info in train.reset(kwargs=None)[1]] for _ in range(2))
    assert first[::2] == first[1::2]
    assert len({*first, *second}) == 6
    with pytest.raises(InputError, match="write_tasks"):
        validation.reset(kwargs=None)


def test_training_rejects_a_validation_task(doorkey):
    with pytest.raises(InputError, match="not in train"):
        make_managers()[0].reset([{"task_id": doorkey["validation"].task_ids[0]}])


def test_task_files_load_with_initial_frames_and_are_not_overwritten(tmp_path):
    _, path = write_tasks(tmp_path)
    row = datasets.Dataset.from_parquet(str(path), cache_dir=str(tmp_path / "cache"))[5]
    assert row.keys() == {"data_source", "prompt", "images", "ability", "extra_info", "env_kwargs"}
    assert np.array_equal(row["images"][0], make_managers()[1].reset([row["env_kwargs"]])[0]["image"][0])
    with pytest.raises(InputError, match="already exists"):
        write_tasks(tmp_path, "robocourier", text_only=True)


def test_history_is_one_message_with_one_image(doorkey):
    train, _ = make_managers(prompting={"history": 2})
    first = train.reset([{"task_id": doorkey["train"].task_ids[0]}])[0]["image"][0]
    train.step(["<image>"])
    observations = train.step(["left"])[0]
    (text,), (image,) = observations["text"], observations["image"]
    assert (text.count("<image>"), text.count("Mission:"), image.shape) == (1, 3, (448, 3 * 448 + 16, 3))
    assert np.array_equal(image[:, :448], first)
    assert not np.array_equal(image[:, -448:], first)


@pytest.mark.parametrize(
    ("suite", "penalty", "warns"),
    [("doorkey-8x8", 0.1, True), ("doorkey-8x8", 0.01, False), ("robocourier", 0.1, False)],
)
def test_oversized_invalid_action_penalty_warns(suite, penalty, warns, caplog):
    actor = {"use_invalid_action_penalty": True, "invalid_action_penalty_coef": penalty}
    env = {"seed": 0, "rollout": {"n": 2}, "fairgrid": {"suite": suite}}
    make_envs({"data": {"train_batch_size": 1}, "env": env, "actor_rollout_ref": {"actor": actor}})
    assert ("invalid_action_penalty_coef=0.01" in caplog.text) == warns
