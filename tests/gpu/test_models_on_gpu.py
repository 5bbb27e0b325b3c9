"""`LocalModel`, `eval --hf` and `train` on a GPU against the CPU."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest

import fairgrid
from evaluation.policies.test_local_model import KINDS, make_prompts
from training.training_helpers import QUICK_RL, compute_varied_credit, read_metrics, read_weights

pytestmark = pytest.mark.needs("torch", "transformers", "accelerate", "peft")
SFT = {"method": "sft", "updates": 2, "batch_size": 16, "eval_tasks": 0, "exact_tasks": 0}
TEXT_PROMPTING = {"text_only": True, "system": "Play."}


@pytest.fixture(scope="module")
def get_model_directory(tmp_path_factory):
    from evaluation.policies.tiny_models import save_tiny_model

    return functools.cache(lambda kind: save_tiny_model(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="module")
def train_on_device(tmp_path_factory):
    """Call `run_training` on a device, which Accelerate otherwise selects once for each process."""
    from accelerate.state import AcceleratorState

    from fairgrid.training.session import TrainingSession

    def run_training(device, **options):
        parameter_devices, original_init = set(), TrainingSession.__init__

        def record_devices(session, actor, *arguments):
            parameter_devices.update(parameter.device.type for parameter in actor.network.parameters())
            original_init(session, actor, *arguments)

        AcceleratorState._reset_state(reset_partial_state=True)
        try:
            with pytest.MonkeyPatch.context() as monkeypatch:
                monkeypatch.setenv("ACCELERATE_USE_CPU", str(device == "cpu"))
                monkeypatch.setattr(TrainingSession, "__init__", record_devices)
                result = fairgrid.run_training(**{"out": tmp_path_factory.mktemp("run")} | options)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
        assert parameter_devices == {device}
        return result

    return run_training


@pytest.fixture(scope="module")
def new_model(train_on_device):
    """The directory of a `--new-model` model that puts most of its probability on the action names."""
    return train_on_device("cpu", **SFT | {"updates": 20})["model"]


def compute_log_probs(directory, prompts, **options):
    import torch

    model = fairgrid.LocalModel(directory, choose=True, **options)
    assert model.runner.network.device.type == options["device"]
    with torch.no_grad():
        return model.runner.score_names(prompts, with_aliases=False)[0].numpy()


def assert_max_error(actual, expected, tolerance):
    error = np.abs(np.subtract(actual, expected)).max()
    print(f"maximum absolute error: {error:.2e}")
    assert error <= tolerance


@pytest.mark.parametrize("kind", KINDS)
def test_scores_and_greedy_text_match_the_cpu(device, set_tf32, get_model_directory, kind):
    set_tf32(False)
    directory, prompts = get_model_directory(kind), make_prompts(kind, history=int(kind != "gpt2"))
    expected, actual = (compute_log_probs(directory, prompts, device=name) for name in ("cpu", device))
    assert np.ptp(expected, axis=0).max() > 0.1
    assert_max_error(actual, expected, 2e-3)
    expected, actual = (
        fairgrid.LocalModel(directory, max_tokens=6, batch_size=4, device=name).generate_replies(prompts)
        for name in ("cpu", device)
    )
    assert [reply.text for reply in actual] == [reply.text for reply in expected]


def test_sampled_text_depends_only_on_the_prompt_and_the_seed(device, get_model_directory):
    model = fairgrid.LocalModel(get_model_directory("llama"), max_tokens=6, temperature=1, device=device)
    prompts = make_prompts("llama", 2) * 2
    texts = [reply.text for reply in model.generate_replies(prompts, range(4))]
    assert texts == [model.generate_replies([prompts[seed]], [seed])[0].text for seed in range(4)]
    assert len(set(texts)) == 4


@pytest.mark.parametrize(
    ("dtype", "allows_tf32", "tolerance"),
    [("float32", False, 1e-4), ("float32", True, 1e-2), ("bfloat16", True, 0.2)],
)
def test_new_model_scores_match_the_cpu(device, set_tf32, new_model, dtype, allows_tf32, tolerance):
    set_tf32(allows_tf32)
    dialogue, prompts = fairgrid.Dialogue(prompting={"choose": True, "stateless": True}), []
    for index in range(32):
        dialogue.reset(index=index)
        prompts.append(dialogue.prompt())
    expected = compute_log_probs(new_model, prompts, device="cpu")
    assert_max_error(compute_log_probs(new_model, prompts, device=device, dtype=dtype), expected, tolerance)


def test_eval_plays_the_same_episodes_as_on_the_cpu(device, set_tf32, new_model, cli):
    set_tf32(False)
    fairgrid.run_eval(policy=fairgrid.LocalModel(new_model, device="cpu"), tasks=4, out="expected")
    assert device == "cpu" or fairgrid.LocalModel(new_model).runner.network.device.type == device
    result = cli("eval", "--hf", new_model, "-n", 4, "--out", "actual")
    assert result.exit_code == 0, result.output
    expected, actual = (
        sorted(json.loads(line)["actions"] for line in Path(name, "episodes.jsonl").read_text().splitlines())
        for name in ("expected", "actual")
    )
    assert actual == expected and len(actual) == 4 and len(set(actual[0])) > 1


TRAINING_CASES = {
    "sft": ("new", SFT),
    "exact": ("new", QUICK_RL | {"method": "exact", "tasks_per_update": 1, "exact_tasks": 1}),
    "minibatches": (
        "new",
        QUICK_RL | {"method": compute_varied_credit, "minibatch_size": 2, "kl_coef": 0.1, "critic": True},
    ),
    "sft_text": ("llama", SFT | {"prompting": TEXT_PROMPTING, "batch_size": 4}),
    "sft_lora": ("llava", SFT | {"prompting": {"system": "Play."}, "batch_size": 4, "lora": 2}),
}


@pytest.mark.parametrize("case", TRAINING_CASES)
def test_training_matches_the_cpu(device, set_tf32, train_on_device, get_model_directory, new_model, case):
    set_tf32(False)
    kind, options = TRAINING_CASES[case]
    model = new_model if kind == "new" else get_model_directory(kind)
    expected, actual = (train_on_device(name, model=model, **options) for name in ("cpu", device))
    for name in "loss", "grad_norm", "turns", "gradient_cosine":
        expected_values, actual_values = (
            [row[name] for row in read_metrics(run["directory"]) if name in row] for run in (expected, actual)
        )
        print(name, expected_values, actual_values)
        assert actual_values == pytest.approx(expected_values, rel=2e-3, abs=1e-5)
    # Adam scales rounding errors in near-zero gradients up to full steps, so only the norm is comparable.
    update = read_weights(expected["model"]) - read_weights(model)
    error = read_weights(actual["model"]) - read_weights(expected["model"])
    print(f"relative error of the update: {np.linalg.norm(error) / np.linalg.norm(update):.2e}")
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(update)


@pytest.mark.parametrize("bf16", [False, True])
def test_new_model_trains_with_default_precision(device, train_on_device, bf16):
    options = SFT | {"updates": 4, "eval_tasks": 1, "eval_every": 4}
    expected, actual = train_on_device("cpu", **options), train_on_device(device, bf16=bf16, **options)
    assert_max_error(actual["loss"], expected["loss"], 0.2 if bf16 else 0.02)


def test_free_text_rl_resumes_from_a_checkpoint(device, train_on_device, get_model_directory):
    """Sampled text is not comparable with the CPU's, because each device has its own generator."""
    options = QUICK_RL | {"method": compute_varied_credit, "tasks_per_update": 1, "group_size": 2}
    options |= {"model": get_model_directory("llama"), "prompting": TEXT_PROMPTING, "max_tokens": 2}
    first = train_on_device(device, **options | {"updates": 1})
    first_weights = read_weights(first["model"])
    second = train_on_device(device, **options, out=first["directory"], resume=True)
    update = read_weights(second["model"]) - first_weights
    assert np.isfinite(update).all() and update.any()
