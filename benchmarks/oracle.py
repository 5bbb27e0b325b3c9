"""The oracle and credit

All rows use DoorKey, in one process with the kernels already cached, and report the best of a few runs. Value
tables are checked against a plain Python search, which is timed on a tenth of the tasks. The `ArrayPolicy`
and the exactly scored policy return constants. The log holds nine rollouts of `epsilon:0.5` on each training
task. Snapshots are of 1,024 envs under random actions, after the oracle has cached their tasks.
"""

import json
import tempfile
from collections import deque
from pathlib import Path

import numpy as np
from timing import measure_best_seconds, print_section, print_table

import fairgrid
from fairgrid.oracle.reach import compute_exact_scores

STEPS = 1_000_000
DIRECTIONS = [(1, 0), (0, 1), (-1, 0), (0, -1)]
WALL, DOOR, KEY, GOAL = 2, 4, 5, 8


def compute_reference_values(state):
    """Return V* of each reachable DoorKey state at each step count, by search and backward induction."""
    object_types = [[cell[0] for cell in column] for column in state["grid"]]

    def list_successors(x, y, direction, has_key, door):
        front_x, front_y = x + DIRECTIONS[direction][0], y + DIRECTIONS[direction][1]
        front = object_types[front_x][front_y]
        blocked = front == WALL or (front == KEY and not has_key) or (front == DOOR and door != "open")
        toggles = front == DOOR and (has_key or door != "locked")
        return [
            (x, y, (direction - 1) % 4, has_key, door),
            (x, y, (direction + 1) % 4, has_key, door),
            (x, y, direction, has_key, door) if blocked else (front_x, front_y, direction, has_key, door),
            (x, y, direction, has_key or front == KEY, door),
            (x, y, direction, has_key, ("closed" if door == "open" else "open") if toggles else door),
        ]

    nodes = [(*state["agent_pos"], state["agent_dir"], False, "locked")]
    node_ids, edges, queue = {nodes[0]: 0}, [], deque(nodes)
    while queue:
        node = queue.popleft()
        children = [] if object_types[node[0]][node[1]] == GOAL else list_successors(*node)
        for child in children:
            if child not in node_ids:
                node_ids[child] = len(node_ids)
                queue.append(child)
        edges.append([node_ids[child] for child in children])

    horizon = state["max_steps"]
    table = [[0.0] * len(edges)]
    for step in range(horizon, 0, -1):
        success_reward = 1 - 0.9 * (step / horizon)
        arrival_values = [
            next_value if children else success_reward
            for next_value, children in zip(table[-1], edges, strict=True)
        ]
        table.append([max([arrival_values[child] for child in children], default=0.0) for children in edges])
    return table[::-1]


def iter_table_rows(suite):
    # The peer is timed on every tenth task, to keep this script short.
    sample = suite.candidates[::10]
    for task in sample[:20]:
        table = fairgrid.Oracle(suite).table(task.task_id)
        expected = compute_reference_values(task.initial_state)
        assert np.array_equal(np.sort(table.values[:, table.nodes]), np.sort(expected))
    fraction = len(sample) / len(suite.candidates)
    states = [task.initial_state for task in sample]
    sample_seconds = measure_best_seconds(
        lambda: [len(compute_reference_values(state)) for state in states], 2
    )
    peer_seconds = sample_seconds / fraction
    seconds = measure_best_seconds(lambda: list(fairgrid.Oracle(suite).tables()))
    label = f"V* tables of {len(suite.candidates):,} tasks"
    yield (
        label,
        f"{seconds:.3f} s",
        f"plain Python: {peer_seconds:.1f} s, {peer_seconds / seconds:.0f}× as long",
    )


def iter_policy_rows(suite):
    states = list(suite["validation"].states)

    def uniform_policy(batch, *_):
        return np.full((len(batch), 5), 0.2)

    network = fairgrid.ArrayPolicy(uniform_policy, "grid")
    seconds = measure_best_seconds(lambda: fairgrid.Oracle(suite).batch(states, policy=network))
    yield f"Vπ of an `ArrayPolicy` on {len(states)} tasks, with a new oracle", f"{seconds:.3f} s", ""
    seconds = measure_best_seconds(lambda: compute_exact_scores(suite.world, states, uniform_policy), 3)
    yield "Exact scores of those tasks, as `eval --exact` works them out", f"{seconds:.3f} s", ""


def iter_snapshot_rows(suite):
    oracle, envs, snapshots = fairgrid.Oracle(suite), fairgrid.make_vec(suite, 1024, observation="view"), []
    envs.reset(seed=0)
    for actions in np.random.default_rng(0).integers(5, size=(200, 1024)):
        envs.step(actions)
        snapshots.append(envs.snapshot())
    seconds = measure_best_seconds(lambda: [len(oracle.batch(snapshot)) for snapshot in snapshots])
    rate = 1024 * len(snapshots) / seconds
    state_rate = 1024 / measure_best_seconds(lambda: oracle.batch(envs.get_state()), 3)
    yield (
        "V*, Q* and A* from snapshots",
        f"{rate / 1e6:.1f} M states/s",
        f"from `get_state()`: {state_rate / 1e3:.0f} k/s",
    )


def iter_log_rows(suite, directory):
    episodes = fairgrid.Oracle(suite).sample("epsilon:0.5", "train", rollouts=9)
    assert len(episodes.actions) >= STEPS
    episodes = episodes.with_credit(np.random.default_rng(0).normal(size=len(episodes.actions)))
    log = directory / "credit.jsonl"
    log.write_text("".join(json.dumps(row) + "\n" for row in episodes.rows()))
    json_seconds = measure_best_seconds(
        lambda: [json.loads(line) for line in log.read_text().splitlines()], 3
    )
    operations = {
        f"Read and check a log of {len(episodes.actions):,} steps": lambda: fairgrid.load_trajectories(
            log, suite
        ),
        "Label it with A*, with a new oracle": lambda: fairgrid.Oracle(suite).label_all(episodes),
        "The same with Aπ": lambda: fairgrid.Oracle(suite).label_all(episodes, policy="epsilon:0.5"),
        "Read it, and grade 4 methods and 4 controls on every score": (
            lambda: fairgrid.grade_credit(log, suite, policy="epsilon:0.5").summary()
        ),
    }
    for label, operation in operations.items():
        seconds = measure_best_seconds(operation, 3)
        yield label, f"{seconds:.3f} s", f"reading it with `json`: {json_seconds:.3f} s"


def main():
    suite = fairgrid.load_suite()
    print_section(__doc__)
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            *iter_table_rows(suite),
            *iter_policy_rows(suite),
            *iter_snapshot_rows(suite),
            *iter_log_rows(suite, Path(directory)),
        ]
    print_table(["What", "fairgrid", "Beside it"], rows)


if __name__ == "__main__":
    main()
