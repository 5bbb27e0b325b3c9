"""Two callable policies for DoorKey that read the text board. Neither sees more than a model would.

fairgrid eval --text-only --policy examples/text_policy.py:careful
fairgrid eval --text-only --policy examples/text_policy.py:careless -r 8
"""

import random
from collections import deque

DIRECTIONS = {">>": (1, 0), "vv": (0, 1), "<<": (-1, 0), "^^": (0, -1)}
# (symbol, name, action). The first whose symbol is on the board is the next object to face and act on.
SUBGOALS = [
    ("K", "key", "pickup"),
    ("L", "locked door", "toggle"),
    ("D", "door", "toggle"),
    ("G", "goal", "forward"),
]


def parse_board(text):
    rows = [line.split() for line in text.splitlines() if line.startswith("##")]
    return {(x, y): symbol for y, row in enumerate(rows) for x, symbol in enumerate(row)}


def find_path(board, letter):
    """Return the shortest action sequence that makes the agent face the cell with `letter`."""
    start = next((position, DIRECTIONS[symbol]) for position, symbol in board.items() if symbol in DIRECTIONS)
    paths, frontier = {start: []}, deque([start])
    while True:
        (x, y), (dx, dy) = pose = frontier.popleft()
        ahead = x + dx, y + dy
        if board[ahead][0] == letter:
            return paths[pose]
        moves = {"left": ((x, y), (dy, -dx)), "right": ((x, y), (-dy, dx))}
        if board[ahead][0] in ".O":
            moves["forward"] = ahead, (dx, dy)
        for action, next_pose in moves.items():
            if next_pose not in paths:
                paths[next_pose] = [*paths[pose], action]
                frontier.append(next_pose)


def careful(prompt):
    board = parse_board(prompt.text)
    letters = {symbol[0] for symbol in board.values()}
    letter, name, final_action = next(subgoal for subgoal in SUBGOALS if subgoal[0] in letters)
    plan = [*find_path(board, letter), final_action]
    return f"<think>Next is the {name}: {', '.join(plan)}.</think>\n<action>{plan[0]}</action>"


def careless(prompt):
    if random.random() < 0.55:
        return f"<think>I will guess.</think>\n<action>{random.choice(prompt.actions)}</action>"
    return careful(prompt)
