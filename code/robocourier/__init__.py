"""The `robocourier` import name. The world is implemented in fairgrid."""

import importlib
import sys
from typing import Any

from robocourier.env import RoboCourierEnv as RoboCourierEnv
from robocourier.env import make_env as make_env

_VERIFIERS_EXPORTS = ("CourierTaskset", "SuiteEnv", "TurnHarness")


def __getattr__(name: str) -> Any:
    # verifiers looks for its classes in `__all__`, but `from robocourier import *` must work without it.
    if name == "__all__":
        return ["RoboCourierEnv", "make_env", *(_VERIFIERS_EXPORTS if "verifiers" in sys.modules else ())]
    if name in _VERIFIERS_EXPORTS:
        return getattr(importlib.import_module("robocourier.taskset"), name)
    raise AttributeError(f"module 'robocourier' has no attribute {name!r}")
