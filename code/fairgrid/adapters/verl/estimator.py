"""The advantage estimator `fairgrid`, which applies a credit method to the turns of a batch.

verl gives an estimator only the reward tensor, the response mask and each row's `uid`, with the rows padded
and reordered. So `Worker` sets the `uid` of a training row to its TransferQueue key, `GROUP_SESSION_TURN`,
and the estimator reads the `EpisodeRecord` from the first turn of each episode.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from verl.trainer.ppo.core_algos import register_adv_est

from fairgrid.adapters.verl.credit import NAME, EpisodeRecord, compute_credit, resolve_method
from fairgrid.credit.method_lookup import CreditMethod
from fairgrid.errors import InputError, UnsupportedError

TRAIN_PARTITION = "train"


def resolve_configured_method(algorithm_config: Any) -> CreditMethod:
    """Return `credit.method` with its `credit.options`, from the key `algorithm` of verl's config."""
    if algorithm_config.use_kl_in_reward:
        raise UnsupportedError(
            f"algorithm.use_kl_in_reward must be false with adv_estimator={NAME}, which reads the env's "
            "rewards, got true; set actor_rollout_ref.actor.use_kl_loss=true instead"
        )
    options = OmegaConf.to_container(algorithm_config.credit.options, resolve=True)
    return resolve_method(algorithm_config.credit.method, options)


@register_adv_est(NAME)
def estimate_advantages(
    response_mask: torch.Tensor, index: Sequence[str], config: Any, **other_inputs: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """Give each generated token the advantage of its turn.

    Args:
        response_mask: Shape [rows, tokens]; 1 on generated tokens.
        index: The `uid` of each row.
        config: The key `algorithm` of verl's config.
        **other_inputs: Unused. verl's reward tensor has the episode's return in every row.

    Returns:
        The advantages, twice: verl expects the returns too, which only a critic would use.

    Raises:
        InputError: A row with generated tokens is not a turn of `DialogueLoop`, run by `Worker`.
    """
    turns: dict[int, tuple[str, int]] = {}  # by row: the episode's key and the turn's index
    for row, (uid, has_tokens) in enumerate(zip(index, response_mask.any(dim=1).tolist(), strict=True)):
        episode_key, _, suffix = uid.rpartition("_")
        if episode_key:
            turns[row] = episode_key, int(suffix)
        elif has_tokens:  # padding rows have none
            raise InputError(
                f"adv_estimator={NAME} needs rows with agent_name={NAME!r}, generated with "
                f"agent_loop_manager_class=fairgrid.adapters.verl.workers.Manager, got the uid {uid!r}"
            )
    # Sorted, so that the result does not depend on how verl balanced the rows.
    episode_keys = sorted({episode_key for episode_key, _ in turns.values()})
    first_turns = tq.kv_batch_get([f"{key}_0" for key in episode_keys], TRAIN_PARTITION, ["extra_fields"])
    records = [msgspec.convert(fields[NAME], EpisodeRecord) for fields in first_turns["extra_fields"]]
    group_keys = [key.rpartition("_")[0] for key in episode_keys]
    credit = compute_credit(resolve_configured_method(config), records, group_keys)
    credit_by_episode = dict(zip(episode_keys, credit, strict=True))
    row_advantages = [0.0] * len(index)
    for row, (episode_key, turn_index) in turns.items():
        row_advantages[row] = credit_by_episode[episode_key][turn_index].item()
    advantages = torch.tensor(row_advantages, device=response_mask.device)[:, None] * response_mask
    return advantages, advantages
