"""Stock TRL `GRPOTrainer` on single turns, with the prompts of `fairgrid train` and `fairgrid eval`.

A TRL row is one token sequence with the images of its dataset row. A turn's prompt is not a prefix of the
next turn's, so a row holds one turn: a group is several replies to one recently visited prompt.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import msgspec
import numpy as np
import torch
import transformers

from fairgrid.adapters.config import AdapterConfig, parse_adapter_config
from fairgrid.adapters.rewards import get_reward_function
from fairgrid.errors import InputError, UnsupportedError
from fairgrid.evaluation.policies.base import Reply
from fairgrid.evaluation.policies.local_forward import use_eval_mode
from fairgrid.evaluation.policies.local_model import LocalModel
from fairgrid.evaluation.policies.local_names import Tokens
from fairgrid.evaluation.policies.local_record import RECORD_FILE, ModelRecord, read_model_record
from fairgrid.evaluation.policies.local_weights import load_model
from fairgrid.files import encode_pretty_json, write_bytes
from fairgrid.play.dialogue.dialogue import Dialogue
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.suite.mixture import SuitesLike
from fairgrid.suite.shipped import DEFAULT_SUITE
from fairgrid.validation import validate_float, validate_int

_MAX_EPISODES_PER_ROUND, _MAX_TURNS_PER_ROUND = 2**12, 2**16
_REQUIRED_CONFIG = {
    "shuffle_dataset": False,  # its buffer would hold turns of outdated weights
    "world_size": 1,  # each process would play its own episodes, and split the groups
    # `LocalModel` samples from the whole softmax, so other values of these would be ignored.
    "top_p": 1.0,
    "top_k": 0,
    "min_p": None,
    "repetition_penalty": 1.0,
    "generation_kwargs": None,
    "chat_template_kwargs": None,
    "use_vllm": False,
    "use_transformers_continuous_batching": False,
}


class SampledReply(NamedTuple):
    """A reply as `Dialogue.step` takes it, with its generated tokens."""

    text: str | None
    cut_off: bool = False
    tokens: Tokens = ()


class Turn(NamedTuple):
    """A task and the text and `cut_off` flag of each earlier reply, which determine a prompt."""

    task_id: str
    replies: tuple[tuple[str | None, bool], ...] = ()


def prepare_trainer_arguments(
    model: str | os.PathLike[str],
    suite: SuitesLike = DEFAULT_SUITE,
    *,
    episodes_per_round: int = 32,
    turns_per_round: int = 320,
    **options: Any,
) -> dict[str, Any]:
    """Load a model, and configure `GRPOTrainer` to train it on the turns that it visits in training tasks.

    Args:
        model: A directory or Hub id. If fairgrid trained it, its prompting is the default.
        suite: A shipped name, a directory, a Hub id, a loaded suite, or a mixture as a list or dict.
        episodes_per_round: The number of episodes to play with the current weights when rows run out.
        turns_per_round: The number of dataset rows to sample from the turns of those episodes.
        **options: The settings in docs/trainers.md. With `advantage`, a reply's reward is its exact
            advantage. Otherwise it is the return from that turn on, with the current model playing.

    Returns:
        The keyword arguments of `GRPOTrainer`, except for `args`, which must set `max_steps` and
        `shuffle_dataset=False`.

    Raises:
        InputError: An argument is invalid, or the model cannot be loaded.
        UnsupportedError: TRL's training pass would compute other probabilities than those sampled from.
    """
    validate_int("episodes_per_round", episodes_per_round, _MAX_EPISODES_PER_ROUND + 1, 1)
    validate_int("turns_per_round", turns_per_round, _MAX_TURNS_PER_ROUND + 1, 1)
    record = read_model_record(model)
    config = parse_adapter_config(
        {"suite": suite, "split": "train", "prompting": record.prompting, **options}
    )
    if config.split != "train":
        raise InputError(f"split must be 'train', got {config.split!r}; validate with `fairgrid eval --hf`")
    record = msgspec.structs.replace(record, prompting=config.prompting, recipe=None)
    location = os.path.expanduser(model)  # noqa: PTH111 (Path would drop the "./" of a local directory)
    network, processor = load_model(location, dtype="float32", merge_adapter=True)
    for module in network.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0  # TRL's training pass runs in training mode
    policy = LocalModel(
        network,
        processor=processor,
        max_tokens=1 if config.prompting.choose else record.max_tokens,
        temperature=1.0,  # until the trainer sets its own
        processor_options=record.processor_options,
    )
    dialogue = config.make_dialogue()
    dialogue.reset(seed=0)
    _check_model(policy, dialogue.prompt(), config.prompting.choose)
    rollout = TurnRollout(config, policy)
    rows = rollout.iter_rows(episodes_per_round, turns_per_round)
    # `IterableDataset.from_generator` would pickle the model to hash it.
    stream = datasets.Dataset.from_dict({"prompt": [None]}).to_iterable_dataset().repeat(None)
    return {
        "model": network,
        "processing_class": processor,
        "train_dataset": stream.map(lambda _: next(rows)),
        "rollout_func": rollout,
        "reward_funcs": get_turn_rewards,
        "callbacks": [_TrainerCallback(rollout, record)],
    }


def get_turn_rewards(turn_reward: list[float], **columns: Any) -> list[float]:
    """Return the rewards that `TurnRollout` computed, as a TRL reward function."""
    return turn_reward


class TurnRollout:
    """A `rollout_func`. It receives only a row's prompt, which therefore holds a `Turn` as JSON.

    Args:
        config: The suite, prompting and reward settings.
        policy: A free-text policy that shares its weights with the trainer's model.
    """

    def __init__(self, config: AdapterConfig, policy: LocalModel) -> None:
        self._config, self._policy = config, policy
        self._reward_function = get_reward_function(config)
        self._dialogues: list[Dialogue] = []

    def apply_trainer_config(self, args: Any) -> None:
        """Take the temperature of a `GRPOConfig`, or raise InputError if a field is unsupported."""
        # A reply of `choose` has no stop token, so TRL counts it as truncated.
        choose_config = {"mask_truncated_completions": False} if self._config.prompting.choose else {}
        for name, expected in (_REQUIRED_CONFIG | choose_config).items():
            if (value := getattr(args, name)) != expected:
                raise InputError(f"GRPOConfig.{name} must be {expected} for single turns, got {value!r}")
        self._policy.temperature = validate_float("GRPOConfig.temperature", args.temperature, minimum=0.01)

    def iter_rows(self, episode_count: int, turn_count: int) -> Iterator[dict[str, Any]]:
        """Repeatedly play `episode_count` episodes, and yield `turn_count` of their turns as dataset rows."""
        task_ids = [self._config.tasks.task_ids[index] for index in self._config.epoch]
        while True:
            rng, visited = _make_rng(), []
            turns = [Turn(task_ids[index]) for index in rng.integers(len(task_ids), size=episode_count)]
            dialogues = self._replay_turns(turns)
            for index, prompt, reply in self._iter_replies(dialogues, rng):
                visited.append((turn := turns[index], prompt))
                turns[index] = Turn(turn.task_id, (*turn.replies, (reply.text, reply.cut_off)))
                dialogues[index].step(reply.text, cut_off=reply.cut_off)
            for index in rng.choice(len(visited), turn_count, replace=turn_count > len(visited)):
                yield make_row(*visited[index])

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """Sample and score one reply for each of `prompts`, which TRL has already repeated into groups."""
        self.apply_trainer_config(trainer.args)
        rng, turns = _make_rng(), list(map(parse_turn, prompts))
        distinct_turns = list(dict.fromkeys(turns))
        dialogues = dict(zip(distinct_turns, self._replay_turns(distinct_turns), strict=True))
        turn_prompts = [dialogues[turn].prompt() for turn in turns]
        replies = self._sample_replies(turn_prompts, rng)
        pairs = [(dialogues[turn], reply) for turn, reply in zip(turns, replies, strict=True)]
        if self._config.advantage is None:
            rewards = self._sample_returns([dialogue.branch() for dialogue, _ in pairs], replies, rng)
        else:
            advantages = {pair: self._play_reply(pair[0].branch(), pair[1]) for pair in dict.fromkeys(pairs)}
            rewards = [advantages[pair] for pair in pairs]
        columns = _encode_rows(self._policy, turn_prompts, [reply.tokens for reply in replies])
        return columns | {"turn_reward": rewards}

    def _replay_turns(self, turns: Sequence[Turn]) -> list[Dialogue]:
        """Return a dialogue at each of `turns`. The next call reuses the dialogues."""
        self._dialogues += [self._config.make_dialogue() for _ in turns[len(self._dialogues) :]]
        for dialogue, turn in zip(self._dialogues, turns, strict=False):
            dialogue.reset(task_id=turn.task_id)
            for text, cut_off in turn.replies:
                dialogue.step(text, cut_off=cut_off)
        return self._dialogues[: len(turns)]

    def _sample_replies(self, prompts: Sequence[Prompt], rng: np.random.Generator) -> list[SampledReply]:
        replies = []
        for reply, tokens in self._policy.complete(prompts, rng.integers(2**63, size=len(prompts)).tolist()):
            assert isinstance(reply, Reply)
            # With `choose`, a reply is one token and has no stop token.
            replies.append(
                SampledReply(reply.text, reply.cut_off and not self._config.prompting.choose, tokens)
            )
        return replies

    def _play_reply(self, dialogue: Dialogue, reply: SampledReply) -> float:
        return self._reward_function.play(dialogue, reply.text, reply.cut_off)[1]

    def _sample_returns(
        self, dialogues: list[Dialogue], replies: list[SampledReply], rng: np.random.Generator
    ) -> list[float]:
        """Play `replies` and then the policy until each episode ends, and return the sums of the rewards."""
        returns = [self._play_reply(*pair) for pair in zip(dialogues, replies, strict=True)]
        for index, _, reply in self._iter_replies(dialogues, rng):
            returns[index] += self._play_reply(dialogues[index], reply)
        return returns

    def _iter_replies(
        self, dialogues: list[Dialogue], rng: np.random.Generator
    ) -> Iterator[tuple[int, Prompt, SampledReply]]:
        """Yield a dialogue's index, prompt and reply, which the caller must play, until all are done."""
        while active := [index for index, dialogue in enumerate(dialogues) if not dialogue.done]:
            prompts = [dialogues[index].prompt() for index in active]
            yield from zip(active, prompts, self._sample_replies(prompts, rng), strict=True)


def make_row(turn: Turn, prompt: Prompt) -> dict[str, Any]:
    """Return the dataset row of a turn. TRL's training pass reads the images from it."""
    messages = [{"role": "user", "content": msgspec.json.encode(turn).decode()}]
    return {"prompt": messages, "images": prompt.images}


def parse_turn(messages: list[dict[str, Any]]) -> Turn:
    """Return the turn in the prompt of a dataset row."""
    content = messages[0]["content"]  # TRL converts it to a list of parts if the row has images
    return msgspec.json.decode(content if isinstance(content, str) else content[-1]["text"], type=Turn)


def _make_rng() -> np.random.Generator:
    """Derive a generator from torch's, which TRL seeds and checkpoints."""
    return np.random.default_rng(int(torch.randint(2**62, ())))


def _encode_rows(policy: LocalModel, prompts: list[Prompt], replies: list[Tokens]) -> dict[str, list[Any]]:
    """Return the token columns of a `rollout_func`. Equal pairs of prompt and reply are computed once."""
    runner, rows = policy.runner, {}
    image_token_id = getattr(runner.network.config, "image_token_id", None)
    pairs = list(dict.fromkeys(zip(prompts, replies, strict=True)))
    for start in range(0, len(pairs), policy.batch_size):
        batch = pairs[start : start + policy.batch_size]
        batch_prompts = [prompt for prompt, _ in batch]
        # A sampled image token has no image, so the training pass would raise. The loss ends before it.
        lengths = [(*reply, image_token_id).index(image_token_id) for _, reply in batch]
        completions = [
            reply[:length] or (runner.chat.tokenizer.pad_token_id,)
            for (_, reply), length in zip(batch, lengths, strict=True)
        ]
        inputs = runner.chat.encode_for_generation(batch_prompts)
        with torch.no_grad(), use_eval_mode(runner.network):
            logits = runner.score_replies(batch_prompts, completions)
        for index, completion in enumerate(completions):
            log_probs = (logits[index] / policy.temperature).log_softmax(1)
            rows[batch[index]] = {
                "prompt_ids": inputs["input_ids"][index][inputs["attention_mask"][index].bool()].tolist(),
                "completion_ids": list(completion),
                "logprobs": log_probs[range(len(completion)), completion].tolist(),
                "env_mask": [int(lengths[index] > 0)] * len(completion),
            }
    ordered = [rows[pair] for pair in zip(prompts, replies, strict=True)]
    return {name: [row[name] for row in ordered] for name in ordered[0]}


def _check_model(policy: LocalModel, prompt: Prompt, choose: bool) -> None:
    """Raise UnsupportedError if TRL's training pass or `choose` would differ from `policy` on `prompt`."""
    chat, network = policy.runner.chat, policy.runner.network
    if chat.options:
        raise UnsupportedError(
            f"the model's image processor options must be empty, because TRL's training pass omits them, got "
            f"{chat.options}; move them from its {RECORD_FILE} to its image processor's configuration"
        )
    input_ids = chat.encode_for_generation([prompt])["input_ids"]
    if choose:
        inputs, [names] = chat.encode_for_scoring([prompt])
        if max(map(len, names.canonical)) > 1 or not input_ids.equal(inputs["input_ids"]):
            raise UnsupportedError(
                f"prompting.choose must be False for this model: each of {prompt.actions} must be one token "
                f"that directly follows the generation prompt, got the tokens {names.canonical}"
            )
    # TRL pads on the left and passes no position ids, which changes the output of absolute positions.
    tokens = torch.tensor([chat.tokenizer.encode(prompt.text, add_special_tokens=False)[:8]])
    unpadded = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    padded = {name: torch.nn.functional.pad(value, (8, 0)) for name, value in unpadded.items()}
    padded["input_ids"][:, :8] = chat.tokenizer.pad_token_id
    with torch.no_grad():
        expected, actual = (
            network(**transformers.BatchFeature(inputs).to(network.device)).logits[0, -1].softmax(0)
            for inputs in (unpadded, padded)
        )
    if (distance := (expected - actual).abs().sum().item()) > 1e-3:
        raise UnsupportedError(
            f"model must be invariant to TRL's left padding, as with rotary positions, got a "
            f"{network.config.model_type} whose next-token probabilities change by {distance:.3g} in total"
        )


class _TrainerCallback(transformers.TrainerCallback):
    """Validates the `GRPOConfig`, and saves the prompt record with the model, for `fairgrid eval --hf`."""

    def __init__(self, rollout: TurnRollout, record: ModelRecord) -> None:
        self._rollout, self._content = rollout, encode_pretty_json(record)

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._rollout.apply_trainer_config(args)
        Path(args.output_dir).mkdir(parents=True, exist_ok=True)
        write_bytes(Path(args.output_dir, RECORD_FILE), self._content)

    def on_save(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        write_bytes(Path(args.output_dir, f"checkpoint-{state.global_step}", RECORD_FILE), self._content)
