"""The table env in PyTorch."""

import functools
from typing import Any, Self

from fairgrid.errors import InputError, MissingDependencyError
from fairgrid.play.accelerators.compiled_step import step_arrays
from fairgrid.play.accelerators.table_env import Step, TableEnv, TableEnvSpec
from fairgrid.play.accelerators.tables import Tables
from fairgrid.play.accelerators.transition import EnvState, build_transition

try:
    import torch
except ImportError as error:
    raise MissingDependencyError('this env needs PyTorch: run `pip install ".[torch]"` in a clone') from error

_INTEGER_DTYPES, _to_numpy = (torch.int32, torch.int64), torch.Tensor.numpy


def _gather_rows(table: Any, indexes: Any) -> Any:
    if indexes.dim() == 1:
        return table.index_select(0, indexes)
    return table.index_select(0, indexes.reshape(-1)).reshape((*indexes.shape, *table.shape[1:]))


class TorchEnv(TableEnv):
    """A table env that steps a batch on the device of its tables, without host synchronization."""

    _transition = build_transition(torch.where, _gather_rows)
    _gather: Any = staticmethod(_gather_rows)

    @classmethod
    def from_arrays(cls, tables: Tables, spec: TableEnvSpec, device: Any) -> Self:
        def to_tensor(array: Any) -> Any:
            dtype = torch.float32 if array.dtype.kind == "f" else None
            return torch.as_tensor(array, dtype=dtype, device=device)

        return cls(Tables(*(None if array is None else to_tensor(array) for array in tables)), spec)

    def reset(self, num_envs: int, seed: int | None = None, index: Any = None) -> tuple[EnvState, Any]:
        """Start a batch of episodes.

        Args:
            num_envs: The batch size.
            seed: The seed of the task sequences, or None to use PyTorch's global generator.
            index: One index into `task_ids` for all envs or one for each, or None for random tasks.

        Returns:
            The initial states and their observations.

        Raises:
            InputError: An index is out of range.
        """
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        device = self.tables.starts.device
        stream = torch.randint(-(2**31), 2**31, (num_envs,), generator=generator, dtype=torch.int32)
        if index is not None:
            # A copy, because `step_in_place` overwrites it.
            index = torch.as_tensor(index, dtype=torch.int32, device=device).expand(num_envs).clone()
            if ((index < 0) | (index >= len(self.task_ids))).any():
                raise InputError(f"index must be from 0 to {len(self.task_ids) - 1}, got {index!r:.80}")
        state = self._transition.start(self.tables, stream.to(device), index)
        return state, self.observe(state)

    def step(self, state: EnvState, action: Any) -> tuple[EnvState, Step]:
        inputs = *state, action
        if torch.compiler.is_compiling() or not _is_plain_cpu_batch(inputs):
            return super().step(state, action)
        action_count, mode = len(self.action_names), self._spec.autoreset_mode
        arrays = step_arrays(self._numpy_tables, action_count, mode, tuple(map(_to_numpy, inputs)))
        states, flags, reward, observation = map(torch.from_numpy, arrays)
        fields, (terminated, truncated, success) = states.unbind(), flags.unbind()
        state, reached = EnvState(*fields[:4]), EnvState(*fields[4:])
        return state, Step(self._assemble_tiles(observation), reward, terminated, truncated, success, reached)

    def step_in_place(self, state: EnvState, action: Any) -> Step:
        """Apply a batch of actions and overwrite `state`, whose tensors can be a CUDA graph's static buffers.

        Args:
            state: A state from `reset` or `step`. Clone its fields first to keep it.
            action: As for `step`.

        Returns:
            The second result of `step`, which shares no memory with `state`.
        """
        next_state, step = self.step(state, action)
        for field, next_field in zip(state, next_state, strict=True):
            field.copy_(next_field)
        return step

    @functools.cached_property
    def _numpy_tables(self) -> Tables:
        return Tables(*(None if table is None else table.numpy() for table in self.tables))


def _is_plain_cpu_batch(tensors: tuple[Any, ...]) -> bool:
    shape = tensors[0].shape
    return len(shape) == 1 and all(
        type(item) is torch.Tensor and item.is_cpu and item.dtype in _INTEGER_DTYPES and item.shape == shape
        for item in tensors
    )
