"""MiniGrid's objects, each packed into one byte.

bit 7     opaque (implied by the kind; stored so that occlusion takes a few word operations)
bits 4-6  colour
bits 0-3  kind: MiniGrid's object id, except that closed and locked doors have kinds of their own
"""

import numpy as np

UNSEEN, EMPTY, WALL, FLOOR, DOOR, KEY, BALL, BOX, GOAL, LAVA, CLOSED_DOOR, LOCKED_DOOR = range(12)
AGENT = 10  # MiniGrid's object id for the agent in a whole-board observation
KIND, COLOUR, OPAQUE = 0x0F, 0x70, 0x80

OBJECT_NAMES = ("unseen", "empty", "wall", "floor", "door", "key", "ball", "box", "goal", "lava")
COLOUR_NAMES = ("red", "green", "blue", "purple", "yellow", "grey")
DOOR_STATES = ("open", "closed", "locked")
DIRECTIONS = ("east", "south", "west", "north")

# Sets of kinds, as bit masks.
WALKABLE = 1 << EMPTY | 1 << FLOOR | 1 << DOOR | 1 << GOAL | 1 << LAVA
PORTABLE = 1 << KEY | 1 << BALL | 1 << BOX
DOORS = 1 << DOOR | 1 << CLOSED_DOOR | 1 << LOCKED_DOOR
OCCLUDING = 1 << WALL | 1 << CLOSED_DOOR | 1 << LOCKED_DOOR
ENDS_EPISODE = 1 << GOAL | 1 << LAVA

Triple = tuple[int, int, int]


def _encode_cell(object_id: int, colour: int, state: int) -> int:
    kind = (DOOR, CLOSED_DOOR, LOCKED_DOOR)[state] if object_id == DOOR else object_id
    return kind | colour << 4 | (OPAQUE if OCCLUDING >> kind & 1 else 0)


# Every triple that MiniGrid can put on a board.
CODES: dict[Triple, int] = {
    (object_id, colour, state): _encode_cell(object_id, colour, state)
    for object_id in range(EMPTY, LAVA + 1)
    for colour in range(1 if object_id == EMPTY else len(COLOUR_NAMES))
    for state in range(len(DOOR_STATES) if object_id == DOOR else 1)
}
GREY_WALL = CODES[WALL, 5, 0]  # what MiniGrid shows beyond the board's edge

# Cell code -> triple, with or without the OPAQUE bit.
TRIPLES = np.zeros((256, 3), np.uint8)
for _triple, _cell_code in CODES.items():
    TRIPLES[[_cell_code, _cell_code & ~OPAQUE]] = _triple


def describe_object(triple: list[int]) -> str:
    """Return the name of an (object id, colour, state) triple, such as "locked yellow door"."""
    object_id, colour, state = triple
    name = f"{COLOUR_NAMES[colour]} {OBJECT_NAMES[object_id]}"
    return f"{DOOR_STATES[state]} {name}" if object_id == DOOR else name
