import json
from pathlib import Path

import numpy as np

QUICK_RL = {"updates": 2, "tasks_per_update": 3, "group_size": 4, "eval_tasks": 0, "exact_tasks": 0}


def format_arguments(options):
    return [text for name, value in options.items() for text in (f"--{name.replace('_', '-')}", str(value))]


def read_metrics(directory):
    return [json.loads(line) for line in Path(directory, "metrics.jsonl").read_text().splitlines()]


def read_weights(model_directory):
    from safetensors.numpy import load_file

    tensors = load_file(Path(model_directory, "model.safetensors"))
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def compute_varied_credit(rollouts):
    """Nonzero advantages of both signs, for models that never get a reward."""
    return np.cos(np.arange(len(rollouts.rewards)))
