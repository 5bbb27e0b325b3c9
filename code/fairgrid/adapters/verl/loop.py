"""The agent loop: one `Dialogue` episode, with one output per turn."""

import functools
from collections.abc import Mapping
from typing import Any

import msgspec
from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register
from verl.utils.profiler import simple_timer

from fairgrid.adapters.config import AdapterConfig
from fairgrid.adapters.rewards import get_reward_function
from fairgrid.adapters.verl.credit import NAME, EpisodeRecord
from fairgrid.adapters.verl_tasks import parse_split_configs
from fairgrid.errors import EpisodeError
from fairgrid.evaluation.policies.local_chat import ChatEncoder
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.validation import validate_int


def parse_settings(trainer_config: Any) -> dict[str, AdapterConfig]:
    """Return the config of each split, from the key `fairgrid` of verl's full config."""
    return parse_split_configs(OmegaConf.to_container(trainer_config[NAME], resolve=True), NAME)


def get_turn_limit(trainer_config: Any) -> int | None:
    """Return the validated `multi_turn.max_assistant_turns` of verl's full config."""
    limit = trainer_config.actor_rollout_ref.rollout.multi_turn.max_assistant_turns
    return None if limit is None else validate_int("multi_turn.max_assistant_turns", limit, start=1)


@functools.lru_cache(4)  # verl constructs a loop per episode
def get_chat_encoder(tokenizer: Any, processor: Any, data_config: Any) -> ChatEncoder:
    """Return the encoder whose escaping and decoding are those of `fairgrid eval --hf`."""
    return ChatEncoder(tokenizer.name_or_path, processor or tokenizer, data_config.apply_chat_template_kwargs)


def _decode_reply(chat: ChatEncoder, token_ids: list[int]) -> str:
    """Return the text before the stop token, or "" if it is all inside a thought that the prompt opened."""
    has_stop_token = not chat.tokenizer.decode(token_ids[-1:], skip_special_tokens=True)
    reply = chat.decode_reply(token_ids[:-1] if has_stop_token else token_ids)
    return "" if chat.is_unfinished_thought(reply) else reply


@register(NAME)
class DialogueLoop(AgentLoopBase):
    """Plays the task of a row of `write_tasks`. The model receives the prompts of `fairgrid eval`."""

    async def run(
        self,
        sampling_params: dict[str, Any],
        *,
        env_kwargs: Mapping[str, Any],
        extra_info: Mapping[str, Any],
        **other_columns: Any,
    ) -> list[AgentLoopOutput]:
        """Play one episode.

        Args:
            sampling_params: The server's sampling parameters.
            env_kwargs: The row's `task_id`.
            extra_info: The row's `split`, which must contain the task.
            **other_columns: Unused.

        Returns:
            One output per turn. The first has the `EpisodeRecord`, and the last has the return and the
            metrics, which verl copies to the others.
        """
        config, turn_limit = parse_settings(self.config)[extra_info["split"]], get_turn_limit(self.config)
        reward_function, record = get_reward_function(config), EpisodeRecord()
        chat, outputs = get_chat_encoder(self.tokenizer, self.processor, self.data_config), []
        with config.make_dialogue() as dialogue:
            dialogue.reset(task_id=env_kwargs["task_id"])
            record.append_state(dialogue)
            while not dialogue.done and dialogue.turns != turn_limit:
                output, is_cut_off = await self._generate_turn(dialogue.prompt(), chat, sampling_params)
                outputs.append(output)
                reply = _decode_reply(chat, output.response_ids)
                record.append_turn(dialogue, *reward_function.play(dialogue, reply, is_cut_off))
            record.rewards[-1] += reward_function.get_early_stop_reward(dialogue)
        outputs[0].extra_fields[NAME] = msgspec.to_builtins(record)
        outputs[-1].reward_score = sum(record.rewards)
        # verl reports `acc` as the main validation metric.
        metrics = {"acc": float(dialogue.success), "steps": dialogue.steps, "invalid": dialogue.invalid}
        outputs[-1].extra_fields["reward_extra_info"] = metrics
        return outputs

    async def _generate_turn(
        self, prompt: Prompt, chat: ChatEncoder, sampling_params: dict[str, Any]
    ) -> tuple[AgentLoopOutput, bool]:
        """Return the output of one turn, and whether its reply reached the token limit."""
        images, processor_options = prompt.images or None, self._get_mm_processor_kwargs()
        self._assert_mm_supported(bool(images))
        messages = [
            each | {"content": chat.escape_content(**each)} for each in prompt.messages("transformers")
        ]
        prompt_ids = await self.ct_build_initial_tokens(messages, images=images)
        with simple_timer("generate_sequences", metrics := dict[str, Any]()):
            generated = await self.server_manager.generate(
                request_id=prompt.episode,  # routes an episode's turns to one server, for its prefix cache
                prompt_ids=prompt_ids,
                sampling_params=dict(sampling_params),
                image_data=images,
                mm_processor_kwargs=processor_options,
            )
        if not generated.token_ids or generated.stop_reason in ("abort", "aborted"):
            raise EpisodeError(
                f"the server must complete each reply, got {len(generated.token_ids)} tokens with "
                f"stop_reason={generated.stop_reason!r}"
            )
        output = AgentLoopOutput(
            prompt_ids=prompt_ids,
            response_ids=generated.token_ids,
            response_mask=[1] * len(generated.token_ids),
            response_logprobs=generated.log_probs or None,
            routed_experts=generated.routed_experts,
            multi_modal_data={"images": images} if images else {},
            mm_processor_kwargs=processor_options,
            num_turns=2 * (len(prompt.earlier) + 1),
            metrics=metrics,
            extra_fields=dict(generated.extra_fields),  # with the weight versions, for staleness control
        )
        return output, generated.stop_reason == "length"
