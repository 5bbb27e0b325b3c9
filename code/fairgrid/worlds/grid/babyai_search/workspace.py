"""Runs A* from many packed states, which reuse one allocation and share their heuristic tables."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fairgrid.worlds.compiled import compile_kernel
from fairgrid.worlds.grid.babyai_search import astar
from fairgrid.worlds.grid.babyai_search.boards import BoardTable, allocate_boards, copy_state
from fairgrid.worlds.grid.babyai_search.doors import DoorCosts, allocate_door_costs, update_door_costs
from fairgrid.worlds.grid.babyai_search.relaxation import UNREACHABLE, RelaxedDistances, solve_relaxation
from fairgrid.worlds.grid.babyai_search.roles import SearchProblem, make_problem
from fairgrid.worlds.grid.missions.rules import STRICT


class Heuristic(NamedTuple):
    """The heuristic tables of a state, which also serve states that differ only in pose and distractors."""

    problem: SearchProblem  # each search overwrites its head and board
    relaxed: RelaxedDistances
    doors: DoorCosts


def make_heuristic(
    head: np.ndarray, board: np.ndarray, size: tuple[int, int], greedy: bool = False
) -> Heuristic | None:
    """Return the heuristic of a packed state on a board of `size`, or None if it would be too large."""
    problem = make_problem(head.copy(), board.copy(), *size)
    relaxed = solve_relaxation(problem, greedy)
    return None if relaxed is None else Heuristic(problem, relaxed, allocate_door_costs(problem))


@compile_kernel
def _search_rows(
    start: int,
    stop: int,
    problem_fields: tuple[Any, ...],
    relaxed_fields: tuple[Any, ...],
    door_fields: tuple[Any, ...],
    board_fields: tuple[Any, ...],
    node_fields: tuple[Any, ...],
    actions: np.ndarray,
    heuristic_weight: int,
    start_heads: np.ndarray,
    start_boards: np.ndarray,
    paths: np.ndarray,
    results: np.ndarray,
) -> None:
    """For each row from `start` to `stop`, fill `paths`, and `results` with (status, bound, path length)."""
    # Numba's dispatch on named tuples takes longer than a typical search, so they are passed as plain tuples.
    problem, relaxed = SearchProblem(*problem_fields), RelaxedDistances(*relaxed_fields)
    doors, boards, nodes = DoorCosts(*door_fields), BoardTable(*board_fields), astar.NodeTable(*node_fields)
    for row in range(start, stop):
        copy_state(problem.head, problem.board, start_heads[row], start_boards[row])
        update_door_costs(problem, doors)
        # Pruning distractors can finish a stage earlier, which is unsound if the next stage can fail.
        for cell in range(len(boards.solid)):
            boards.solid[cell] = problem.mission[STRICT] != 0
        bound, max_nodes = 1, len(nodes.rows)
        while True:  # repeat until no pruned distractor blocks the path
            status, min_cost, node = astar.run_astar(
                problem, relaxed, doors, boards, nodes, actions, heuristic_weight, max_nodes
            )
            bound, max_nodes = max(bound, min_cost), max_nodes - astar.get_node_count(nodes)
            if status == astar.SOLVED and min_cost > paths.shape[1]:
                status = astar.STOPPED
            if status != astar.SOLVED:
                break
            path = paths[row, :min_cost]
            astar.extract_path(nodes, node, path)
            copy_state(boards.head, boards.board, problem.head, problem.board)
            if not astar.replay_path(problem, boards.head, boards.board, actions, path, boards.solid):
                break
        results[row, 0], results[row, 1], results[row, 2] = status, bound, min_cost


class Workspace:
    """The memory for searches of up to `capacity` nodes, a power of two, on boards of `size`."""

    def __init__(
        self, size: tuple[int, int], actions: np.ndarray, capacity: int, heuristic_weight: int = 1
    ) -> None:
        boards, nodes = allocate_boards(*size, capacity // 4), astar.allocate_nodes(capacity)
        self._arguments = tuple(boards), tuple(nodes), actions, heuristic_weight

    def search(
        self,
        runs: Iterable[tuple[Heuristic | None, int]],
        heads: np.ndarray,
        boards: np.ndarray,
        max_length: int = UNREACHABLE,
    ) -> Iterator[tuple[bytes | None, int | None]]:
        """Search from packed states whose episodes have not ended.

        Args:
            runs: For each run of consecutive rows that share a result of `make_heuristic`, that result and
                the row count.
            heads: The heads, one per row.
            boards: The boards, one per row.
            max_length: The maximum length of a path.

        Yields:
            For each row, a path of action indexes (None if the search found none within its limits) and a
            lower bound on its length (None if no win exists).
        """
        paths, results = np.empty((len(heads), max_length), np.uint8), np.empty((len(heads), 3), np.int64)
        arguments, stop = (*self._arguments, heads, boards, paths, results), 0
        for heuristic, row_count in runs:
            start, stop = stop, stop + row_count
            if heuristic is None:
                results[start:stop] = astar.STOPPED, 1, 0
            else:
                problem, relaxed, doors = map(tuple, heuristic)
                _search_rows(start, stop, problem, relaxed, doors, *arguments)
            for row, (status, bound, length) in enumerate(results[start:stop].tolist(), start):
                path = paths[row, :length].tobytes() if status == astar.SOLVED else None
                yield path, None if status == astar.EXHAUSTED else bound
