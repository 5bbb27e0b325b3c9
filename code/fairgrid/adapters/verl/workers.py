"""The classes that verl's config names. Importing this module registers the loop and the estimator.

verl imports `Manager` in the process that computes advantages, and Ray imports `Worker` in each process that
runs loops. verl only logs an exception of a loop and drops its episode, so these classes do the validation.
"""

from typing import Any

import ray
import transfer_queue as tq
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ, AgentLoopWorkerTQ
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from fairgrid.adapters.rewards import get_reward_function
from fairgrid.adapters.verl.credit import NAME
from fairgrid.adapters.verl.estimator import TRAIN_PARTITION, resolve_configured_method
from fairgrid.adapters.verl.loop import get_chat_encoder, get_turn_limit, parse_settings
from fairgrid.errors import InputError

_BaseWorker: Any = AgentLoopWorkerTQ.__ray_actor_class__  # Ray forbids subclassing the decorated class


class Worker(_BaseWorker):
    """verl's agent-loop worker, which also validates the tasks and lets the estimator identify each turn."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._split_configs = parse_settings(self.config)
        train = self._split_configs["train"]
        if self.processor is None and not train.prompting.text_only:
            raise InputError(
                f"{NAME}.prompting.text_only must be true, because verl has no image processor for "
                f"{self.config.actor_rollout_ref.model.path}, got false"
            )
        train.make_dialogue().close()
        get_reward_function(train)
        get_turn_limit(self.config)
        get_chat_encoder(self.tokenizer, self.processor, self.config.data)

    async def generate_sequences(self, batch: Any) -> None:
        """Start the episodes of `batch`, or raise InputError if it would train on a validation task."""
        is_validation = "validate" in batch and batch["validate"]
        for row in range(len(batch)) if "agent_name" in batch else ():
            if batch["agent_name"][row] == NAME:
                split = batch["extra_info"][row]["split"] if is_validation else "train"
                self._split_configs[split].tasks.get_index(batch["env_kwargs"][row]["task_id"])
        await super().generate_sequences(batch)

    async def _agent_loop_postprocess(self, output: Any, validate: bool, **columns: Any) -> None:
        await super()._agent_loop_postprocess(output, validate, **columns)
        # verl's own estimators and its validation group rows by `uid`, so they need it unchanged.
        if isinstance(output, list) and not validate and self.config.algorithm.adv_estimator == NAME:
            keys = [f"{columns['uid']}_{columns['session_id']}_{turn}" for turn in range(len(output))]
            fields = list_of_dict_to_tensordict([{"uid": key} for key in keys])
            await tq.async_kv_batch_put(keys, TRAIN_PARTITION, fields)


class Manager(AgentLoopManagerTQ):
    """verl's agent-loop manager, with `Worker` as its worker."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.agent_loop_workers_class = ray.remote(Worker)
        if self.config.algorithm.adv_estimator == NAME:
            resolve_configured_method(self.config.algorithm)  # fails before the first rollout
