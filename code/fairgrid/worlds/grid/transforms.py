"""Reflections and recolourings of a state, which preserve its solution length."""

import re
from collections.abc import Callable
from typing import Any

from fairgrid.worlds.base import State
from fairgrid.worlds.grid.cells import BALL, BOX, COLOUR_NAMES, DOOR, KEY
from fairgrid.worlds.grid.schema import IN_HAND

RECOLOURED_KINDS = (DOOR, KEY, BALL, BOX)  # the instructions name the colours of walls, goals and lava
_COLOUR_WORD = re.compile(rf"\b({'|'.join(COLOUR_NAMES)})\b(?! (?:goal|square|wall|floor))")


def _map_state(state: State, map_position: Callable[[Any], Any], map_object: Callable[[Any], Any]) -> State:
    """Return `state` with `map_position` applied to every position and `map_object` to every triple."""
    mapped: State = state | {
        "grid": [[map_object(cell) for cell in column] for column in state["grid"]],
        "agent_pos": map_position(state["agent_pos"]),
        "carrying": state["carrying"] and map_object(state["carrying"]),
    }
    if state.get("target"):
        mapped["target"] = map_position(state["target"])
    if "contents" in state:
        boxes: list[dict[str, Any]] = [
            {"position": map_position(box["position"]), "object": map_object(box["object"])}
            for box in state["contents"]
        ]
        mapped["contents"] = sorted(boxes, key=lambda box: box["position"])
    if "clauses" in state:
        # `cells` and `kinds` stay unsorted: their order encodes first and second, or win and loss.
        mapped["clauses"] = [
            clause
            | {key: sorted(map(map_position, clause[key])) for key in ("objects", "anchors")}
            | {
                "cells": list(map(map_position, clause["cells"])),
                "kinds": list(map(map_object, clause["kinds"])),
            }
            for clause in state["clauses"]
        ]
    return mapped


def mirror_state(state: State) -> State:
    """Reflect the state left to right, including the direction words of the mission."""
    max_x = state["width"] - 1
    mapped = _map_state(state, lambda xy: xy if xy == IN_HAND else [max_x - xy[0], xy[1]], list)
    opposites = {"left": "right", "right": "left", "east": "west", "west": "east"}
    return mapped | {
        "grid": mapped["grid"][::-1],
        "agent_dir": (2 - state["agent_dir"]) % 4,
        "mission": re.sub(rf"\b({'|'.join(opposites)})\b", lambda word: opposites[word[0]], state["mission"]),
    }


def transpose_state(state: State) -> State:
    """Exchange x and y. The mission is unchanged, so it must have no direction words."""
    mapped = _map_state(state, lambda xy: xy[::-1], list)
    return mapped | {
        "grid": [list(row) for row in zip(*mapped["grid"], strict=True)],
        "width": state["height"],
        "height": state["width"],
        "agent_dir": state["agent_dir"] ^ 1,  # east <-> south, west <-> north
    }


def recolour_state(state: State, offset: int) -> State:
    """Rotate the colours of doors, keys, balls and boxes by `offset`, in the mission too."""
    count = len(COLOUR_NAMES)
    colours = [(colour + offset) % count for colour in range(count)]
    names = {name: COLOUR_NAMES[colour] for name, colour in zip(COLOUR_NAMES, colours, strict=True)}

    def recolour_object(cell: list[int]) -> list[int]:
        return [cell[0], colours[cell[1]] if cell[0] in RECOLOURED_KINDS else cell[1], cell[2]]

    mission = _COLOUR_WORD.sub(lambda word: names[word[0]], state["mission"])
    return _map_state(state, list, recolour_object) | {"mission": mission}
