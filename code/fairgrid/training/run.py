"""`fairgrid.run_training`: validates the arguments, sets up the model, and saves the result."""

import dataclasses
import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import msgspec

import fairgrid
from fairgrid.errors import InputError, MissingDependencyError, UnsupportedError
from fairgrid.evaluation.policies.local_model import (
    LocalModel,
    is_small_model,
    require_hf_extra,
    validate_processor_options,
)
from fairgrid.evaluation.policies.local_record import ModelRecord, read_model_record
from fairgrid.play.dialogue.prompting import Prompting, PromptingLike, resolve_prompting
from fairgrid.progress import print_notice
from fairgrid.suite.mixture import SuitesLike
from fairgrid.suite.shipped import DEFAULT_SUITE
from fairgrid.suite.tasks import compute_sha256
from fairgrid.training.config import SFT, TrainingConfig
from fairgrid.training.tasks import TaskMixture
from fairgrid.validation import validate_choice
from fairgrid.worlds.base import EnvLike
from fairgrid.worlds.solver import require_solver

TRACKERS = ("tensorboard", "wandb")
_NEW_MODEL_PROMPTING = Prompting(choose=True, stateless=True)
_NEW_MODEL_MAX_TOKENS = 32


def get_default_prompting(model: Any) -> Prompting:
    """Return the prompting that `model` was trained with, or the default for it. None is a new model."""
    with require_hf_extra():
        return _NEW_MODEL_PROMPTING if model is None else read_model_record(model).prompting or Prompting()


def run_training(
    suite: SuitesLike = DEFAULT_SUITE,
    *,
    model: Any = None,
    method: str | Callable[[Any], Any],
    out: str | os.PathLike[str],
    prompting: PromptingLike = None,
    processor: Any = None,
    processor_options: Mapping[str, Any] | None = None,
    resume: bool = False,
    trackers: Sequence[str] = (),
    env: EnvLike | None = None,
    engine: str | None = None,
    revision: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train a model on a suite's training split, by imitation of the oracle or by on-policy RL.

    It needs the `hf` extra. Under `accelerate launch`, the processes share each batch.

    Args:
        suite: A suite (its name, directory or Hub id, or a loaded one), a list of suites, or a dict from
            suites to sampling weights.
        model: A Hub id, a directory, a loaded `transformers` or PEFT model, which is trained in place, or
            None for a small new model.
        method: "sft"; the name of a function in `fairgrid.credit.methods`; "exact" or "optimal", for the
            exact advantages Aπ and A*; or your own credit function, or its "FILE.py:FUNCTION".
        out: The output directory. The trained model is its subdirectory `model`.
        prompting: What the model is shown. The default is the model's own, if fairgrid trained it;
            `Prompting(choose=True, stateless=True)` for a new model; and otherwise that of `run_eval`.
        processor: The processor or tokenizer of a loaded model; by default the one saved with it.
        processor_options: Image processor keywords and chat template variables, as for `LocalModel`.
        resume: Continue from the last checkpoint in `out`. RL may be given more `updates`.
        trackers: Any of "tensorboard" and "wandb", to log the metrics there too.
        env: The class that a hosted world may run, or its "FILE.py:Class".
        engine: The engine of a Memory Maze suite, such as "fast".
        revision: The commit, branch or tag, when the suite is a Hub id.
        **options: The other options of `fairgrid train`, such as `updates`, `learning_rate` and `lora`.

    Returns:
        The metrics of the last update and evaluation, with the paths `directory` and `model`, and
        `is_main_process`.

    Raises:
        InputError: An argument is invalid, or the credit function returned an invalid array.
        UnsupportedError: The method needs exact values that the world or the prompting does not allow.
        MissingDependencyError: The `hf` extra or a tracker is not installed.
        FairgridError: The loss is not finite, or the output cannot be written.
    """
    is_sft = isinstance(method, str) and method.strip().lower() == SFT
    config = TrainingConfig.from_options(options, is_sft)
    trackers = [validate_choice("trackers", name, TRACKERS) for name in trackers]
    if missing := [name for name in trackers if not importlib.util.find_spec(name)]:
        raise MissingDependencyError(f"the tracker {missing[0]} needs its package: pip install {missing[0]}")
    if not isinstance(out, str | os.PathLike):
        raise InputError(f"out must be a path, got {out!r:.80}")
    prompting = get_default_prompting(model) if prompting is None else resolve_prompting(prompting)
    if prompting.choose and config.max_tokens:
        raise InputError(f"max_tokens={config.max_tokens} has no effect with choose")
    with require_hf_extra():
        import accelerate
        import torch

        from fairgrid.training import directory, model_setup
        from fairgrid.training.actor import Actor
        from fairgrid.training.advantages import resolve_method
        from fairgrid.training.exact import explain_missing_exact_values
        from fairgrid.training.session import TrainingSession

    output = directory.TrainingDirectory(Path(out).expanduser())
    directory.check_output_directory(output.path, resume)
    tasks = TaskMixture(suite, prompting, env=env, engine=engine, revision=revision)
    credit_method = None if is_sft else resolve_method(method, config)
    method_name = credit_method.name if credit_method else SFT
    exact_error = next(filter(None, map(explain_missing_exact_values, tasks.sources)), None)
    _check_method(method_name, config, tasks, exact_error)

    accelerator = accelerate.Accelerator(log_with=list(trackers) or None, project_dir=output.path)
    start_record = read_model_record(model)
    record = ModelRecord(
        prompting=prompting,
        processor_options=start_record.processor_options | validate_processor_options(processor_options),
        max_tokens=config.max_tokens
        or start_record.max_tokens
        or (_NEW_MODEL_MAX_TOKENS if model is None else None),
    )
    config = dataclasses.replace(config, bf16=config.bf16 or accelerator.mixed_precision == "bf16")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.seed)  # for a new model's or an adapter's weights
        loaded = model_setup.prepare_model(model, processor, tasks, config, accelerator.device)
        is_small = is_small_model(loaded.network)
        start_sha256 = LocalModel(loaded.network, processor=loaded.processor).sha256
        lora_model = model_setup.add_lora(loaded.network, config.lora) if config.lora else None
    config = config.fill_defaults(is_sft, is_small)

    with ExitStack() as stack:
        if is_small and "OMP_NUM_THREADS" not in os.environ:  # its operations are too short to parallelise
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        actor = stack.enter_context(closing(Actor(loaded, config, accelerator, record)))
        settings: dict[str, Any] = {
            "fairgrid": fairgrid.__version__,
            "method": method_name,
            "method_sha256": credit_method and credit_method.sha256,
            "model": model_setup.describe_model(model),
            "model_sha256": start_sha256,
            "model_record": record,
            "suites": tasks.describe(),
            "config": dataclasses.asdict(config),
        }
        start = "new" if model is None else start_record.recipe or start_sha256
        labels = _make_labels(settings, start) | config.get_changes(is_sft, is_small)
        recipe = compute_sha256(msgspec.json.encode([labels, record, config.updates]))
        record = msgspec.structs.replace(record, recipe=recipe)
        actor.model = f"{output.path.resolve().name}/{directory.MODEL_DIRECTORY}"
        accelerator.wait_for_everyone()  # every process has checked the directory before it is written
        if accelerator.is_main_process:
            stack.enter_context(output.open(settings, can_change_updates=not is_sft))
            if exact_error and config.exact_tasks and config.eval_tasks:
                print_notice(f"There will be no exact metrics: {exact_error}.")
        accelerator.wait_for_everyone()
        accelerator.init_trackers("fairgrid", {k: v for k, v in settings["config"].items() if v is not None})
        for tracker in accelerator.trackers:
            stack.callback(tracker.finish)
        row = TrainingSession(actor, tasks, config, credit_method, output, labels, exact_error).run()
        if accelerator.is_main_process and lora_model:
            output.save_model(directory.ADAPTER_DIRECTORY, lora_model, loaded.processor, record)
        network = lora_model.merge_and_unload() if lora_model else loaded.network
        if accelerator.is_main_process:
            output.save_model(directory.MODEL_DIRECTORY, network, loaded.processor, record)
        accelerator.wait_for_everyone()
    paths = {"directory": str(output.path), "model": str(output.path / directory.MODEL_DIRECTORY)}
    return row | paths | {"is_main_process": accelerator.is_main_process}


def _make_labels(settings: dict[str, Any], start: str) -> dict[str, str]:
    """Return the labels of the evaluations. Reports pool the runs whose labels differ only in the seed."""
    suites = " ".join(f"{suite['name']}={suite['weight']:g}" for suite in settings["suites"])
    labels = {"method": settings["method"], "start": start[:12], "trained_on": suites}
    return labels | ({"method_sha256": settings["method_sha256"][:12]} if settings["method_sha256"] else {})


def _check_method(name: str, config: TrainingConfig, tasks: TaskMixture, exact_error: str | None) -> None:
    """Refuse a method that the worlds, the prompting or the group size cannot serve."""
    from fairgrid.credit.methods import METHODS, NEED_NO_GROUPS
    from fairgrid.training.rollout import TREES_PER_GROUP

    if name == "exact" and exact_error:
        raise UnsupportedError(f"method 'exact' needs the model's exact values: {exact_error}")
    for source in tasks.sources:
        if name in (SFT, "optimal") or config.curriculum == "length":
            require_solver(source.suite.world)
        if name == "proxmo" and "text" not in source.suite.world.observations:
            raise UnsupportedError(
                f"method 'proxmo' needs a text observation, which {source.suite.name} lacks"
            )
    needs_group = (
        config.drop_zero_variance
        or config.curriculum == "signal"
        or (name in METHODS and name not in NEED_NO_GROUPS)
    )
    if needs_group and config.group_size < 2:
        raise InputError(f"group_size must be at least 2 to compare rollouts, got {config.group_size}")
    if name == "tree-grpo" and (config.group_size % TREES_PER_GROUP or config.group_size == TREES_PER_GROUP):
        raise InputError(f"group_size must be even and at least 4 for tree-grpo, got {config.group_size}")
