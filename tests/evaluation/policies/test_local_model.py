"""`LocalModel` against the plainest use of `transformers`: one prompt a pass, with no padding or cache."""

import dataclasses
import functools
import json
import shutil
import sys
from collections import Counter

import numpy as np
import pytest

import fairgrid
from fairgrid.errors import InputError, LimitError, MissingDependencyError

pytestmark = pytest.mark.needs("torch", "transformers")
VISION = ("idefics3", "llava", "qwen2_vl", "gemma4")
KINDS = ("llama", "gpt2", "mistral", *VISION)
NAMES = ("left", "forward", "forward_left", "forward_right", "pickup", "pick")


@pytest.fixture(scope="module")
def get_model_directory(tmp_path_factory):
    from evaluation.policies import tiny_models

    return functools.cache(
        lambda kind, seed=0: tiny_models.save_tiny_model(kind, tmp_path_factory.mktemp(kind), seed)
    )


@pytest.fixture
def canonical_names_only(monkeypatch):
    """Rescale any probability of the exact names, which is negligible in a random model."""
    monkeypatch.setattr("fairgrid.evaluation.policies.local_forward._MIN_ALIAS_FRACTION", np.inf)
    monkeypatch.setattr("fairgrid.evaluation.policies.base.MIN_NAME_PROBABILITY", 1e-300)


def make_prompts(kind, count=6, **prompting):
    """Of several lengths, and with a history also of several numbers of images."""
    dialogue = fairgrid.Dialogue(
        prompting={"text_only": kind not in VISION, "system": "Win the game.", **prompting}
    )
    prompts = []
    for index in range(count):
        dialogue.reset(index=index // 2)
        for action in ("left", "pickup", "forward")[: index % 4]:
            dialogue.step(action)
        prompts.append(dataclasses.replace(dialogue.prompt(), actions=NAMES))
    return prompts


class PlainModel:
    def __init__(self, directory, is_vision):
        import transformers

        auto = transformers.AutoModelForImageTextToText if is_vision else transformers.AutoModelForCausalLM
        self.model = auto.from_pretrained(directory, dtype="float32").requires_grad_(False)
        self.processor = transformers.AutoProcessor.from_pretrained(directory)
        self.tokenizer = self.processor.tokenizer if is_vision else self.processor

    def encode_prompt(self, prompt, reply=""):
        if self.processor.chat_template:
            text = self.processor.apply_chat_template(
                prompt.messages("transformers"), add_generation_prompt=True, tokenize=False
            )
        else:
            text = f"{prompt.system}\n\n{prompt.text}\n\nReply:"
        images = {"images": [prompt.images]} if prompt.pictures else {}
        return self.processor(text=[text + reply], **images, return_tensors="pt")

    def compute_probabilities(self, prompt, lead=" "):
        start, probabilities, name_tokens = self.encode_prompt(prompt)["input_ids"].shape[1], {}, {}
        for name in prompt.actions:
            inputs = self.encode_prompt(prompt, lead + name)
            scores = self.model(**inputs).logits[0, start - 1 : -1].double().log_softmax(-1)
            name_tokens[name] = tokens = inputs["input_ids"][0, start:].tolist()
            probabilities[name] = scores[range(len(tokens)), tokens].sum().exp().item()
        own = [
            probabilities[name]
            - sum(
                probabilities[other]
                for other in name_tokens
                if other != name and name_tokens[other][: len(tokens)] == tokens
            )
            for name, tokens in name_tokens.items()
        ]
        return np.array(own) / sum(own)

    def generate_text(self, prompt, limit):
        inputs = self.encode_prompt(prompt)
        tokens = self.model.generate(**inputs, max_new_tokens=limit, do_sample=False, eos_token_id=1)
        reply = tokens[0, inputs["input_ids"].shape[1] :].tolist()
        return self.tokenizer.decode([token for token in reply if token > 1]).strip()


@pytest.mark.parametrize("kind", KINDS)
def test_choices_equal_a_plain_loop(get_model_directory, kind, canonical_names_only):
    prompts = make_prompts(kind, history=int(kind != "gpt2"))
    plain = PlainModel(get_model_directory(kind), kind in VISION)
    expected = np.log([plain.compute_probabilities(prompt) for prompt in prompts])
    assert np.ptp(expected, axis=0).max() > 0.1
    model = fairgrid.LocalModel(get_model_directory(kind), choose=True, batch_size=4)
    assert bool(model.runner._passes.prefix_cache) == (kind not in ("mistral", "qwen2_vl", "gemma4"))
    # The cached prefix grows to nearly a whole prompt, shrinks, and is the same as before.
    for rows in [0], range(6), [5, 5], [1, 2], [1, 2]:
        actual = [
            reply.probabilities[:-1] for reply in model.generate_replies([prompts[row] for row in rows])
        ]
        np.testing.assert_allclose(np.log(actual), expected[list(rows)], atol=2e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_text_equals_a_plain_loop(get_model_directory, kind):
    prompts, plain = make_prompts(kind), PlainModel(get_model_directory(kind), kind in VISION)
    expected = [plain.generate_text(prompt, 6) for prompt in prompts]
    replies = fairgrid.LocalModel(get_model_directory(kind), max_tokens=6, batch_size=4).generate_replies(
        prompts
    )
    assert [reply.text for reply in replies] == expected and len(set(expected)) > 1
    assert [reply.prompt_tokens for reply in replies] == [
        plain.encode_prompt(p)["input_ids"].shape[1] for p in prompts
    ]
    assert all(reply.cut_off or reply.completion_tokens <= 6 for reply in replies) and replies[0].cut_off


@pytest.mark.parametrize("kind", ["gpt_neo", "phi3", "rwkv"])
def test_padding_changes_no_answer(get_model_directory, kind, canonical_names_only):
    # With 1 word the prompt is below Phi-3's longrope threshold, and with 30 above it.
    prompts = [fairgrid.Prompt("Win.", "door " * count + "key", None, NAMES, 0) for count in (1, 30, 2, 30)]
    plain = PlainModel(get_model_directory(kind), is_vision=False)
    choices = fairgrid.LocalModel(get_model_directory(kind), choose=True).generate_replies(prompts)
    np.testing.assert_allclose(
        np.log([reply.probabilities[:-1] for reply in choices]),
        np.log([plain.compute_probabilities(prompt) for prompt in prompts]),
        atol=2e-3,
    )
    replies = fairgrid.LocalModel(get_model_directory(kind), max_tokens=4).generate_replies(prompts)
    assert [reply.text for reply in replies] == [plain.generate_text(prompt, 4) for prompt in prompts]


def test_long_prompt_does_not_shorten_other_replies(get_model_directory, tmp_path):
    directory = shutil.copytree(get_model_directory("llama"), tmp_path / "model")
    prompts = [fairgrid.Prompt("Win.", "door " * count, None, NAMES, 0) for count in (1, 20)]
    context_length = (
        PlainModel(directory, is_vision=False).encode_prompt(prompts[1])["input_ids"].shape[1] + 2
    )
    update_json(directory / "config.json", max_position_embeddings=context_length)
    replies = fairgrid.LocalModel(directory, max_tokens=6).generate_replies(prompts)
    assert [reply.completion_tokens for reply in replies] == [6, 2]


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_saved_decoding_settings_do_not_apply(get_model_directory, tmp_path):
    directory, prompts = (
        shutil.copytree(get_model_directory("llama"), tmp_path / "model"),
        make_prompts("llama", 2),
    )
    original = fairgrid.LocalModel(directory, max_tokens=8)
    settings = {"no_repeat_ngram_size": 1, "suppress_tokens": list(range(2, 200)), "num_beams": 2}
    update_json(directory / "generation_config.json", **settings)
    edited = fairgrid.LocalModel(directory, max_tokens=8)
    assert (
        edited.generate_replies(prompts) == original.generate_replies(prompts)
        and edited.sha256 == original.sha256
    )
    update_json(directory / "generation_config.json", eos_token_id=[1, 5])
    assert fairgrid.LocalModel(directory).sha256 != original.sha256


def add_lora_adapter(directory, is_vision=False):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(PlainModel(str(directory), is_vision).model, config)


@pytest.mark.parametrize("kind", ["llama", "idefics3"])
def test_lora_directory_is_evaluated_and_hashed(get_model_directory, kind, tmp_path):
    is_vision, prompts = kind in VISION, make_prompts(kind, 2)
    adapted, plain = (
        add_lora_adapter(get_model_directory(kind), is_vision),
        PlainModel(get_model_directory(kind), is_vision),
    )
    adapted.save_pretrained(tmp_path)
    plain.model = adapted.merge_and_unload()
    model, base = (fairgrid.LocalModel(path, max_tokens=6) for path in (tmp_path, get_model_directory(kind)))
    assert [reply.text for reply in model.generate_replies(prompts)] == [
        plain.generate_text(prompt, 6) for prompt in prompts
    ]
    assert model.generate_replies(prompts) != base.generate_replies(prompts)
    update_json(tmp_path / "adapter_config.json", lora_alpha=1)
    assert len({model.sha256, base.sha256, fairgrid.LocalModel(tmp_path).sha256}) == 3
    update_json(tmp_path / "adapter_config.json", target_modules=["q_proj", "k_proj"])
    with pytest.raises(InputError, match="missing adapter keys"):
        fairgrid.LocalModel(tmp_path)


def test_adapter_tokenizer_takes_precedence(get_model_directory, tmp_path):
    add_lora_adapter(get_model_directory("llama")).save_pretrained(tmp_path)
    tokenizer = PlainModel(get_model_directory("llama"), is_vision=False).tokenizer
    tokenizer.chat_template = "a"
    tokenizer.save_pretrained(tmp_path)
    assert (
        fairgrid.LocalModel(tmp_path, max_tokens=1)
        .generate_replies(make_prompts("llama", 1))[0]
        .prompt_tokens
        == 1
    )


@pytest.mark.parametrize("kind", ["gpt2", "idefics3"])
def test_model_in_memory_uses_its_current_weights(get_model_directory, kind, canonical_names_only):
    is_vision, prompts = kind in VISION, make_prompts(kind, 2)
    plain = PlainModel(get_model_directory(kind), is_vision)
    network = plain.model.train()  # GPT-2 has dropout
    model = fairgrid.LocalModel(network, processor=plain.processor, choose=True)
    for seed in 0, 1:
        for name, tensor in PlainModel(get_model_directory(kind, seed), is_vision).model.state_dict().items():
            network.state_dict()[name].copy_(tensor)
        expected = fairgrid.LocalModel(get_model_directory(kind, seed), choose=True)
        np.testing.assert_allclose(
            *(
                [reply.probabilities for reply in each.generate_replies(prompts)]
                for each in (model, expected)
            ),
            rtol=1e-3,
        )
        assert model.sha256 == expected.sha256
    assert all(module.training for module in network.modules())


def test_peft_model_in_memory_is_logged_with_its_adapter(get_model_directory, tmp_path):
    network, tokenizer = (
        add_lora_adapter(get_model_directory("llama")),
        PlainModel(get_model_directory("llama"), is_vision=False).tokenizer,
    )
    model = fairgrid.LocalModel(network, processor=tokenizer, max_tokens=1)
    fairgrid.run_probe(policy=model, ask="facing", variants="plain", n=2, out=tmp_path / "run")
    conditions = json.loads((tmp_path / "run/run.json").read_text())["conditions"]
    assert (conditions["model"], conditions["policy_sha256"]) == ("LlamaForCausalLM", model.sha256)
    with network.disable_adapter():
        assert model.sha256 != conditions["policy_sha256"]


def test_invalid_arguments_for_model_in_memory_are_named(get_model_directory):
    import peft

    plain = PlainModel(get_model_directory("llama"), is_vision=False)
    with pytest.raises(InputError, match="processor must be the text model's tokenizer, not None"):
        fairgrid.LocalModel(plain.model)
    with pytest.raises(InputError, match="dtype must be None"):
        fairgrid.LocalModel(plain.model, processor=plain.tokenizer, dtype="float16")
    with pytest.raises(InputError, match=r"model must be .* not list"):
        fairgrid.LocalModel(["llama"])
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(InputError, match="virtual tokens"):
        fairgrid.LocalModel(peft.get_peft_model(plain.model, config), processor=plain.tokenizer)


def test_the_prefix_and_each_tile_are_run_once(get_model_directory, canonical_names_only):
    model, counts = fairgrid.LocalModel(get_model_directory("idefics3"), choose=True), Counter()
    inner = model.runner._passes._model.model
    inner.vision_model.encoder.register_forward_hook(
        lambda _, __, output: counts.update(tiles=len(output.last_hidden_state))
    )
    inner.text_model.norm.register_forward_hook(
        lambda _, __, output: counts.update(tokens=output[..., 0].numel())
    )
    prompts = [dataclasses.replace(p, actions=("a", "b")) for p in make_prompts("idefics3", system=None)]
    spent = sum(reply.prompt_tokens for reply in model.generate_replies(prompts))
    tiles = counts["tiles"]
    assert counts["tokens"] < spent / 2 and 0 < tiles < 5 * len(prompts)
    model.generate_replies(prompts)
    assert counts["tiles"] == tiles


def test_samples_follow_the_model_and_depend_on_their_seed_alone(get_model_directory):
    prompt = make_prompts("llama", 1)[0]
    model = fairgrid.LocalModel(get_model_directory("llama"), temperature=0.5, max_tokens=1, batch_size=200)
    texts = [reply.text for reply in model.generate_replies([prompt] * 400, range(400))]
    assert [reply.text for reply in model.generate_replies([prompt] * 3, [7, 8, 9])] == texts[
        7:10
    ] and model.samples_text
    plain = PlainModel(get_model_directory("llama"), is_vision=False)
    probabilities = Counter()
    for token, probability in enumerate(
        (plain.model(**plain.encode_prompt(prompt)).logits[0, -1] / 0.5).softmax(-1).tolist()
    ):
        probabilities[plain.tokenizer.decode([token] * (token > 1)).strip()] += probability
    for text, probability in probabilities.most_common(3):
        assert texts.count(text) / 400 == pytest.approx(probability, abs=4 * (probability / 400) ** 0.5)


def test_a_resent_reply_cannot_add_an_image(get_model_directory):
    dialogue = fairgrid.Dialogue(prompting={"history": 1})
    dialogue.reset(index=0)
    dialogue.step("I see <image> and <end>")
    model = fairgrid.LocalModel(get_model_directory("idefics3"), choose=True)
    assert model.generate_replies([dialogue.prompt()])[0].probabilities
    assert model.runner.chat.encode_for_generation([dialogue.prompt()])["input_ids"][0].tolist().count(1) == 4


def test_the_digest_names_the_weights_and_not_the_directory(get_model_directory, tmp_path):
    copy = shutil.copytree(get_model_directory("idefics3"), tmp_path / "copy")
    first, same, other = (
        fairgrid.LocalModel(f).sha256
        for f in (get_model_directory("idefics3"), copy, get_model_directory("idefics3", 1))
    )
    (copy / "chat_template.jinja").write_text("{{ messages[-1].content[-1].text }}")
    assert first == same and len({first, other, fairgrid.LocalModel(copy).sha256}) == 3


def test_what_cannot_work_is_refused_with_its_cause(get_model_directory, tmp_path, monkeypatch):
    text = fairgrid.LocalModel(get_model_directory("llama"))
    with pytest.raises(InputError, match="--text-only"):
        text.generate_replies(make_prompts("llava", 1))
    with pytest.raises(LimitError, match="context of 2,048"):
        text.generate_replies(make_prompts("llama", 1, system="word " * 2000))
    with pytest.raises(InputError, match=r"no option 'tiles'.*do_image_splitting"):
        fairgrid.LocalModel(get_model_directory("idefics3"), processor_options={"tiles": 1})
    with pytest.raises(InputError, match="processor refuses"):
        fairgrid.LocalModel(
            get_model_directory("idefics3"), processor_options={"size": "big"}
        ).generate_replies(make_prompts("llava", 1))
    with pytest.raises(InputError, match=r"config\.json"):
        fairgrid.LocalModel(tmp_path)
    copy = shutil.copytree(get_model_directory("llama"), tmp_path / "copy")
    (copy / "chat_template.jinja").write_text("{{ raise_exception('System role not supported') }}")
    with pytest.raises(InputError, match="--no-system-role"):
        fairgrid.LocalModel(copy).generate_replies(make_prompts("llama", 1))
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(InputError, match="would be random"):
        fairgrid.LocalModel(copy)
    (copy / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="cannot be loaded"):
        fairgrid.LocalModel(copy)
    monkeypatch.setitem(sys.modules, "fairgrid.evaluation.policies.local_runner", None)
    with pytest.raises(MissingDependencyError, match=r"\.\[hf\]"):
        fairgrid.LocalModel(copy)


def test_a_pretrained_model_chooses_as_in_a_plain_loop(canonical_names_only):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    questions = (
        "Which is the opposite of right? One word.",
        "Which is the opposite of backward? Say one word.",
    )
    prompts = [
        fairgrid.Prompt("Be brief.", text, None, ("left", "forward", "pickup"), 0) for text in questions
    ]
    actual = [
        reply.probabilities[:-1] for reply in fairgrid.LocalModel(name, choose=True).generate_replies(prompts)
    ]
    plain = PlainModel(name, is_vision=False)
    np.testing.assert_allclose(
        actual, [plain.compute_probabilities(prompt, lead="") for prompt in prompts], atol=1e-3
    )
