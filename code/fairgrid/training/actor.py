"""The model under training, as a policy that also gives differentiable log-probabilities."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from fairgrid.errors import FairgridError
from fairgrid.evaluation.policies.base import NoReplyError
from fairgrid.evaluation.policies.local_encoder_cache import cache_encoder_outputs
from fairgrid.evaluation.policies.local_model import LocalModel
from fairgrid.evaluation.policies.local_names import Tokens
from fairgrid.evaluation.policies.local_record import ModelRecord
from fairgrid.evaluation.policies.local_runner import Completion, ModelRunner
from fairgrid.evaluation.policies.local_weights import LoadedModel
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.training.config import TrainingConfig

_MAX_CACHED_CHOICES = 2**16


class Actor(LocalModel):
    """A `LocalModel` whose caches last until `invalidate_caches`, and whose work is split among processes.

    Every process plays the same episodes. Only model calls are sharded, and their results are gathered.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        config: TrainingConfig,
        accelerator: Accelerator,
        record: ModelRecord,
    ) -> None:
        super().__init__(
            loaded.network,
            processor=loaded.processor,
            choose=bool(record.prompting and record.prompting.choose),
            max_tokens=record.max_tokens,
            temperature=config.temperature,
            batch_size=config.micro_batch_size,
            processor_options=record.processor_options,
            seed=config.seed,
        )
        self.network, self.accelerator = self.runner.network, accelerator
        self._uses_bf16, self._processor_options = config.bf16, record.processor_options
        self._is_caller_owned = False  # so that the prefix cache outlives a call
        self._choices: dict[Prompt, Completion] = {}
        has_frozen_encoder = config.lora and self.sees_pictures and accelerator.device.type == "cpu"
        self.encoder_cache = cache_encoder_outputs(self.network) if has_frozen_encoder else None

    def close(self) -> None:
        if self.encoder_cache:
            self.encoder_cache.uninstall()

    def invalidate_caches(self) -> None:
        """Discard every result that depends on the trainable weights."""
        self._choices.clear()
        self.runner.clear_prefix_cache()

    @contextmanager
    def use_autocast(self) -> Iterator[None]:
        """Run the enclosed forward passes in the configured precision."""
        with torch.autocast(self.accelerator.device.type, torch.bfloat16, enabled=self._uses_bf16):
            yield

    def get_shard[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this process's contiguous share of `items`."""
        index, count = self.accelerator.process_index, self.accelerator.num_processes
        return items[len(items) * index // count : len(items) * (index + 1) // count]

    def map_shards[T, R](self, function: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
        """Apply `function` to each process's share of `items`, without gradients, and gather the results."""
        with torch.no_grad(), self.use_autocast():
            return gather_object(function(self.get_shard(items)))

    def complete(self, prompts: Sequence[Prompt], seeds: Sequence[int]) -> list[Completion]:
        def complete_shard(pairs: Sequence[tuple[Prompt, int]]) -> list[Completion]:
            return LocalModel.complete(self, [prompt for prompt, _ in pairs], [seed for _, seed in pairs])

        if not self.scores_choices:
            return self.map_shards(complete_shard, list(zip(prompts, seeds, strict=True)))
        if len(self._choices) > _MAX_CACHED_CHOICES:
            self._choices.clear()
        if new := dict.fromkeys((prompt for prompt in prompts if prompt not in self._choices), 0):
            completions = self.map_shards(complete_shard, list(new.items()))
            if any(isinstance(completion.reply, NoReplyError) for completion in completions):
                raise FairgridError("the model's log-probabilities are NaN; lower learning_rate")
            self._choices.update(zip(new, completions, strict=True))
        return [self._choices[prompt] for prompt in prompts]

    def compute_log_probs(
        self, prompts: Sequence[Prompt], replies: Sequence[Tokens], runner: ModelRunner | None = None
    ) -> list[torch.Tensor]:
        """Return, for each prompt, the log-distribution that each token of its reply was sampled from.

        Args:
            prompts: One micro-batch.
            replies: The tokens of each reply. They are ignored when choosing, where a reply is one token
                from the vocabulary `Prompt.actions`.
            runner: Another model to use, such as a reference model.

        Returns:
            A tensor [tokens, vocabulary] for each prompt.
        """
        runner = runner or self.runner
        if self.scores_choices:
            return list((runner.score_names(prompts)[0][:, None] / self.temperature).log_softmax(-1))
        return [
            (logits / self.temperature).log_softmax(-1) for logits in runner.score_replies(prompts, replies)
        ]

    def copy_frozen_runner(self) -> ModelRunner:
        """Return a runner with the current trainable weights. Frozen weights are shared, not copied."""
        shared = [parameter for parameter in self.network.parameters() if not parameter.requires_grad]
        network = copy.deepcopy(self.network, {id(parameter): parameter for parameter in shared})
        chat = self.runner.chat
        processor = chat.processor or chat.tokenizer
        return ModelRunner(chat.model_name, network.requires_grad_(False), processor, self._processor_options)
