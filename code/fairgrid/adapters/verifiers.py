"""Any suite as a taskset, env and harness for verifiers."""

import functools
import json
import ssl
from collections.abc import Iterator
from typing import Any, Literal, Self

from fairgrid.adapters.config import CONFIG_KEYS, AdapterConfig, parse_adapter_config
from fairgrid.adapters.rewards import get_reward_function
from fairgrid.errors import MissingDependencyError
from fairgrid.play.dialogue.prompting import Prompting
from fairgrid.suite.shipped import DEFAULT_SUITE

try:
    import verifiers.v1 as vf
    from openai import AsyncOpenAI, DefaultAsyncHttpxClient
    from pydantic import field_validator, model_validator
    from verifiers.v1.dialects.chat import message_to_wire
except ImportError as error:
    raise MissingDependencyError("this needs verifiers: `pip install '.[verifiers]'` in a clone") from error

_get_ssl_context = functools.cache(ssl.create_default_context)  # loading certificates is slower than a turn


class SuiteConfig(vf.TasksetConfig):
    """The settings that `vf-run` takes as `--env.taskset.NAME`."""

    suite: str | list[str] | dict[str, float] = DEFAULT_SUITE
    """A shipped name, a directory, or a Hub id. A list of them, or a dict of their weights, is a mixture."""
    split: Literal["train", "validation"] = "validation"
    revision: str | None = None
    """The commit, branch or tag, when the suite is a Hub id."""
    arguments: dict[str, Any] = {}  # noqa: RUF012 (Pydantic copies it)
    """The world's arguments. Any that differ from the suite's give a derived task set."""
    env: str | None = None
    """The class, as FILE.py:Class, that a hosted world may run."""
    prompting: dict[str, Any] | str | None = None
    """A prompt's name, such as balrog, or the fields of a Prompting."""
    text_only: bool | None = None
    """Send a text description instead of an image."""
    tag: str | None = None
    """The tag that a reply puts around its action."""
    advantage: str | None = None
    """Replace the world's rewards with this policy's exact advantage: optimal, random or epsilon:E."""

    @field_validator("suite", mode="before")
    @classmethod
    def _parse_mixture(cls, suite: Any) -> Any:
        """Decode a JSON list or dict, which vf-run leaves as text because the field also accepts a string."""
        return json.loads(suite) if isinstance(suite, str) and suite.startswith(("[", "{")) else suite

    @field_validator("prompting", mode="before")
    @classmethod
    def _convert_prompting(cls, prompting: Any) -> Any:
        return prompting.to_dict() if isinstance(prompting, Prompting) else prompting

    def load_adapter_config(self) -> AdapterConfig:
        return parse_adapter_config(self.model_dump(include=set(CONFIG_KEYS)))

    @model_validator(mode="after")
    def _validate_playable(self) -> Self:
        """Fail during option parsing, the only phase in which vf-run prints a concise error."""
        (adapter_config := self.load_adapter_config()).make_dialogue().close()
        get_reward_function(adapter_config)
        return self


class SuiteTask(vf.Task[vf.TaskData, vf.State, vf.TaskConfig]):
    """A task id and the system prompt. The state stays in the env, where no harness can read it."""


class SuiteTaskset(vf.Taskset[SuiteTask, SuiteConfig]):
    """The tasks of one split."""

    @functools.cached_property
    def adapter_config(self) -> AdapterConfig:
        return self.config.load_adapter_config()

    def load(self) -> Iterator[SuiteTask]:
        config = self.adapter_config
        for task_id in map(config.tasks.task_ids.__getitem__, config.epoch):
            system = config.get_prompter(task_id).system if config.prompting.system_role else None
            data = vf.TaskData(id=task_id, name=task_id[:12], system_prompt=system)
            yield SuiteTask(data, self.config.task)


class TurnHarness(vf.Harness[vf.HarnessConfig]):
    """Sends one request per turn from this process. The built-in harnesses resend all earlier turns."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def resume(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
        messages: vf.Messages,
        tool_interception_url: str | None = None,
    ) -> vf.ProgramResult:
        turn = data.model_copy(update={"prompt": messages})
        return await self.launch(ctx, trace, runtime, endpoint, secret, mcp_urls, turn)

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> vf.ProgramResult:
        assert isinstance(data.prompt, list)
        system = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
        body = {"model": ctx.model, "messages": [*system, *map(message_to_wire, data.prompt)]}
        # `endpoint` is verifiers' own server, which adds the sampling settings and records the reply.
        http_client = DefaultAsyncHttpxClient(verify=_get_ssl_context(), trust_env=False)
        async with AsyncOpenAI(
            base_url=endpoint, api_key=secret, timeout=None, http_client=http_client
        ) as client:
            await client.post("/chat/completions", body=body, cast_to=str)
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")


class SuiteEnvConfig(vf.EnvConfig):
    """The env config, with a local runtime."""

    # The model runs no code, so it needs no sandbox; verifiers would rent a remote one by default.
    agent: vf.AgentConfig = vf.AgentConfig(runtime=vf.SubprocessConfig())


class SuiteEnv(vf.Env[SuiteEnvConfig]):
    """Plays one dialogue per task, and records its reward and metrics in the trace."""

    async def run(self, task: vf.Task, agents: vf.Agents) -> None:
        assert isinstance(self.taskset, SuiteTaskset)
        reward_function, turn_rewards = get_reward_function(self.taskset.adapter_config), list[float]()
        with self.taskset.adapter_config.make_dialogue() as dialogue:
            dialogue.reset(task_id=task.data.id)
            async with agents.agent.interaction(task) as interaction:
                trace = interaction.trace
                while not dialogue.done:
                    messages = [item for item in dialogue.prompt().messages() if item["role"] != "system"]
                    segment = await interaction.turn(messages)
                    if segment.terminated:
                        break
                    cut_off = trace.calls[-1].finish_reason == "length"
                    turn_rewards.append(reward_function.play(dialogue, segment.last_reply, cut_off)[1])
            if not trace.ok:  # a failed server says nothing about the model
                return
            trace.record_reward("reward", sum(turn_rewards) + reward_function.get_early_stop_reward(dialogue))
            counts = {"success": dialogue.success, "steps": dialogue.steps, "invalid": dialogue.invalid}
            trace.record_metrics(counts | dialogue.world.scorer.get_metrics(dialogue.state))
            metadata: dict[str, Any] = {
                "suite_digest": dialogue.env.task_suite.digest,
                "prompt": dialogue.version,
            }
            if self.taskset.adapter_config.advantage:
                metadata |= {"rewards": reward_function.name, "turn_rewards": turn_rewards}
            trace.info["fairgrid"] = metadata
