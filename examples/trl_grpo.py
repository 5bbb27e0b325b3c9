"""Improve an SFT model with TRL's stock GRPOTrainer, on a CPU. Needs the hf extra and `pip install trl`.

\b
fairgrid train --new-model --method sft --updates 36 --out runs/sft
python examples/trl_grpo.py runs/sft/model --out runs/trl
fairgrid eval --hf runs/trl
"""

from pathlib import Path

import click
from trl import GRPOConfig, GRPOTrainer

from fairgrid.adapters.trl_turns import prepare_trainer_arguments


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.option("--suite", default="doorkey-8x8", help="A shipped name, a directory or a Hub id.")
@click.option(
    "--reward", default="optimal", type=click.Choice(["optimal", "return"]), help="A*, or no oracle."
)
@click.option("--steps", default=100, help="Optimiser steps.")
@click.option("--prompts", default=32, help="Groups in a step.")
@click.option("--group-size", default=4, help="Replies to each prompt.")
@click.option("--learning-rate", default=1e-4, help="The initial rate, which decays linearly.")
@click.option("--seed", default=0)
@click.option("--out", required=True, type=Path, help="A new directory for the trained model.")
def main(model, suite, reward, steps, prompts, group_size, learning_rate, seed, out):
    if out.exists():
        raise click.BadParameter(f"must be a new directory, got {out}, which exists", param_hint="--out")
    advantage = "optimal" if reward == "optimal" else None
    arguments = prepare_trainer_arguments(model, suite, advantage=advantage)
    config = GRPOConfig(
        output_dir=str(out),
        max_steps=steps,
        num_generations=group_size,
        per_device_train_batch_size=prompts * group_size,
        learning_rate=learning_rate,
        seed=seed,
        shuffle_dataset=False,
        use_cpu=arguments["model"].device.type == "cpu",
        bf16=False,
        activation_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(args=config, **arguments)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
