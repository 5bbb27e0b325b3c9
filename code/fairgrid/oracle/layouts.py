"""Detects rollout dumps that do not have one row per episode, which would otherwise be scored wrongly."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from fairgrid.errors import InputError

_UNIQUE_ID_FIELDS = ("traj_uid", "trajectory_uid", "episode_uid")
# In a valid dump these may be an index within a batch or the training step, so a repeat proves nothing.
_ID_FIELDS = ("traj_id", "trajectory_id", "episode_id", "episode", "rollout_id")
_STEP_FIELDS = ("step", "step_id", "step_idx", "step_index", "timestep", "t", "turn", "turn_id", "turn_index")
LAYOUT_FIELDS = (*_UNIQUE_ID_FIELDS, *_ID_FIELDS, *_STEP_FIELDS)
MESSAGE_FIELDS = ("trajectory", "messages", "conversation", "conversations", "steps", "turns")
_EXPECTED_LAYOUT = "expected one row per episode, with `task_id` and the list `actions`"


def _describe_step_layout(location: str, evidence: str) -> str:
    return (
        f"{location}: the dump has one row per step ({evidence}); {_EXPECTED_LAYOUT}. Group the rows by "
        "trajectory, sort each group by step, and concatenate its actions and credit"
    )


def check_row_layout(row: Any, location: str) -> None:
    """Reject a row that holds a single step, or nested messages in place of actions.

    Args:
        row: A decoded row. Values other than mappings are left to the caller's validation.
        location: The file and line, or the row index, that starts the error message.

    Raises:
        InputError: The row has one of those layouts.
    """
    if not isinstance(row, Mapping):
        return
    if "actions" in row:
        step_field = next((name for name in (*_UNIQUE_ID_FIELDS, *_STEP_FIELDS) if name in row), None)
        actions, credit = row["actions"], row.get("credit")
        has_scalar_credit = isinstance(credit, Real) and credit == credit  # NaN is a missing value
        if step_field and (
            isinstance(actions, str | int)
            or (has_scalar_credit and isinstance(actions, list) and len(actions) == 1)
        ):
            raise InputError(
                _describe_step_layout(location, f"`{step_field}` with a scalar action or credit")
            )
    elif "action" in row:
        raise InputError(_describe_step_layout(location, "it has `action` and no `actions`"))
    elif nested_field := next(
        (name for name in MESSAGE_FIELDS if not isinstance(row.get(name), Real | None)), None
    ):
        raise InputError(
            f"{location}: the dump has messages or steps nested under `{nested_field}`, and no `actions`; "
            f"{_EXPECTED_LAYOUT}. Log the actions that the environment executed, because parsing replies "
            "depends on the trainer's prompt settings"
        )


class StepLayoutDetector:
    """Rejects per-step rows that are each a valid episode, such as those with `actions: [action]`."""

    def __init__(self) -> None:
        self._id_locations: dict[tuple[str, int, str], str] = {}
        self._first_steps: dict[str, str] = {}
        self._max_action_count = 0
        self._error_message = ""

    def add_row(self, fields: Mapping[str, Any], task_index: int, action_count: int, location: str) -> None:
        """Record one row.

        Args:
            fields: The row, or its `LAYOUT_FIELDS`.
            task_index: The index of its task in the suite.
            action_count: The length of its `actions`.
            location: The file and line, or the row index.

        Raises:
            InputError: An earlier row has the same unique trajectory id.
        """
        self._max_action_count = max(self._max_action_count, action_count)
        for name in LAYOUT_FIELDS if self._max_action_count <= 1 else _UNIQUE_ID_FIELDS:
            value = fields.get(name)
            if not isinstance(value, str | Real) or value != value:
                continue
            if name in _STEP_FIELDS:
                if self._first_steps.setdefault(name, str(value)) != str(value) and not self._error_message:
                    self._error_message = _describe_step_layout(
                        location, f"`{name}` varies, and no row has more than one action"
                    )
                continue
            first_location = self._id_locations.setdefault((name, task_index, str(value)), location)
            if first_location != location:
                message = _describe_step_layout(
                    location, f"`{name}` {value!r:.60} is also at {first_location}"
                )
                if name in _UNIQUE_ID_FIELDS:
                    raise InputError(message)
                self._error_message = self._error_message or message

    def check_rows(self) -> None:
        """Check the recorded rows as a whole.

        Raises:
            InputError: No row has more than one action, and a step index varies or an episode id repeats.
        """
        if self._error_message and self._max_action_count <= 1:
            raise InputError(self._error_message)
