"""The options of a training run. Each field is also an option of `fairgrid train`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from fairgrid.errors import InputError
from fairgrid.validation import validate_bool, validate_choice, validate_float, validate_int

SFT = "sft"
_MAX_EPISODES_PER_UPDATE = 2**16

# The defaults of other trainers for multi-turn GRPO.
PRESETS: dict[str, dict[str, Any]] = {
    "verl": {
        "statistics": "episodes",
        "std_epsilon": 1e-6,
        "loss_reduction": "token-mean",
        "minibatch_size": 256,
        "minibatch_unit": "groups",
        "dual_clip": 3.0,
    },
    "verl-agent": {
        "reward_scale": 10.0,
        "invalid_penalty": 0.1,
        "penalty_placement": "step",
        "statistics": "steps",
        "std_epsilon": 1e-6,
        "loss_reduction": "token-mean",
        "minibatch_size": 256,
        "minibatch_unit": "turns",
        "dual_clip": 3.0,
    },
    "slime": {"statistics": "episodes", "std_epsilon": 1e-6, "loss_reduction": "episode-mean"},
    "trl": {"statistics": "episodes", "std_epsilon": 1e-4, "loss_reduction": "token-mean"},
}


@dataclass(frozen=True)
class Option:
    """The type, range and help text of a field of `TrainingConfig`."""

    type: type
    help: str
    minimum: float = 0
    maximum: float = 2**31 - 1
    choices: tuple[str, ...] = ()
    scope: str = "all"  # or "sft" or "rl": the methods on which it has an effect
    affects_weights: bool = True  # if so, reports do not pool runs that differ in it

    def validate(self, name: str, value: Any) -> Any:
        """Return `value` in canonical form, or raise InputError."""
        if self.choices:
            return validate_choice(name, value, self.choices)
        if self.type is bool:
            return validate_bool(name, value)
        if self.type is int:
            return validate_int(name, value, self.maximum + 1, int(self.minimum))
        return validate_float(name, value, self.minimum, self.maximum)


def _define(default: Any, kind: type, help_text: str, **constraints: Any) -> Any:
    return dataclasses.field(default=default, metadata={"option": Option(kind, help_text, **constraints)})


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """All numeric choices of a run. `fill_defaults` sets those whose default depends on the model's size."""

    seed: int = _define(0, int, "Fixes the initial weights and every sample.", affects_weights=False)
    updates: int = _define(None, int, "Batches to train on.", minimum=1)
    learning_rate: float = _define(None, float, "Of AdamW.", minimum=1e-12, maximum=1)
    lora: int | None = _define(None, int, "Train LoRA adapters of this rank.", minimum=1, maximum=4096)
    max_grad_norm: float = _define(1.0, float, "Clip the gradient to this norm.", minimum=1e-12)
    bf16: bool = _define(False, bool, "Use bfloat16 mixed precision.")
    micro_batch_size: int = _define(
        None, int, "Distinct inputs in one forward pass.", minimum=1, affects_weights=False
    )
    temperature: float = _define(1.0, float, "Of rollouts and evaluations.", minimum=0.01, maximum=100)
    max_tokens: int | None = _define(None, int, "The longest free-text reply.", minimum=1)
    eval_every: int = _define(
        None, int, "Updates between evaluations, each with a checkpoint.", minimum=1, affects_weights=False
    )
    eval_tasks: int = _define(None, int, "Validation tasks in an evaluation.", affects_weights=False)
    exact_tasks: int = _define(
        None, int, "Validation tasks of the exact return; 0 for no exact metrics.", affects_weights=False
    )

    batch_size: int = _define(None, int, "SFT: turns in an update.", minimum=1, maximum=2**16, scope=SFT)
    noise: float = _define(None, float, "SFT: the probability of a random action.", maximum=1, scope=SFT)

    tasks_per_update: int = _define(16, int, "RL: groups in an update.", minimum=1, scope="rl")
    group_size: int = _define(8, int, "RL: rollouts of each task.", minimum=1, scope="rl")
    preset: str | None = _define(
        None, str, "RL: another trainer's defaults.", choices=(*PRESETS,), scope="rl"
    )
    curriculum: str | None = _define(
        None,
        str,
        "RL: start with the shortest tasks, or prefer those whose groups had reward variance.",
        choices=("length", "signal"),
        scope="rl",
    )
    curriculum_updates: int = _define(
        20, int, "RL: updates until the length curriculum includes every task.", minimum=1, scope="rl"
    )
    reward_scale: float = _define(1.0, float, "RL: multiplies every reward.", minimum=1e-12, scope="rl")
    invalid_penalty: float = _define(0.0, float, "RL: the cost of an invalid reply.", scope="rl")
    penalty_placement: str = _define(
        "episode",
        str,
        "RL: subtract the penalty from the episode's return, or only from that step's copy of it.",
        choices=("episode", "step"),
        scope="rl",
    )
    statistics: str | None = _define(
        None,
        str,
        "RL: the unit of a group's mean and deviation; by default the method's own.",
        choices=("episodes", "steps"),
        scope="rl",
    )
    std_epsilon: float | None = _define(
        None, float, "RL: added to a standard deviation; by default the method's own.", scope="rl"
    )
    loss_reduction: str = _define(
        "episode-sum",
        str,
        "RL: episode-sum (unbiased) and episode-mean reduce each episode's tokens first.",
        choices=("episode-sum", "episode-mean", "token-mean"),
        scope="rl",
    )
    minibatch_size: int | None = _define(
        None, int, "RL: units in an optimiser step; by default the whole batch.", minimum=1, scope="rl"
    )
    minibatch_unit: str = _define(
        "groups", str, "RL: the unit of a minibatch.", choices=("groups", "turns"), scope="rl"
    )
    clip: float = _define(0.2, float, "RL: PPO's clip range of the probability ratio.", scope="rl")
    dual_clip: float | None = _define(
        None, float, "RL: the largest ratio for a negative advantage.", minimum=1, scope="rl"
    )
    drop_zero_variance: bool = _define(False, bool, "RL: drop groups with equal returns.", scope="rl")
    kl_coef: float = _define(0.0, float, "RL: the weight of KL to the start model.", scope="rl")
    entropy_coef: float = _define(0.0, float, "RL: the weight of the entropy bonus.", scope="rl")
    critic: bool = _define(False, bool, "RL: fit the values that gae uses, for your own method.", scope="rl")

    @classmethod
    def from_options(cls, options: Mapping[str, Any], is_sft: bool) -> Self:
        """Validate `options` and apply their preset. None stands for the default."""
        given = {}
        for name, value in options.items():
            option = OPTIONS[validate_choice("a training option", name, OPTIONS)]
            if value is not None:
                given[name.lower()] = option.validate(name, value)
                if option.scope == ("rl" if is_sft else SFT):
                    raise InputError(f"{name}={value!r} has no effect {'with' if is_sft else 'without'} sft")
        config = cls(**PRESETS.get(given.get("preset", ""), {}) | given)
        if config.tasks_per_update * config.group_size > _MAX_EPISODES_PER_UPDATE:
            raise InputError(
                f"tasks_per_update * group_size must be at most {_MAX_EPISODES_PER_UPDATE:,}, "
                f"got {config.tasks_per_update:,} * {config.group_size:,}"
            )
        return config

    def fill_defaults(self, is_sft: bool, is_small_model: bool) -> Self:
        """Return a copy with the defaults that depend on the method and on the model's size."""
        if is_small_model:
            defaults = {"updates": 2500 if is_sft else 50, "learning_rate": 7e-3 if is_sft else 5e-4}
            defaults |= {"batch_size": 128, "noise": 0.6, "micro_batch_size": 256}
            defaults |= {"eval_tasks": 256, "exact_tasks": 16}
        else:
            full_learning_rate = 2e-5 if is_sft else 1e-6
            defaults = {"updates": 100, "learning_rate": full_learning_rate * (10 if self.lora else 1)}
            defaults |= {"batch_size": 16, "noise": 0.3, "micro_batch_size": 8}
            defaults |= {"eval_tasks": 32, "exact_tasks": 2}
        defaults["eval_every"] = -(-(self.updates or defaults["updates"]) // 4) if is_sft else 10
        missing: dict[str, Any] = {
            name: value for name, value in defaults.items() if getattr(self, name) is None
        }
        return dataclasses.replace(self, **missing)

    def get_changes(self, is_sft: bool, is_small_model: bool) -> dict[str, str]:
        """Return the options that affect the weights and differ from the defaults of the preset."""
        default = self.from_options({"preset": self.preset}, is_sft).fill_defaults(is_sft, is_small_model)
        default = dataclasses.replace(default, preset=None)
        return {
            name: str(value)
            for name, option in OPTIONS.items()
            if option.affects_weights and (value := getattr(self, name)) != getattr(default, name)
            if is_sft or name != "updates"  # only SFT has a learning rate schedule that depends on it
        }


OPTIONS: dict[str, Option] = {
    field.name: field.metadata["option"] for field in dataclasses.fields(TrainingConfig)
}
