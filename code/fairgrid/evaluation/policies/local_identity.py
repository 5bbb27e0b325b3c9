"""The SHA-256 of everything in memory that determines a local model's answers."""

import hashlib
import json
from typing import Any

import torch

from fairgrid.evaluation.policies.local_chat import ChatEncoder
from fairgrid.evaluation.policies.local_encoder_cache import get_raw_bytes

# Configuration fields that change no answer.
_METADATA_FIELDS = frozenset(
    {
        *("_name_or_path", "transformers_version", "architectures", "dtype", "use_cache"),
        *("base_model_name_or_path", "revision", "peft_version", "inference_mode", "auto_mapping"),
    }
)


def get_stop_token_ids(network: Any, chat: ChatEncoder) -> list[int]:
    """The tokens that end a reply: the model's end-of-sequence tokens and the tokenizer's."""
    saved = network.generation_config.eos_token_id
    return sorted({*(saved if isinstance(saved, list) else [saved]), chat.tokenizer.eos_token_id} - {None})


def compute_model_digest(network: Any, chat: ChatEncoder) -> str:
    """Hash the weights, configuration, adapters, stop tokens and `chat.settings`, but no path or Hub id."""
    settings = [
        json.loads(network.config.to_json_string()),
        _describe_adapters(network),
        get_stop_token_ids(network, chat),
    ]
    settings = json.loads(
        json.dumps(settings, default=lambda value: sorted(value) if isinstance(value, set) else str(value)),
        object_hook=lambda fields: {key: fields[key] for key in fields.keys() - _METADATA_FIELDS},
    )
    digest = hashlib.sha256(json.dumps([settings, chat.settings], sort_keys=True).encode())
    for name, value in sorted(network.state_dict().items()):
        digest.update(name.encode())
        digest.update(get_raw_bytes(value) if torch.is_tensor(value) else repr(value).encode())
    return digest.hexdigest()


def _describe_adapters(network: Any) -> list[Any]:
    """The PEFT configurations and each adapter layer's switches, none of which is in the state dict."""
    configs = {name: config.to_dict() for name, config in getattr(network, "peft_config", {}).items()}
    layers = {
        name: [module.active_adapters, module.disable_adapters, getattr(module, "scaling", None)]
        for name, module in network.named_modules()
        if hasattr(module, "adapter_layer_names")
    }
    return [configs, layers]
