"""Loads or creates the model to train, and adds LoRA adapters to it."""

import os
from pathlib import Path
from typing import Any

import peft
import torch
from transformers.pytorch_utils import Conv1D

from fairgrid.errors import InputError
from fairgrid.evaluation.policies.local_weights import LoadedModel, load_model, load_processor, unwrap_model
from fairgrid.training.config import TrainingConfig
from fairgrid.training.new_model import create_model
from fairgrid.training.tasks import TaskMixture


def prepare_model(
    model: Any, processor: Any, tasks: TaskMixture, config: TrainingConfig, device: torch.device
) -> LoadedModel:
    """Return the start model on `device`, in evaluation mode, so that dropout is off."""
    if model is None:
        loaded = create_model([source.dialogue for source in tasks.sources])
    elif isinstance(model, str | os.PathLike):
        # Trainable weights stay in float32, because bfloat16 would round most small updates to zero.
        dtype = "bfloat16" if config.bf16 and config.lora else "float32"
        location = os.path.expanduser(model)  # noqa: PTH111 (Path would drop the "./" of a local directory)
        loaded = load_model(location, None, "cpu", dtype, processor, merge_adapter=True)
    else:
        if isinstance(model, peft.PeftModel) and config.lora:
            raise InputError(f"lora must be None for a model that already has an adapter, got {config.lora}")
        if processor is None and (source := getattr(model, "name_or_path", None)):
            processor = load_processor(source, model.config)
        loaded = unwrap_model(model, processor)
    loaded.network.to(device).eval()
    return loaded


def add_lora(network: Any, rank: int) -> peft.PeftModel:
    """Freeze `network`, and add adapters to every linear layer of its language model, in place."""
    decoder_modules = set(network.get_decoder().modules()) - {network.get_output_embeddings()}
    targets = {
        name: module
        for name, module in network.named_modules()
        if module in decoder_modules and isinstance(module, torch.nn.Linear | Conv1D)
    }
    is_transposed = any(isinstance(module, Conv1D) for module in targets.values())
    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules=list(targets), fan_in_fan_out=is_transposed
    )
    return peft.get_peft_model(network, config).eval()


def describe_model(model: Any) -> str:
    """Return a name for the start model that holds no absolute path."""
    if not isinstance(model, str | os.PathLike):
        return "new" if model is None else type(model).__name__
    path = Path(model).expanduser()
    return "/".join(path.resolve().parts[-2:]) if path.exists() else os.fspath(model)
