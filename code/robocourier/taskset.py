"""The taskset that `vf-run robocourier` loads: the RoboCourier suite as text, for any language model."""

from fairgrid.adapters.verifiers import SuiteConfig, SuiteEnv, SuiteTask, SuiteTaskset, TurnHarness, vf

__all__ = ["CourierTaskset", "SuiteEnv", "TurnHarness"]


class CourierConfig(SuiteConfig):
    """The adapter's config, with RoboCourier's defaults."""

    suite: str = "robocourier"
    text_only: bool | None = True


class CourierTaskset(SuiteTaskset, vf.Taskset[SuiteTask, CourierConfig]):
    """The tasks of the RoboCourier suite."""
