"""A small model with random weights, sized for a suite's prompts, that trains in minutes on a CPU."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from fairgrid.evaluation.policies.local_weights import LoadedModel
from fairgrid.evaluation.policies.tile_encoder import TileEncoderConfig
from fairgrid.play.dialogue.dialogue import Dialogue
from fairgrid.worlds.base import TileRenderer

_PAD, _UNKNOWN, _END, _IMAGE = _SPECIAL_TOKENS = "<pad>", "<unk>", "<end>", "<image>"
_TOKEN_PATTERN = r"</?\w+>| ?[A-Za-z_]+| ?[^ ]"  # a tag, a word, or any one character
# The system prompt is the same on every turn, so it is left out. The image follows the text, so that the
# text is a shared prefix and the reply is predicted from the image's own position.
_CHAT_TEMPLATE = (
    "{% for message in messages if message.role != 'system' %}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    "{% for part in message.content if part.type == 'image' %}<image>{% endfor %}{% endif %}"
    "{{ '<end>' if message.role == 'assistant' }}{% endfor %}"
)
_VOCABULARY_EPISODES, _VOCABULARY_TURNS = 64, 32
_UNTILED_PATCHES = 16  # along each side of an image that has no cells
_MIN_PATCHES = 3  # the kernel size of the encoder's unpadded convolution
_CONSTANT_FEATURE, _NAME_WEIGHT = 3.0, 4.0  # enough to give the names nearly all of the probability


def create_model(dialogues: Sequence[Dialogue]) -> LoadedModel:
    """Return a one-layer Llama with a convolutional encoder, or a two-layer one for text-only prompts."""
    tokenizer = _build_tokenizer(text for dialogue in dialogues for text in _iter_texts(dialogue))
    is_text_only = dialogues[0].text_only
    text_config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128 if is_text_only else 64,
        num_hidden_layers=2 if is_text_only else 1,
        num_attention_heads=4 if is_text_only else 1,
        max_position_embeddings=2**15,
        initializer_range=0.05,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=None,
    )
    if is_text_only:
        return LoadedModel(transformers.LlamaForCausalLM(text_config), tokenizer)
    rows, columns = (max(count, _MIN_PATCHES) for count in _count_cells(dialogues[0]))
    vision_config = TileEncoderConfig()
    image_processor = transformers.CLIPImageProcessor(
        size={"height": rows * vision_config.patch_size, "width": columns * vision_config.patch_size},
        resample=Image.Resampling.NEAREST,
        do_center_crop=False,
        image_mean=[0.25] * 3,
        image_std=[0.25] * 3,
    )
    # No patch of this size fits in an image, so the additional token is its only one.
    processor = transformers.LlavaProcessor(
        image_processor,
        tokenizer,
        patch_size=2**15,
        num_additional_image_tokens=1,
        chat_template=_CHAT_TEMPLATE,
    )
    config = transformers.FastVlmConfig(
        vision_config=vision_config,
        text_config=text_config,
        image_token_index=processor.image_token_id,
        image_seq_length=1,
    )
    config.update({"initializer_range": 0.15})  # of the projector from image features to tokens
    network = transformers.FastVlmForConditionalGeneration(config)
    if dialogues[0].prompting.choose:
        _initialize_output_bias(
            network, [tokenizer.encode(name)[0] for name in dialogues[0].prompter.actions]
        )
    return LoadedModel(network, processor)


@torch.no_grad()
def _initialize_output_bias(network: Any, token_ids: list[int]) -> None:
    """Raise the logits of `token_ids` after an image. The head has no bias, so a constant feature is one.

    Without it, the first updates teach the reply format by making the image features constant, and the loss
    then stays flat for hundreds of updates.
    """
    projection = network.model.multi_modal_projector.linear_2
    projection.weight[0], projection.bias[0] = 0, _CONSTANT_FEATURE
    network.lm_head.weight[token_ids, 0] = _NAME_WEIGHT


def _iter_texts(dialogue: Dialogue) -> Iterable[str]:
    """Yield the texts of the vocabulary: the rules, every reply, and the turns of some random play."""
    actions, rng = dialogue.world.actions, np.random.default_rng(0)
    yield from (dialogue.system, *"0123456789,", *(f" {digit}" for digit in range(10)))
    yield from (*dialogue.prompter.actions, *(f" {name}" for name in dialogue.prompter.actions))
    yield from map(dialogue.prompter.format_reply, actions)
    for episode in range(2 if dialogue.world.spec.is_memory_heavy else _VOCABULARY_EPISODES):
        dialogue.reset(seed=episode)
        while not dialogue.done and dialogue.turns < _VOCABULARY_TURNS:
            yield dialogue.text()
            dialogue.step(dialogue.prompter.format_reply(actions[rng.integers(len(actions))]))


def _build_tokenizer(texts: Iterable[str]) -> Any:
    splitter = tokenizers.pre_tokenizers.Split(tokenizers.Regex(_TOKEN_PATTERN), "isolated")
    pieces = {piece for text in set(texts) for piece, _ in splitter.pre_tokenize_str(text)}
    tokens = [*_SPECIAL_TOKENS, *sorted(pieces - set(_SPECIAL_TOKENS))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=_UNKNOWN))
    backend.pre_tokenizer, backend.decoder = splitter, tokenizers.decoders.Fuse()
    backend.add_special_tokens(list(_SPECIAL_TOKENS))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=_PAD,
        unk_token=_UNKNOWN,
        eos_token=_END,
        chat_template=_CHAT_TEMPLATE,
    )


def _count_cells(dialogue: Dialogue) -> tuple[int, int]:
    """Return the number of rows and columns of cells in the image."""
    dialogue.reset(seed=0)
    simulator = dialogue.env.simulator
    if dialogue.prompting.partial_view and dialogue.world.egocentric:
        columns, rows = dialogue.world.egocentric.observe(dialogue.state).shape[:2]
    elif isinstance(simulator, TileRenderer):
        rows, columns = simulator.get_tiled_frame(0).scenes.shape[1:]
    elif "width" in dialogue.state:
        rows, columns = dialogue.state["height"], dialogue.state["width"]
    else:
        rows = columns = _UNTILED_PATCHES
    return rows, columns
