"""Loading a `transformers` model with its processor and any PEFT adapter, or taking them from memory."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers
from transformers.utils import find_adapter_config_file, has_file

from fairgrid.errors import InputError, MissingDependencyError
from fairgrid.evaluation.policies import tile_encoder  # noqa: F401 (importing it registers its classes)
from fairgrid.validation import validate_choice

_DTYPES = ("auto", "float32", "bfloat16", "float16")


class LoadedModel(NamedTuple):
    """A `PreTrainedModel` with any adapter layers inside it, and its processor or (for text) tokenizer."""

    network: Any
    processor: Any


def load_model(
    model: str,
    revision: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    processor: Any = None,
    merge_adapter: bool = False,
) -> LoadedModel:
    """Load a model, or a PEFT adapter on its base model. No code that comes with a model is run.

    Args:
        model: A Hub id or a directory.
        revision: The commit, branch or tag of a Hub id.
        device: A torch device; by default the accelerator, if there is one.
        dtype: By default "float32" on a CPU and "auto" elsewhere.
        processor: A processor or tokenizer to use instead of the saved one.
        merge_adapter: Whether to fold an adapter into the weights, which are then all trainable.

    Returns:
        The model on `device`, and its processor.

    Raises:
        InputError: The files are missing, incomplete or of an unsupported architecture.
        MissingDependencyError: The model needs a package that is not installed.
    """
    dtype = validate_choice("dtype", dtype, (None, *_DTYPES))
    has_config = Path(model, "config.json").is_file()
    if Path(model).exists() and not (has_config or Path(model, "adapter_config.json").is_file()):
        raise InputError(
            f"{model}: is not a directory with a config.json or an adapter_config.json, "
            "as `save_pretrained` writes"
        )
    try:
        target = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        base, base_revision, adapter = model, revision, None
        if not has_config and find_adapter_config_file(model, revision=revision):
            adapter = peft.PeftConfig.from_pretrained(model, revision=revision)
            base, base_revision = adapter.base_model_name_or_path or "", adapter.revision
            if not base:
                raise InputError(f"{model}: adapter_config.json has no base_model_name_or_path")
        loading: dict[str, Any] = {"trust_remote_code": False, "revision": base_revision or "main"}
        config = transformers.AutoConfig.from_pretrained(base, **loading)
        _check_architecture(model, config)
        is_vision = _is_vision_model(config)
        if processor is None:
            processor = load_processor(base, config, base_revision)
            if adapter:
                processor = _load_adapter_processor(model, revision, processor, is_vision)
        else:
            processor = _copy_processor(processor, is_vision)
        auto: Any = (
            transformers.AutoModelForImageTextToText if is_vision else transformers.AutoModelForCausalLM
        )
        network, report = auto.from_pretrained(
            base,
            dtype=dtype or ("float32" if target.type == "cpu" else "auto"),  # most CPUs are slow at others
            output_loading_info=True,
            **loading,
        )
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{base}: lacks {len(missing)} weights, such as {missing[0]}, which would be random"
            )
        if adapter:
            network = peft.PeftModel.from_pretrained(
                network, model, revision=revision, torch_device="cpu", strict_adapter_check="error"
            )
            if merge_adapter:
                network = network.merge_and_unload().requires_grad_()
        return LoadedModel(_unwrap_adapter(model, network).to(target), processor)
    except InputError:
        raise
    except ImportError as error:
        raise MissingDependencyError(f"{model}: {' '.join(str(error).split())}") from error
    except Exception as error:  # the Hub's client, safetensors and torch each have errors of their own
        raise InputError(f"{model}: cannot be loaded: {' '.join(str(error).split()):.600}") from error


def unwrap_model(model: Any, processor: Any) -> LoadedModel:
    """Validate a model in memory. Its weights are shared with the caller, and `processor` is copied."""
    network = _unwrap_adapter("model", model)
    if not (isinstance(network, transformers.PreTrainedModel) and network.can_generate()):
        raise InputError(
            "model must be a Hub id, a directory, or a transformers or PEFT model with a language "
            f"modelling head, not {type(model).__name__}"
        )
    _check_architecture("model", network.config)
    return LoadedModel(network, _copy_processor(processor, _is_vision_model(network.config)))


def _is_vision_model(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _check_architecture(label: str, config: Any) -> None:
    is_causal = _is_vision_model(config) or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING or not is_causal:
        raise InputError(f"{label}: is a {config.model_type}, not a decoder-only text or vision model")


def _unwrap_adapter(label: str, model: Any) -> Any:
    """The base model with the adapter's layers, unless the adapter needs `PeftModel.forward` to apply."""
    if not isinstance(model, peft.PeftModel):
        return model
    config = model.active_peft_config
    if (
        config.is_prompt_learning
        or config.peft_type in (peft.PeftType.XLORA, peft.PeftType.POLY)
        or getattr(config, "alora_invocation_tokens", None)
    ):
        raise InputError(
            f"{label}: its {type(config).__name__} adds virtual tokens or routes by input; "
            "expected an adapter that only changes layers, such as plain LoRA"
        )
    return model.get_base_model()


def load_processor(source: str, config: Any, revision: str | None = None) -> Any:
    """Load the processor or tokenizer saved at `source` for a model with this `config`."""
    try:
        return _load_processor(source, revision, _is_vision_model(config))
    except (OSError, ValueError) as error:
        raise InputError(f"{source}: its processor cannot be loaded: {error!s:.600}") from error


def _load_processor(source: str, revision: str | None, is_vision: bool) -> Any:
    auto: Any = transformers.AutoProcessor if is_vision else transformers.AutoTokenizer
    return auto.from_pretrained(source, trust_remote_code=False, revision=revision or "main")


def _load_adapter_processor(adapter: str, revision: str | None, base_processor: Any, is_vision: bool) -> Any:
    """The processor or tokenizer saved with an adapter takes precedence over the base model's."""
    if is_vision and any(
        has_file(adapter, name, revision) for name in ("processor_config.json", "preprocessor_config.json")
    ):
        return _load_processor(adapter, revision, is_vision=True)
    if not has_file(adapter, "tokenizer_config.json", revision):
        return base_processor
    tokenizer = _load_processor(adapter, revision, is_vision=False)
    if not is_vision:
        return tokenizer
    base_processor.tokenizer = tokenizer
    return base_processor


def _copy_processor(processor: Any, is_vision: bool) -> Any:
    if not isinstance(
        processor, transformers.ProcessorMixin if is_vision else transformers.PreTrainedTokenizerBase
    ):
        expected = "vision model's processor" if is_vision else "text model's tokenizer"
        raise InputError(f"processor must be the {expected}, not {processor!r:.60}")
    return copy.deepcopy(processor)  # encoding sets its padding token and padding state
