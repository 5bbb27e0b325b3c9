"""Real `transformers` architectures with a few thousand random weights, saved as a user's model is."""

import math

import tokenizers
import torch
import transformers

SPECIAL = ["<pad>", "<end>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
TEXT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>\n{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
PARTS = "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
VISION_TEMPLATE = TEXT_TEMPLATE.replace("{{ m.content }}", PARTS)
LONGROPE_THRESHOLD = 64
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,  # so that every token of a prompt moves the answer
}


def make_tokenizer():
    """Trained on the prompts' tokenizer, but too small to have a token for every action."""
    import fairgrid

    pieces = tokenizers.Tokenizer(tokenizers.models.BPE())
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=360, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    pieces.train_from_iterator([fairgrid.Dialogue().system], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces, pad_token="<pad>", eos_token="<end>", chat_template=TEXT_TEMPLATE
    )


def save_tiny_model(kind, directory, seed=0):
    torch.manual_seed(seed)
    tokenizer = processor = make_tokenizer()
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    text = {**SIZES, **ids, "num_key_value_heads": 1, "max_position_embeddings": 2048}
    vision = {**SIZES, "image_size": 32, "patch_size": 8}
    match kind:
        case "llama":
            config = transformers.LlamaConfig(**text)
        case "gpt2":  # learnt positions, and no chat template
            config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, initializer_range=0.3, **ids)
            tokenizer.chat_template = None
        case "mistral":  # a sliding window
            config = transformers.MistralConfig(**text, sliding_window=24)
        case "gpt_neo":  # learnt positions and a local window
            config = transformers.GPTNeoConfig(
                hidden_size=16,
                num_layers=2,
                num_heads=2,
                attention_types=[[["global", "local"], 1]],
                initializer_range=0.3,
                **ids,
            )
        case "phi3":  # other rotary frequencies above LONGROPE_THRESHOLD tokens
            rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
            config = transformers.Phi3Config(
                **text, rope_parameters=rope, original_max_position_embeddings=LONGROPE_THRESHOLD
            )
        case "rwkv":  # recurrent, and ignores the attention mask
            config = transformers.RwkvConfig(hidden_size=16, num_hidden_layers=2, context_length=2048, **ids)
        case "gemma4":  # its processor needs torchvision
            config = transformers.Gemma4Config(
                text_config=text
                | {
                    "head_dim": 8,
                    "vocab_size_per_layer_input": len(tokenizer),
                    "hidden_size_per_layer_input": 4,
                    "sliding_window": 24,
                },
                vision_config=SIZES
                | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64},
                image_token_id=2,
            )
            marks = {"image_token": "<image>", "boi_token": "<global-img>", "eoi_token": "<end_of_utterance>"}
            marks |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<fake_token_around_image>")
            tokenizer = type(tokenizer)(
                tokenizer_object=tokenizer.backend_tokenizer,
                extra_special_tokens=marks,
                **tokenizer.special_tokens_map,
            )
            processor = transformers.Gemma4Processor(
                transformers.Gemma4AudioFeatureExtractor(),
                transformers.Gemma4ImageProcessor(max_soft_tokens=70),
                tokenizer,
                transformers.Gemma4VideoProcessor(),
                chat_template=VISION_TEMPLATE,
            )
        case "idefics3":  # images cut into tiles
            config = transformers.Idefics3Config(
                vision_config=vision,
                text_config=transformers.LlamaConfig(**text),
                image_token_id=2,
                pad_token_id=0,
                initializer_range=0.3,
            )
            image_processor = transformers.Idefics3ImageProcessorPil(
                size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
            )
            processor = transformers.Idefics3Processor(
                image_processor, tokenizer, image_seq_len=4, chat_template=VISION_TEMPLATE
            )
        case "llava":  # reads the encoder's hidden states
            config = transformers.LlavaConfig(
                vision_config=transformers.CLIPVisionConfig(**vision),
                text_config=transformers.LlamaConfig(**text),
                image_token_index=2,
            )
            image_processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
            processor = transformers.LlavaProcessor(
                image_processor, tokenizer, 8, "default", VISION_TEMPLATE, num_additional_image_tokens=1
            )
        case "qwen2_vl":  # two-dimensional positions, and a processor that also wants one for video
            rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 100.0}
            config = transformers.Qwen2VLConfig(
                text_config={**text, "rope_parameters": rope},
                vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2},
                image_token_id=2,
                vision_start_token_id=3,
            )
            tokenizer = processor = type(tokenizer)(
                tokenizer_object=tokenizer.backend_tokenizer,
                chat_template=VISION_TEMPLATE,
                extra_special_tokens={"image_token": "<image>", "video_token": "<global-img>"},
                **tokenizer.special_tokens_map,
            )
            size = {"shortest_edge": 56**2, "longest_edge": 84**2}
            transformers.Qwen2VLImageProcessorPil(size=size).save_pretrained(directory)
    is_vision = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if is_vision else transformers.AutoModelForCausalLM
    auto.from_config(config).save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def build_bigram_model(transitions, special_tokens=(), template=TEXT_TEMPLATE):
    """A Llama model and its tokenizer, whose next token depends only on the last one.

    `transitions` maps a token to the probabilities of the next. The token ":" ends the generation prompt,
    and a token with no entry is followed by "<end>".
    """
    names = ["left", "right", "forward", "_", ":"]
    successors = [token for row in transitions.values() for token in row]
    tokens = dict.fromkeys(["<pad>", "<end>", "<unk>", *names, *special_tokens, *transitions, *successors])
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.add_special_tokens(list(special_tokens))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="<end>",
        unk_token="<unk>",
        chat_template=template,
    )
    size = 32
    config = transformers.LlamaConfig(
        **SIZES | {"hidden_size": size}, vocab_size=len(vocabulary), eos_token_id=1, rms_norm_eps=1e-12
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for parameter in model.model.layers.parameters():
        parameter.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(len(vocabulary), size))
    model.model.norm.weight.fill_(size**-0.5)
    model.lm_head.weight.fill_(-40)
    for token, index in vocabulary.items():
        for successor, probability in transitions.get(token, {"<end>": 1}).items():
            model.lm_head.weight[vocabulary[successor], index] = math.log(probability)
    return model, tokenizer
