"""Runs verl's own trainer in one process, without Ray, an inference server or model weights."""

import asyncio
import contextlib
import os
import pickle
import sys
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import ray
import torch
import transfer_queue as tq
import transformers
from omegaconf import OmegaConf
from transfer_queue.controller import TransferQueueController
from transfer_queue.storage.simple_storage import SimpleStorageUnit
from verl.trainer import main_ppo
from verl.trainer.ppo.v1 import get_trainer_cls
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.import_utils import load_class_from_fqn
from verl.workers.utils.losses import ppo_loss

from adapters.verl_driver import build_processor

DATA_PARALLEL_SIZE = 2  # with more than one rank, verl reorders the rows


@contextlib.contextmanager
def serve_transfer_queue():
    """Run TransferQueue's controller and storage on loopback, as threads instead of Ray actors."""
    with mock.patch.object(ray.util, "get_node_ip_address", return_value="127.0.0.1"):
        controller = TransferQueueController.__ray_actor_class__()
        storage = SimpleStorageUnit.__ray_actor_class__({})
    client = tq.TransferQueueClient("test", controller.get_zmq_server_info())
    storage_config = {"zmq_info": {"storage": storage.get_zmq_server_info()}}
    client.initialize_storage_manager(
        "SimpleStorage", OmegaConf.create(storage_config, flags={"allow_objects": True})
    )
    with mock.patch.object(tq.interface, "_TQ_CLIENT", client), mock.patch.object(tq, "init"):
        yield
    client.close()
    storage.shutdown()


def save_model_files(directory, has_vision=True):
    """Save the config and the processor of a Qwen2-VL model, or those of a Llama text model."""
    processor = build_processor()
    if has_vision:
        token_ids = {
            f"{name}_token_id": processor.tokenizer.convert_tokens_to_ids(f"<|{token}|>")
            for name, token in {
                "image": "image_pad",
                "video": "video_pad",
                "vision_start": "vision_start",
            }.items()
        }
        config = transformers.Qwen2VLConfig(architectures=["Qwen2VLForConditionalGeneration"], **token_ids)
    else:
        config, processor = transformers.LlamaConfig(architectures=["LlamaForCausalLM"]), processor.tokenizer
    config.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def compose_config(task_directory, *overrides):
    """Return the validated config that verl's command line would send to Ray."""
    arguments = ["main_ppo", "--config-dir", str(task_directory), "--config-name", "fairgrid", *overrides]
    with (
        mock.patch.object(sys, "argv", arguments),
        mock.patch.dict(os.environ, HYDRA_MAIN_MODULE=main_ppo.__name__),
        mock.patch.object(main_ppo, "run_ppo") as run_ppo,
    ):
        main_ppo.main()
    OmegaConf.resolve(config := run_ppo.call_args.args[0])
    return config


def create_worker(config, server):
    """Construct the configured manager, and then its worker's class in this process."""
    manager_class = load_class_from_fqn(config.actor_rollout_ref.rollout.agent.agent_loop_manager_class)
    return manager_class(config, server).agent_loop_workers_class.__ray_actor_class__(config, server)


class TrainedRow(NamedTuple):
    key: str
    task_id: str
    reply: str
    image_count: int
    token_weights: list[float]  # minus the loss's derivative by each token's log-probability, unaveraged


class StubActor:
    """Replaces the actor's worker group. It differentiates verl's policy loss."""

    def __init__(self, config):
        self._loss_config = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
        self._dispatch_info = {"actor": [SimpleNamespace(dp_rank=rank) for rank in range(DATA_PARALLEL_SIZE)]}
        self.rows = []

    def compute_log_prob(self, batch):
        input_ids = tq.kv_batch_get(batch.keys, batch.partition_id, ["input_ids"])["input_ids"]
        rows = [{"log_probs": -torch.ones(len(row)), "entropy": torch.ones(len(row))} for row in input_ids]
        return tq.kv_batch_put(
            batch.keys, batch.partition_id, tensordict_utils.list_of_dict_to_tensordict(rows)
        )

    def update_actor(self, batch):
        data = tq.kv_batch_get(batch.keys, batch.partition_id)
        offsets = data["input_ids"].offsets()
        log_probs = torch.full((int(offsets[-1]),), -1.0, requires_grad=True)
        tensordict_utils.assign_non_tensor(data, dp_size=1, batch_num_tokens=1, global_batch_size=len(batch))
        model_output = {"log_probs": torch.nested.nested_tensor_from_jagged(log_probs, offsets)}
        ppo_loss(self._loss_config, model_output, data)[0].backward()
        responses, tokenizer = data["responses"].unbind(), build_processor().tokenizer
        for row, (key, response) in enumerate(zip(batch.keys, responses, strict=True)):
            end = int(offsets[row + 1]) - 1  # position i predicts token i + 1
            self.rows.append(
                TrainedRow(
                    key,
                    data["env_kwargs"][row]["task_id"],
                    tokenizer.decode(response, skip_special_tokens=True),
                    len(data["multi_modal_inputs"][row].get("image_grid_thw", ())),
                    (-log_probs.grad[end - len(response) : end]).tolist(),
                )
            )
        return {"metrics": {"mfu": [0.0]}}


def run_trainer(config, server):
    """Call `fit` of verl's trainer, and return the rows that reached the loss and the logged metrics."""
    trainer, worker = get_trainer_cls(config.trainer.v1.trainer_mode)(config), create_worker(config, server)
    trainer._init_tokenizer()
    trainer._init_dataloader()
    trainer._init_dump_executor()
    trainer.global_steps, trainer.actor_rollout_wg = 0, StubActor(config)
    trainer.checkpoint_manager = mock.Mock()
    trainer.reward_loop_manager = SimpleNamespace(reward_loop_worker_handles=[])
    trainer.resource_pool_manager = SimpleNamespace(get_n_gpus=lambda: 1)

    async def generate_sequences(batch):
        for chunk in batch.chunk(2):  # as the manager sends it to two workers
            await worker.generate_sequences(pickle.loads(pickle.dumps(chunk)))
        await asyncio.gather(*worker.background_tasks)

    metrics = {}
    tracker = mock.Mock(log=lambda data, step: metrics.update(data))
    with (
        asyncio.Runner() as runner,
        mock.patch("verl.trainer.ppo.v1.trainer_base.Tracking", return_value=tracker),
    ):
        trainer.fit(SimpleNamespace(generate_sequences=lambda batch: runner.run(generate_sequences(batch))))
    return trainer.actor_rollout_wg.rows, metrics
