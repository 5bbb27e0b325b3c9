import pytest

import fairgrid


@pytest.fixture(scope="session")
def small_suite(tmp_path_factory):
    """DoorKey on a 6x6 board with 16 actions, so that an update takes a fraction of a second."""
    directory = tmp_path_factory.mktemp("suite") / "doorkey-6x6"
    return fairgrid.build_suite(
        directory, "MiniGrid-DoorKey-6x6-v0", seeds=range(400), max_steps=16, workers=1
    )


@pytest.fixture(scope="session")
def weak_model(small_suite, tmp_path_factory):
    """The directory of a new model that wins some episodes and loses others."""
    out = tmp_path_factory.mktemp("weak")
    options = {"updates": 50, "batch_size": 64, "learning_rate": 1.5e-3, "eval_tasks": 0, "eval_every": 50}
    return fairgrid.run_training(small_suite, method="sft", out=out, **options)["model"]


@pytest.fixture(scope="session")
def save_tiny_model(tmp_path_factory):
    from evaluation.policies import tiny_models

    return lambda kind: tiny_models.save_tiny_model(kind, tmp_path_factory.mktemp(kind))
