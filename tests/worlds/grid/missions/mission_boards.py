"""Mission states for tests: from registered ids, randomly generated, or parsed from ASCII boards."""

import functools
import random

import gymnasium

from fairgrid.worlds.grid.schema import BABYAI_VERBS, IN_HAND, MISSION, QUIRKS, make_clause
from fairgrid.worlds.grid.source import make_source

_MINIGRID_MISSIONS = ("Fetch", "GoToDoor", "GoToObject", "PutNear", "RedBlueDoors", "Memory")
IDS = [
    name
    for name in gymnasium.registry
    if name.startswith(("BabyAI-", *(f"MiniGrid-{o}" for o in _MINIGRID_MISSIONS)))
]
EMPTY, WALL = [1, 0, 0], [2, 5, 0]
_CELLS = {
    "#": WALL,
    "k": [5, 0, 0],
    "a": [6, 0, 0],
    "b": [6, 2, 0],
    "x": [7, 1, 0],
    "D": [4, 2, 1],
    "E": [4, 1, 1],
}


@functools.cache
def get_source(name):
    return make_source(name, {}, None)


def get_latest_id(name):
    return max(env_id for env_id in IDS if env_id.startswith(f"{name}-v"))


def make_mission_state(grid, agent, direction, clauses, **fields):
    return {
        "schema": MISSION,
        "env_id": "Made",
        "mission": "any mission",
        "width": len(grid),
        "height": len(grid[0]),
        "max_steps": 200,
        "step_count": 0,
        "grid": grid,
        "agent_pos": agent,
        "agent_dir": direction,
        "carrying": None,
        "view_size": 7,
        "see_through_walls": False,
        "contents": [],
        "clauses": clauses,
        "quirks": [],
        "ending": None,
    } | fields


def parse_mission(layout, *stages, strict=False, **fields):
    """Parse # wall, k key, a b balls, x box, D E doors, >v<^ agent. A stage is "goto a, putnext b x"."""
    rows = layout.split()
    positions = sorted((x, y, symbol) for y, row in enumerate(rows) for x, symbol in enumerate(row))

    def find_symbols(symbols):
        return [[x, y] for x, y, symbol in positions if symbol in symbols]

    clauses = [
        make_clause(
            verb,
            stage=stage_index,
            strict=strict,
            objects=find_symbols(objects),
            anchors=find_symbols(anchors),
        )
        for stage_index, stage in enumerate(stages)
        for verb, objects, *anchors in map(str.split, stage.split(","))
    ]
    ((x, y),) = find_symbols(">v<^")
    grid = [[list(_CELLS.get(symbol, EMPTY)) for symbol in column] for column in zip(*rows, strict=True)]
    return make_mission_state(grid, [x, y], ">v<^".index(rows[y][x]), clauses, **fields)


def make_random_mission(rng: random.Random, max_side=7, max_objects=7):
    """Return a state with up to four clauses sharing objects, among doors, filled boxes, lava and quirks."""
    width, height = rng.randint(4, max_side), rng.randint(4, max_side)
    interior = [[x, y] for x in range(1, width - 1) for y in range(1, height - 1)]
    grid = [[list(EMPTY if [x, y] in interior else WALL) for y in range(height)] for x in range(width)]
    if width > 4 and rng.random() < 0.6:
        split = rng.randint(2, width - 3)
        gaps = rng.choices(range(1, height - 1), k=2)
        for y in range(1, height - 1):
            grid[split][y] = [4, rng.randrange(2), rng.choice([0, 1, 1, 2])] if y in gaps else list(WALL)
    free = [[x, y] for x, y in interior if grid[x][y] == EMPTY]
    agent, *positions = rng.sample(free, min(len(free), rng.randint(3, max_objects + 1)))

    def sample_portable():
        return [rng.choice([5, 6, 7]), rng.randrange(2), 0]

    for x, y in positions:
        other = rng.choice([[4, rng.randrange(2), rng.randrange(3)], [9, 0, 0], [3, 0, 0]])
        grid[x][y] = sample_portable() if rng.random() < 0.85 or [x, y] == positions[0] else other
    carrying = sample_portable() if rng.random() < 0.15 else None

    def find_objects(*kinds):
        held = [IN_HAND] if carrying and carrying[0] in kinds else []
        return held + [[x, y] for x, y in interior if grid[x][y][0] in kinds]

    def sample_objects(*kinds):
        return sorted(
            map(
                list,
                rng.sample(find_objects(*kinds), min(len(find_objects(*kinds)), rng.choice([1, 1, 2, 3]))),
            )
        )

    clauses, quirks = [], set()
    for stage in range(rng.randint(1, 2)):
        count = rng.randint(1, 2)
        for _ in range(count):
            verb = rng.choice([verb for verb in BABYAI_VERBS if verb != "open" or find_objects(4)])
            strict = count == 1 and verb != "goto" and rng.random() < 0.2
            objects = sample_objects(*{"goto": (2, 4, 5, 6, 7), "open": (4,)}.get(verb, (5, 6, 7)))
            anchors = sample_objects(4, 5, 6, 7) if verb == "putnext" else []
            clauses.append(make_clause(verb, stage=stage, strict=strict, objects=objects, anchors=anchors))
            applicable = {
                "load_unnoticed": carrying and not stage and verb in ("pickup", "putnext"),
                "handover_can_fail": strict and stage,
                "any_pickup_fails": strict and verb == "putnext",
            }
            quirks |= {name for name, applies in applicable.items() if applies and rng.random() < 0.4}
    return make_mission_state(
        grid,
        agent,
        rng.randrange(4),
        clauses,
        carrying=carrying,
        contents=[
            {"position": list(box), "object": sample_portable()}
            for box in find_objects(7)
            if rng.random() < 0.3
        ],
        quirks=[name for name in QUIRKS if name in quirks],
        view_size=rng.choice([3, 7, 7]),
        max_steps=rng.randint(20, 120),
    )
