"""What `vf-run fairgrid-tasks` loads. verifiers finds a taskset only in a top-level package."""

from fairgrid.adapters.verifiers import SuiteEnv, SuiteTaskset, TurnHarness

__all__ = ["SuiteEnv", "SuiteTaskset", "TurnHarness"]
