"""The interface of a solver that searches many packed states per call."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

from fairgrid.worlds.base import SimulatorSnapshot, State
from fairgrid.worlds.solver import Solver

BatchSearch = Callable[[SimulatorSnapshot], list[Sequence[int] | None]]


class BatchSolver(Solver):
    """A solver that searches snapshots without decoding them, and shares work among similar states."""

    @abstractmethod
    def make_batch_search(self) -> BatchSearch:
        """Create a search function with its own bounded cache. It is not thread-safe.

        Returns:
            A function that returns the result of `solve` for each row of a snapshot, and raises LimitError if
            `solve` does for any row. The results do not depend on other rows or on earlier calls.
        """

    @abstractmethod
    def estimate_node_count(self, state: State) -> int:
        """Estimate the size of the graph from `state`, to choose between building it and searching."""
