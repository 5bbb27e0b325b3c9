"""Training speed

One GRPO update of 16 `doorkey-8x8` tasks × 8 rollouts, in CPU-seconds on one thread. The start model is
`--new-model` after a short SFT run. The plain loop plays the same `Dialogue`s, calls the model's processor
and `forward` on each turn's batch, and backpropagates through every turn in batches of 256. It gets the
same episodes and, to the stated relative error, the same gradient. The text row uses the text-only new
model, with a nonzero advantage on every turn. TRL's `GRPOTrainer` generates and trains on 1,024 one-token
completions of that update's prompts, with no environment, and its time is scaled to the update's number of
turns. Memory is the peak resident size of a training process that makes one update.
"""

import contextlib
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import accelerate
import datasets
import numpy as np
import torch
from timing import print_section, print_table
from trl import GRPOConfig, GRPOTrainer

import fairgrid
from fairgrid.credit.methods import grpo
from fairgrid.evaluation.policies.local_record import read_model_record
from fairgrid.evaluation.policies.local_weights import load_model
from fairgrid.training.actor import Actor
from fairgrid.training.advantages import resolve_method
from fairgrid.training.config import TrainingConfig
from fairgrid.training.learner import Learner
from fairgrid.training.rl import PolicyGradientTrainer
from fairgrid.training.rollout import Group, sample_episodes
from fairgrid.training.tasks import TaskMixture

TASK_COUNT, GROUP_SIZE, BATCH_SIZE = 16, 8, 256
TRL_TURNS = 1024
TIMED_UPDATE = 2  # the first one compiles kernels and initialises libraries


def create_rng():
    return np.random.default_rng([0, 2, TIMED_UPDATE])  # the stream of that update in `train`


def time_fairgrid(model, method=grpo):
    """Return the update's CPU time, its metrics, its gradient and its prompts."""
    config = TrainingConfig.from_options({"exact_tasks": 0, "max_grad_norm": 1e9}, False).fill_defaults(
        False, True
    )
    record = read_model_record(model)
    actor = Actor(load_model(model), config, accelerate.Accelerator(), record)
    learner, tasks = Learner(actor, config), TaskMixture("doorkey-8x8", record.prompting)
    trainer = PolicyGradientTrainer(actor, learner, tasks, config, resolve_method(method, config), None)
    start_weights = learner.flatten_parameters()

    def restore_weights():
        torch.nn.utils.vector_to_parameters(start_weights.clone(), learner.parameters.values())
        actor.invalidate_caches()

    trainer.run_update(1)
    restore_weights()
    start = time.process_time()
    metrics = trainer.run_update(TIMED_UPDATE)
    seconds, gradient, rng = time.process_time() - start, learner.flatten_gradient(), create_rng()
    restore_weights()
    groups = [Group.create(*task) for task in tasks.sample(TASK_COUNT, rng)]
    episodes = sample_episodes(groups, GROUP_SIZE, actor, rng)
    return seconds, metrics, gradient, [turn.prompt for episode in episodes for turn in episode.turns]


def time_plain_loop(model):
    """Return the CPU time and the gradient of the same update, without merging or caches."""
    (network, processor), prompting = load_model(model), read_model_record(model).prompting
    optimizer, rng = torch.optim.AdamW(network.parameters(), 1e-4), create_rng()
    task_ids = [task_id for _, task_id in TaskMixture("doorkey-8x8", prompting).sample(TASK_COUNT, rng)]
    dialogues = [fairgrid.Dialogue(prompting=prompting) for _ in range(TASK_COUNT * GROUP_SIZE)]
    names = dialogues[0].prompter.actions
    name_ids = processor.tokenizer.convert_tokens_to_ids(list(names))

    def compute_log_probs(prompts):
        texts = processor.apply_chat_template([prompt.messages("transformers") for prompt in prompts])
        images = [prompt.images for prompt in prompts]
        inputs = processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt")
        position_ids = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
        logits = network(**inputs, position_ids=position_ids, use_cache=False, logits_to_keep=1).logits
        return logits[:, -1, name_ids].double().log_softmax(-1)

    start, turns = time.process_time(), [[] for _ in dialogues]
    for index, dialogue in enumerate(dialogues):
        dialogue.reset(task_id=task_ids[index // GROUP_SIZE])
    while active := [index for index, dialogue in enumerate(dialogues) if not dialogue.done]:
        prompts = [dialogues[index].prompt() for index in active]
        rng.integers(2**63, size=len(active))  # `train` draws seeds here, which choosing does not use
        with torch.no_grad():
            probabilities = torch.nn.functional.pad(compute_log_probs(prompts).exp(), (0, 1))
        for index, prompt, action in zip(
            active, prompts, rng.multinomial(1, probabilities).argmax(1), strict=True
        ):
            dialogues[index].step(names[action])
            turns[index].append((prompt, action))
    rollouts = fairgrid.Rollouts.of(
        [each.rewards for each in dialogues], np.arange(len(dialogues)) // GROUP_SIZE
    )
    for batch in itertools.batched(zip(itertools.chain(*turns), grpo(rollouts), strict=True), BATCH_SIZE):
        log_probs = compute_log_probs([prompt for (prompt, _), _ in batch])
        chosen = log_probs[range(len(batch)), [action for (_, action), _ in batch]]
        (-(torch.tensor([advantage for _, advantage in batch]) * chosen).sum() / len(dialogues)).backward()
    optimizer.step()
    return time.process_time() - start, torch.cat(
        [parameter.grad.flatten() for parameter in network.parameters()]
    )


def time_trl(model, prompts, directory):
    """Return the CPU time of a `GRPOTrainer` step on one-token completions, scaled to `len(prompts)`."""
    batch_count = TRL_TURNS // BATCH_SIZE
    rows = [{"prompt": prompt.messages()} for prompt in prompts[: batch_count * BATCH_SIZE : GROUP_SIZE]]
    config = GRPOConfig(
        output_dir=directory,
        max_steps=1,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=batch_count,
        max_completion_length=1,
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        reward_funcs=lambda completions, **_: [float(index % 2) for index in range(len(completions))],
    )
    start = time.process_time()
    with contextlib.redirect_stdout(sys.stderr):
        trainer.train()
    return (time.process_time() - start) * len(prompts) / (batch_count * BATCH_SIZE)


def train_start_model(directory, updates, batch_size=None, **prompting):
    prompting |= {"choose": True, "stateless": True}
    options = {"updates": updates, "batch_size": batch_size, "eval_tasks": 0, "prompting": prompting}
    return fairgrid.run_training(method="sft", out=directory, **options)["model"]


def measure_peak_memory(model, task_count, directory):
    """The child reads its own peak, because `ru_maxrss` would include this process's."""
    options = {"model": model, "method": "grpo", "updates": 1, "tasks_per_update": task_count}
    options |= {"eval_tasks": 0, "exact_tasks": 0, "out": str(directory / f"memory-{task_count}")}
    program = (
        f"import fairgrid; fairgrid.run_training(**{options!r}); print(open('/proc/self/status').read())"
    )
    status = subprocess.check_output([sys.executable, "-c", program], text=True)
    return f"{int(status.partition('VmHWM:')[2].split()[0]) / 1024:,.0f} MB"


def main(directory):
    torch.set_num_threads(1)
    print_section(__doc__)
    model = train_start_model(directory / "vision", 36)
    (seconds, metrics, gradient, _), (plain_seconds, plain_gradient) = (
        time_fairgrid(model),
        time_plain_loop(model),
    )
    error = (gradient - plain_gradient).norm() / plain_gradient.norm()
    rows = [
        (f"plain `transformers` loop, images (gradient error {error:.0e})", metrics, seconds, plain_seconds)
    ]

    text_model = train_start_model(directory / "text", 30, 8, text_only=True)
    seconds, metrics, _, prompts = time_fairgrid(text_model, lambda rollouts: np.ones(len(rollouts.rewards)))
    rows.append(
        ("TRL `GRPOTrainer`, text", metrics, seconds, time_trl(text_model, prompts, directory / "trl"))
    )
    print_table(
        ["Peer", "Turns", "Distinct inputs trained on", "fairgrid", "Peer", "Ratio"],
        [
            (
                peer,
                f"{row['turns']:,}",
                f"{row['model_inputs']:,}",
                f"{own:.2f} s",
                f"{other:.1f} s",
                f"{other / own:.1f}×",
            )
            for peer, row, own, other in rows
        ],
    )

    print_table(
        ["Tasks in the update", "Peak memory"],
        [(count, measure_peak_memory(model, count, directory)) for count in (TASK_COUNT, 10 * TASK_COUNT)],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
