"""A scripted server for verl's agent loops, and the conformance driver. verl is imported on use."""

import asyncio
import functools
import os
import re
import tempfile

import pyarrow.parquet as pq

from adapters.drivers import EpisodeResult, make_model_input
from fairgrid.adapters.verl import write_tasks
from fairgrid.play.dialogue.prompting import resolve_prompting

os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # a Ray call must fail instead of starting a cluster

MESSAGE_PATTERN = re.compile(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", re.DOTALL)
IMAGE_PATTERN = re.compile(r"<\|vision_start\|>(?:<\|image_pad\|>)+<\|vision_end\|>")
SPECIAL_TOKENS = [
    f"<|{name}|>" for name in ("im_end", "im_start", "image_pad", "video_pad", "vision_start", "vision_end")
]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think>' if open_thought }}{% endif %}"
)


@functools.cache
def build_processor():
    """Return a Qwen2-VL processor with a small byte-level vocabulary and at most 9 tokens per image."""
    import transformers

    from evaluation.policies.tiny_models import make_tokenizer

    tokenizer = make_tokenizer()
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    tokenizer.eos_token, tokenizer.chat_template = "<|im_end|>", CHAT_TEMPLATE
    image_processor = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 56**2, "longest_edge": 84**2})
    video_processor = transformers.Qwen2VLVideoProcessor()
    return transformers.Qwen2VLProcessor(image_processor, tokenizer, video_processor, CHAT_TEMPLATE)


class ScriptedServer:
    """Replaces verl's `LLMServerClient`. `respond(episode_index, turn_index)` returns each reply.

    A reply is a string, or a string and a stop reason. The episodes of each task are numbered from 0.
    """

    def __init__(self, respond):
        self.respond, self.tokenizer = respond, build_processor().tokenizer
        self.requests = {}  # by request id: the (role, text) pairs and the images of each turn

    async def generate(self, request_id, *, prompt_ids, sampling_params, image_data, mm_processor_kwargs):
        from verl.workers.rollout.replica import TokenOutput

        turns = self.requests.setdefault(request_id, [])
        turns.append((MESSAGE_PATTERN.findall(self.tokenizer.decode(prompt_ids)), image_data or []))
        group_ids = [key for key, other_turns in self.requests.items() if other_turns[0] == turns[0]]
        reply = self.respond(group_ids.index(request_id), len(turns) - 1)
        text, stop_reason = (reply, "completed") if isinstance(reply, str) else reply
        token_ids = self.tokenizer.encode(text) + [self.tokenizer.eos_token_id] * (stop_reason == "completed")
        return TokenOutput(
            token_ids=token_ids,
            log_probs=[-1.0] * len(token_ids),
            stop_reason=stop_reason,
            extra_fields=dict.fromkeys(["global_steps", "min_global_steps", "max_global_steps"], 0),
        )


def run_loop(options, task_id, replies, split="validation", turn_limit=None, template_options=None):
    """Play one episode, and return its outputs and the server's requests."""
    from omegaconf import OmegaConf
    from verl.experimental.agent_loop.agent_loop import DictConfigWrap

    from fairgrid.adapters.verl.loop import DialogueLoop

    prompting = resolve_prompting(options.get("prompting"), text_only=options.get("text_only"))
    rollout = {"prompt_length": 4096, "multi_turn": {"max_assistant_turns": turn_limit}}
    config = OmegaConf.create(
        {
            "actor_rollout_ref": {"rollout": rollout},
            "data": {"apply_chat_template_kwargs": template_options or {}},
            "fairgrid": options | {"prompting": prompting.to_dict()},
        }
    )
    server = ScriptedServer(lambda _, turn_index: replies[turn_index])
    processor = None if prompting.text_only else build_processor()

    async def run_episode():
        arguments = server, server.tokenizer, processor, None, DictConfigWrap(config.data)
        loop = DialogueLoop(DictConfigWrap(config), *arguments)
        return await loop.run({}, env_kwargs={"task_id": task_id}, extra_info={"split": split})

    return asyncio.run(run_episode()), *server.requests.values()


class VerlDriver:
    def list_task_ids(self, options):
        with tempfile.TemporaryDirectory() as directory:
            rows = pq.read_table(write_tasks(directory, **options)[1])["env_kwargs"].to_pylist()
        return [row["task_id"] for row in rows]

    def play(self, options, task_id, replies):
        outputs, requests = run_loop(options, task_id, replies)
        model_inputs, systems = [], set()
        for ((_, system), (_, user)), images in requests:
            text, image_count = IMAGE_PATTERN.subn("", user)
            assert image_count == len(images)
            systems.add(system)
            model_inputs.append(make_model_input(text, *images))
        is_success = outputs[-1].extra_fields["reward_extra_info"]["acc"] == 1
        return EpisodeResult([outputs[-1].reward_score], is_success, model_inputs, *systems)
