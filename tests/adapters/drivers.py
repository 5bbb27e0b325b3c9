"""A common test interface to the adapters, each called as its trainer calls it.

`list_task_ids` lists the validation tasks in the trainer's order. `play` sends every reply, even after the
episode has ended.
"""

import asyncio
import base64
import io
import tempfile
import threading
import uuid
from contextlib import contextmanager
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import fairgrid
from adapters.model_server import serve
from fairgrid.adapters import trl, vagen, verl_agent
from fairgrid.adapters.config import parse_adapter_config


class ModelInput(NamedTuple):
    text: str
    pixels: bytes | None


class EpisodeResult(NamedTuple):
    rewards: list[float]  # per step, or only the sum if the trainer takes one reward per episode
    success: bool
    seen: list[ModelInput]  # the model's input before each reply
    system: str | None = None


def make_model_input(text, image=None):
    return ModelInput(text, None if image is None else np.asarray(image).tobytes())


def decode_model_input(content):
    """Return the `ModelInput` of a user message's content in OpenAI's format."""
    if isinstance(content, str):
        return make_model_input(content)
    return make_model_input(content[1]["text"], decode_data_url(content[0]["image_url"]["url"]))


def decode_data_url(url):
    return Image.open(io.BytesIO(base64.b64decode(strip_prefix("data:image/png;base64,", url))))


def strip_prefix(prefix, text):
    assert text.startswith(prefix)
    return text[len(prefix) :]


def with_validation_split(options):
    return options | {"split": "validation"}


class TrlDriver:
    def list_task_ids(self, options):
        return list(trl.prompt_dataset(**with_validation_split(options))["task_id"])

    def play(self, options, task_id, replies):
        environment = trl.Environment(**options)
        environment.reset(task_id=task_id, prompt=[])
        environment.act("junk left over from an earlier rollout")
        contents = [
            environment.reset(task_id=task_id, prompt=[]),
            *(environment.act(action=reply) for reply in replies),
        ]
        model_inputs = [
            make_model_input(content)
            if isinstance(content, str)
            else make_model_input(content[1]["text"], content[0]["image"])
            for content in contents
        ]
        system, user = trl.prompt_dataset(**with_validation_split(options))[0]["prompt"]
        assert (system["role"], user) == ("system", {"role": "user", "content": ""})
        return EpisodeResult(
            [environment.get_reward()], trl.success([environment]) == [1], model_inputs, system["content"]
        )


class VagenDriver:
    def list_task_ids(self, options):
        async def reset_all():
            count = len(parse_adapter_config(with_validation_split(options)).tasks)
            return [
                (await vagen.Environment(with_validation_split(options)).reset(seed))[1]["task_id"]
                for seed in range(count)
            ]

        return asyncio.run(reset_all())

    def play(self, options, task_id, replies):
        async def run_episode():
            environment = vagen.Environment(with_validation_split(options) | {"tag": "action"})
            first, _ = await environment.reset(
                parse_adapter_config(with_validation_split(options)).tasks.get_index(task_id)
            )
            return (
                await environment.system_prompt(),
                first,
                [await environment.step(reply) for reply in replies],
            )

        system, first, steps = asyncio.run(run_episode())
        model_inputs = []
        for item in (first, *(step[0] for step in steps)):
            images = item.get("multi_modal_input", {}).get("<image>", [])
            model_inputs.append(
                make_model_input(strip_prefix("<image>\n" * len(images), item["obs_str"]), *images)
            )
        return EpisodeResult(
            [sum(step[1] for step in steps)], steps[-1][3]["success"], model_inputs, system["obs_str"]
        )


class VerlAgentDriver:
    def make_manager(self, options, max_steps=1000):
        config = {
            "data": {"train_batch_size": 1},
            "env": {"seed": 0, "max_steps": max_steps, "rollout": {"n": 1}, "fairgrid": options},
        }
        return verl_agent.make_envs(config)[1]

    def list_task_ids(self, options):
        with tempfile.TemporaryDirectory() as directory:
            rows = pq.read_table(verl_agent.write_tasks(directory, **options)[1])["env_kwargs"].to_pylist()
        manager = self.make_manager(options)
        batches = [rows[start : start + 100] for start in range(0, len(rows), 100)]
        return [info["task_id"] for batch in batches for info in manager.reset(kwargs=batch)[1]]

    def play(self, options, task_id, replies):
        manager = self.make_manager(options)
        first, _ = manager.reset(kwargs=np.array([{"task_id": task_id}]))
        steps = [manager.step([reply]) for reply in replies]
        system = parse_adapter_config(with_validation_split(options)).make_dialogue().system
        prefix = f"{system}\n\n" + "<image>\n" * (first["image"] is not None)
        model_inputs = [
            make_model_input(strip_prefix(prefix, item["text"][0]), item["image"])
            for item in (first, *(step[0] for step in steps))
        ]
        metrics = manager.success_evaluator(total_infos=[[step[3][0] for step in steps]], total_batch_list=[])
        return EpisodeResult(
            [step[1].item() for step in steps], metrics["success_rate"].item() == 1, model_inputs, system
        )


class VerifiersDriver:
    def make_env(self, options, **agent):
        from verifiers.v1.utils.loaders import load_environment, resolve_env_config

        return load_environment(
            resolve_env_config({"taskset": {"id": "fairgrid-tasks", **options}, "agent": agent})
        )

    def list_task_ids(self, options):
        return [task.data.id for task in self.make_env(options).taskset]

    def run_trace(self, env, task_id, respond):
        import verifiers.v1 as vf

        async def run_episode(url):
            client = vf.EvalClientConfig(base_url=url, api_key_var="UNSET_TEST_KEY")
            (task,) = env.taskset.include(ids=[task_id])
            async with env.serving():
                return await env.run_episode(task, vf.ModelContext("m", client, vf.SamplingConfig()))

        with serve(respond) as url:
            (trace,) = asyncio.run(run_episode(url)).traces
        return trace

    def play(self, options, task_id, replies):
        model_inputs, systems = [], set()

        def respond(request):
            assert request.keys() == {"model", "messages"}
            system, user = request["messages"]
            systems.add(system["content"])
            model_inputs.append(decode_model_input(user["content"]))
            return replies[len(model_inputs) - 1]

        trace = self.run_trace(self.make_env(options), task_id, respond)
        return EpisodeResult([trace.reward], trace.metrics["success"] == 1, model_inputs, *systems)


class OpenEnvDriver:
    @contextmanager
    def serve(self, options, max_sessions=8, ping_timeout=60):
        """Run the server in a thread, and yield its URL."""
        from fairgrid.adapters.openenv_server import create_app, create_server, open_listener

        app = create_app(parse_adapter_config(with_validation_split(options)), max_sessions)
        server = create_server(app, ping_timeout)
        with open_listener("127.0.0.1", 0) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
            try:
                yield url
            finally:
                server.should_exit = True
                thread.join()

    def request(self, url, body=None):
        """Send `body` as a POST request, or a GET request if it is None."""
        import requests

        with requests.Session() as session:
            session.trust_env = False  # no proxy
            return session.request("GET" if body is None else "POST", url, json=body)

    def list_task_ids(self, options):
        with self.serve(options) as url:
            tasks = self.request(f"{url}/fairgrid/tasks", {"split": "validation"}).json()["tasks"]
        return [task["task_id"] for task in tasks]

    def play(self, options, task_id, replies):
        from openenv import GenericEnvClient

        with self.serve(options) as url, GenericEnvClient(url).sync() as client:
            results, rewards = [client.reset(split="validation", task_id=task_id)], []
            for reply in replies:
                if results[-1].done:
                    with pytest.raises(RuntimeError, match="the episode has ended"):
                        client.step({"reply": reply})
                    rewards.append(0)
                else:
                    results.append(client.step({"reply": reply}))
                    rewards.append(results[-1].reward)
            state = client.state()
        assert state["episode_reward"] == pytest.approx(sum(rewards))
        assert state["success"] == results[-1].observation["success"]
        systems, users = zip(*(result.observation["messages"] for result in results), strict=True)
        model_inputs = [decode_model_input(user["content"]) for user in users]
        return EpisodeResult(rewards, state["success"], model_inputs, *{item["content"] for item in systems})


class InspectDriver:
    eval_options = MappingProxyType({"display": "log", "log_realtime": False, "ctl_server": False})

    def list_task_ids(self, options):
        from fairgrid.adapters.inspect_ai import make_task

        return [sample.id for sample in make_task(**options).dataset]

    def run_eval(self, options, respond, **arguments):
        """Return the log of an evaluation. `respond(messages)` returns a text or a `ModelOutput`."""
        import inspect_ai
        from inspect_ai.model import ModelOutput, ModelUsage, get_model

        from fairgrid.adapters.inspect_ai import make_task

        def generate(messages, *_):
            if isinstance(output := respond(messages), str):
                output = ModelOutput.from_content("mockllm", output)
            # Without usage, the mock model would download a tokenizer.
            output.usage = ModelUsage(input_tokens=90, output_tokens=10, total_tokens=100)
            return output

        model = get_model("mockllm/model", custom_outputs=generate, memoize=False)
        (log,) = inspect_ai.eval(make_task(**options), model, **self.eval_options, **arguments)
        return log

    def play(self, options, task_id, replies):
        model_inputs, systems = [], set()

        def respond(messages):
            system, user = messages
            systems.add(system.text)
            images = [decode_data_url(part.image) for part in user.content_list if part.type == "image"]
            model_inputs.append(make_model_input(user.text, *images))
            return replies[len(model_inputs) - 1]

        log = self.run_eval(options, respond, sample_id=task_id, log_samples=False)
        means = {score.name: score.metrics["mean"].value for score in log.results.scores}
        return EpisodeResult([means["reward"]], means["success"] == 1, model_inputs, *systems)


class MinariDriver:
    """Has no model, so it receives the actions that the replies name, and records no model inputs."""

    def list_task_ids(self, options):
        from fairgrid.adapters.minari import export_oracle

        dataset = export_oracle(f"test-{uuid.uuid4()}-v0", options["suite"], "validation")
        return [
            item["options"]["task_id"]
            for item in dataset.storage.get_episode_metadata(dataset.episode_indices)
        ]

    def play(self, options, task_id, replies):
        from fairgrid.adapters.minari import export_episodes

        suite = fairgrid.load_suite(options["suite"])
        rows = [
            {
                "task_id": task_id,
                "actions": [fairgrid.parse_action(reply, suite.world.actions) for reply in replies],
            }
        ]
        (episode,) = export_episodes(f"test-{uuid.uuid4()}-v0", rows, suite)
        return EpisodeResult(episode.rewards.tolist(), episode.infos["success"][-1], [])
