"""A baseline that builds or verifies the DoorKey release with only MiniGrid and the standard library.

python plain_pipeline.py build|verify DIRECTORY
"""

import hashlib
import json
import sys
from collections import defaultdict, deque
from pathlib import Path

import gymnasium
import numpy as np
from minigrid.core.grid import Grid
from minigrid.wrappers import RGBImgObsWrapper

ENV_ID = "MiniGrid-DoorKey-8x8-v0"
env = gymnasium.make(ENV_ID, max_steps=64, highlight=False).unwrapped
env.reset(seed=0)
camera = RGBImgObsWrapper(env, tile_size=56)


def encode_json(value):
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def compute_ids(state):
    group = {key: value for key, value in state.items() if key != "agent_dir"}
    return {
        "task_id": compute_sha256(encode_json(state).encode()),
        "split_group_id": compute_sha256(encode_json(group).encode()),
    }


def hash_restored_frame(state):
    env.grid, _ = Grid.decode(np.array(state["grid"]))
    env.agent_pos, env.agent_dir = tuple(state["agent_pos"]), state["agent_dir"]
    env.carrying, env.step_count = None, 0
    assert env.grid.encode().tolist() == state["grid"]
    return compute_sha256(camera.observation({})["image"])


def find_shortest_path(state):
    """Search breadth first on tuples, which is much faster than stepping copies of the env."""
    grid, start = state["grid"], (*state["agent_pos"], state["agent_dir"], False, False)
    queue, visited = deque([(start, [])]), {start}
    while queue:
        (x, y, direction, key, opened), path = queue.popleft()
        ahead = x + (1, 0, -1, 0)[direction], y + (0, 1, 0, -1)[direction]
        object_type = grid[ahead[0]][ahead[1]][0]
        if object_type == 8:
            return [*path, 2]
        moves = [(0, (x, y, (direction - 1) % 4, key, opened)), (1, (x, y, (direction + 1) % 4, key, opened))]
        if object_type == 1 or (object_type == 5 and key) or (object_type == 4 and opened):
            moves.append((2, (*ahead, direction, key, opened)))
        elif object_type == 5 or (object_type == 4 and key):
            moves.append((3 if object_type == 5 else 5, (x, y, direction, True, opened or object_type == 4)))
        for action, successor in moves:
            if successor not in visited:
                visited.add(successor)
                queue.append((successor, [*path, action]))
    return None


def assign_splits(rows):
    lengths = sorted(row["shortest_length"] for row in rows)
    edges = [lengths[-(-len(rows) * quarter // 4) - 1] for quarter in (1, 2, 3)]
    strata = defaultdict(list)
    for row in rows:
        strata[
            sum(row["shortest_length"] > edge for edge in edges), row["wall_position"], row["door_position"]
        ].append(row)
    quotas = {key: len(strata[key]) * 256 // len(rows) for key in sorted(strata)}
    for key in sorted(quotas, key=lambda key: -(len(strata[key]) * 256 % len(rows)))[
        : 256 - sum(quotas.values())
    ]:
        quotas[key] += 1
    selected = []
    for key, quota in quotas.items():
        selected += sorted(
            strata[key], key=lambda row: compute_sha256(f"minigrid-eval-256-v1:{row['task_id']}".encode())
        )[:quota]
    ids, groups = ({row[key] for row in selected} for key in ("task_id", "split_group_id"))
    return [
        "validation" if row["task_id"] in ids else "reserved" if row["split_group_id"] in groups else "train"
        for row in rows
    ]


def build(directory):
    directory.mkdir()
    rows, solutions = {}, {}
    with (directory / "journal.jsonl").open("w") as journal:
        for seed in range(4096):
            env.reset(seed=seed)
            grid = env.grid.encode()
            state = {
                "schema": "minigrid-semantic-state-v1", "env_id": ENV_ID, "mission": env.mission, "width": 8,
                "height": 8, "max_steps": 64, "step_count": 0, "grid": grid.tolist(), "carrying": None,
                "agent_pos": list(map(int, env.agent_pos)), "agent_dir": int(env.agent_dir),
            }  # fmt: skip
            metadata = compute_ids(state) | {"seed": seed, "protocol": "minigrid-doorkey-8x8-h64-v1"}
            if metadata["task_id"] not in rows:
                path = solutions[metadata["task_id"]] = find_shortest_path(state)
                wall, door = np.argwhere(grid[:, :, 0] == 4)[0].tolist()
                metadata |= {"wall_position": wall, "door_position": door, "shortest_length": len(path)}
                metadata["image_sha256"] = hash_restored_frame(state)
                assert [env.step(action)[1] for action in path][-1] > 0
                rows[metadata["task_id"]] = {"initial_state": state, "metadata": metadata}
            print(encode_json(metadata), file=journal, flush=True)
    ordered = [rows[task_id] for task_id in sorted(rows)]
    for row, split in zip(ordered, assign_splits([row["metadata"] for row in ordered]), strict=True):
        row["metadata"]["split"] = split
    for name, splits in {"candidates": None, "train": "train", "evaluation": "validation"}.items():
        split_rows = (row for row in ordered if splits in (None, row["metadata"]["split"]))
        (directory / f"{name}.jsonl").write_text("".join(encode_json(row) + "\n" for row in split_rows))
    (directory / "solutions.json").write_text(encode_json(solutions))
    (directory / "checksums.json").write_text(
        encode_json({path.name: compute_sha256(path.read_bytes()) for path in directory.iterdir()})
    )


def verify(directory):
    for name, digest in json.loads((directory / "checksums.json").read_text()).items():
        assert compute_sha256((directory / name).read_bytes()) == digest
    candidates, train, validation = (
        [json.loads(line) for line in (directory / f"{name}.jsonl").read_text().splitlines()]
        for name in ("candidates", "train", "evaluation")
    )
    for row in candidates:
        assert compute_ids(row["initial_state"]).items() <= row["metadata"].items()
        assert hash_restored_frame(row["initial_state"]) == row["metadata"]["image_sha256"]
    splits = assign_splits([row["metadata"] for row in candidates])
    for name, rows in (("train", train), ("validation", validation)):
        assert rows == [row for row, split in zip(candidates, splits, strict=True) if split == name]


if __name__ == "__main__":
    {"build": build, "verify": verify}[sys.argv[1]](Path(sys.argv[2]))
