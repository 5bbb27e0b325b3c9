"""Random MiniGrid states with every kind of object, and a parser for ASCII boards."""

import random

from fairgrid.worlds.grid.cells import CODES
from fairgrid.worlds.grid.schema import V1, V2

EMPTY, WALL = [1, 0, 0], [2, 5, 0]
_PORTABLE = (5, 6, 7)


def make_random_state(rng: random.Random, max_side=12, density=0.35, colour_count=6):
    width, height = rng.randint(3, max_side), rng.randint(3, max_side)
    objects = [list(triple) for triple in CODES if triple[0] != 1 and triple[1] < colour_count]
    portable = [triple for triple in objects if triple[0] in _PORTABLE]
    interior = [(x, y) for x in range(1, width - 1) for y in range(1, height - 1)]
    grid = [[[2, rng.randrange(colour_count), 0] for _ in range(height)] for _ in range(width)]
    for x, y in interior:
        grid[x][y] = list(rng.choice(objects) if rng.random() < density else EMPTY)
    x, y = rng.choice(interior)
    grid[x][y] = list(rng.choice([EMPTY, [3, 1, 0], [4, 0, 0]]))
    carrying = list(rng.choice(portable)) if rng.random() < 0.4 else None

    win = rng.choice(["goal", "pickup", "open"])
    eligible = {
        "goal": lambda cell: False,
        "pickup": lambda cell: cell[0] in _PORTABLE,
        "open": lambda cell: cell[2] > 0,
    }
    targets = [[i, j] for i, j in interior if eligible[win](grid[i][j])]
    boxes = [[-1, -1]] * bool(carrying and carrying[0] == 7) + [
        [i, j] for i, j in interior if grid[i][j][0] == 7
    ]
    box_contents = objects if rng.random() < 0.3 else portable
    max_steps = rng.randint(1, 120)
    return {
        "schema": V2,
        "env_id": "Generated",
        "mission": "any mission",
        "width": width,
        "height": height,
        "max_steps": max_steps,
        "step_count": rng.randrange(max_steps) * (rng.random() < 0.2),
        "grid": grid,
        "agent_pos": [x, y],
        "agent_dir": rng.randrange(4),
        "carrying": carrying,
        "view_size": rng.choice([3, 5, 7, 7, 7, 7, 9, 13]),
        "see_through_walls": rng.random() < 0.2,
        "win": win,
        "target": rng.choice(targets) if targets else None,
        "contents": [
            {"position": box, "object": list(rng.choice(box_contents))} for box in boxes if rng.random() < 0.7
        ],
    }


_CELLS = {
    "#": WALL,
    "G": [8, 1, 0],
    "~": [9, 0, 0],
    "K": [5, 4, 0],
    "L": [4, 4, 2],
    "D": [4, 4, 1],
    "o": [6, 2, 0],
}


def parse_board(layout: str, max_steps=64):
    """Parse rows of: # wall, G goal, ~ lava, K key, L locked door, D closed door, o ball, >v<^ agent."""
    rows = layout.split()
    ((x, y, direction),) = [
        (x, y, ">v<^".index(symbol))
        for y, row in enumerate(rows)
        for x, symbol in enumerate(row)
        if symbol in ">v<^"
    ]
    return {
        "schema": V1,
        "env_id": "Drawn",
        "mission": "get to the goal",
        "width": len(rows[0]),
        "height": len(rows),
        "max_steps": max_steps,
        "step_count": 0,
        "grid": [
            [list(_CELLS.get(symbol, EMPTY)) for symbol in column] for column in zip(*rows, strict=True)
        ],
        "agent_pos": [x, y],
        "agent_dir": direction,
        "carrying": None,
    }
