"""Which batching optimisations leave the outputs of a model's architecture unchanged."""

import inspect
from typing import Any

from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer


def computes_own_positions(model: Any) -> bool:
    """Whether the model derives multimodal position ids from the attention mask, as Qwen-VL does."""
    return hasattr(model.base_model, "get_rope_index")


def supports_batching(model: Any) -> bool:
    """Whether rows of equal length are independent. In RWKV's cached decoding step they are not."""
    return model.config.model_type != "rwkv"


def supports_padding(model: Any) -> bool:
    """Whether a left-padded row has the outputs of the unpadded row, whatever else is in the batch."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    rope_types = {each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)}
    return (
        {"cache", "position_ids"} <= set(inspect.signature(model.forward).parameters)
        and _get_cache_layer_types(model) <= {DynamicLayer, DynamicSlidingWindowLayer}  # no recurrent state
        and "longrope" not in rope_types  # its frequencies depend on the longest row
        and not getattr(config, "attn_temperature_tuning", False)  # it counts padding as positions
    )


def supports_prefix_cache(model: Any) -> bool:
    """Whether padding can also go between a cached prefix and the rest of a row."""
    # Every layer must attend to all earlier tokens, and positions must increase by one with each token.
    config = model.config.get_text_config()
    return (
        supports_padding(model)
        and _get_cache_layer_types(model) == {DynamicLayer}
        and (config is model.config or getattr(model.config, "image_token_id", None) is not None)
        and not computes_own_positions(model)
        and not any(hasattr(config, key) for key in ("cross_attention_layers", "window_size"))
    )


def _get_cache_layer_types(model: Any) -> set[type]:
    return set(map(type, DynamicCache(config=model.config).layers))
