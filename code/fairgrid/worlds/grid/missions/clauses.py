"""Validates a state's clauses and converts them to and from the bytes that `rules.py` reads."""

from typing import Any

import numpy as np

from fairgrid.errors import InputError
from fairgrid.worlds.base import State
from fairgrid.worlds.grid.cells import CODES, DOORS, EMPTY, GOAL, KIND, LAVA, PORTABLE
from fairgrid.worlds.grid.missions import rules
from fairgrid.worlds.grid.missions.rules import HELD_MARKS, MARKS
from fairgrid.worlds.grid.rules import HELD, WON
from fairgrid.worlds.grid.schema import BABYAI_VERBS, IN_HAND, QUIRKS, Clause, MissionState, get_cell_index

OUTCOME_OF_ENDING = {None: 0, "won": WON, "lost": rules.LOST}
_ENDING_OF_OUTCOME = {outcome: ending for ending, outcome in OUTCOME_OF_ENDING.items()}
_VERB_FIELDS = dict(zip(BABYAI_VERBS, (rules.GOTO, rules.PICK_UP, rules.OPEN, rules.PUT_NEXT), strict=True))
_ANY_OBJECT = ~(1 << EMPTY)
_OBJECT_KINDS = {"goto": _ANY_OBJECT, "pickup": PORTABLE, "open": DOORS, "putnext": PORTABLE}
# (verb, number of kinds, number of cells) -> rule
_RULES = {
    ("fetch", 1, 0): rules.FETCH,
    ("stop_beside", 0, 1): rules.STOP_BESIDE_CELL,
    ("stop_beside", 1, 0): rules.STOP_BESIDE_KIND,
    ("put_near", 2, 1): rules.PUT_NEAR,
    ("open_in_order", 0, 2): rules.OPEN_IN_ORDER,
    ("enter", 0, 2): rules.ENTER,
}


def _check_progress(state: MissionState) -> None:
    stages = [clause.stage for clause in state.clauses]
    if stages != sorted(stages) or stages[0] or max(map(stages.count, (0, 1))) > 2:
        raise InputError(f"clauses need 1 or 2 of stage 0, then 0 to 2 of stage 1, got stages {stages}")
    done = [clause.done for clause in state.clauses]
    if any(done[stages.count(0) :]) and not all(done[: stages.count(0)]):
        raise InputError(f"a stage 1 clause is done before stage 0: got stages {stages}, done {done}")
    if all(done) != (state.ending == "won"):
        raise InputError(
            f'ending must be "won" if and only if every clause is done, got {state.ending!r} and done {done}'
        )
    if state.quirks != [name for name in QUIRKS if name in state.quirks]:
        raise InputError(f"quirks must appear once each, in the order {QUIRKS}, got {state.quirks}")


def _pack_minigrid_clause(
    state: MissionState, clause: Clause, cells: np.ndarray, mission: np.ndarray
) -> None:
    rule = _RULES.get((clause.verb, len(clause.kinds), len(clause.cells)))
    if len(state.clauses) > 1 or clause.objects or clause.anchors or clause.strict:
        raise InputError(f"{clause.verb} must be the only clause, not strict, without objects or anchors")
    if rule is None:
        raise InputError(
            f"a {clause.verb} clause cannot have {len(clause.kinds)} kinds and {len(clause.cells)} cells"
        )
    mission[rules.RULE] = rule
    for index, kind in enumerate(clause.kinds):
        code = CODES.get((kind[0], kind[1], kind[2]), 0)
        if not PORTABLE >> (code & KIND) & 1:
            raise InputError(f"kinds[{index}] must be a key, ball or box, got {kind}")
        mission[rules.KINDS + index] = code
    for index, position in enumerate(clause.cells):
        code = int(cells[get_cell_index(state, position, f"cells[{index}]")])
        if rule == rules.OPEN_IN_ORDER and not DOORS >> (code & KIND) & 1:
            raise InputError(f"cells[{index}] must be the position of a door, got {position}")
        mission[rules.CELLS + 2 * index :][:2] = position


def _pack_babyai_clause(
    state: MissionState, index: int, held: int, cells: np.ndarray, mission: np.ndarray
) -> None:
    clause, bit = state.clauses[index], 1 << index
    verb = clause.verb
    if clause.kinds or (clause.anchors and verb != "putnext") or (clause.cells and verb != "goto"):
        raise InputError(
            f"clauses[{index}] ({verb}) must have no kinds; only putnext has anchors, and only goto has cells"
        )
    mission[_VERB_FIELDS[verb]] |= bit
    mission[rules.STRICT] |= bit * clause.strict
    mission[rules.HAS_STALE_MARKS] |= bool(clause.cells)
    for name, positions, kinds, mark in (
        ("objects", clause.objects, _OBJECT_KINDS[verb], bit),
        ("anchors", clause.anchors, _ANY_OBJECT, bit << 4),
        ("cells", clause.cells, 1 << EMPTY | PORTABLE, bit << 4),
    ):
        field_name = f"clauses[{index}].{name}"
        if positions != list(map(list, sorted(set(map(tuple, positions))))):
            raise InputError(f"{field_name} must be sorted, without duplicates, got {positions}")
        for position in positions:
            if position == IN_HAND and name != "cells":
                offset, code = HELD_MARKS, held or EMPTY
            else:
                cell = get_cell_index(state, position, field_name)
                offset, code = MARKS + cell, int(cells[cell])
            if not kinds >> (code & KIND) & 1 or (name == "cells" and position in clause.objects):
                raise InputError(f"{field_name} has {position}, which is not a valid target for {verb}")
            mission[offset] |= mark


def pack_clauses(state: MissionState, head: np.ndarray, cells: np.ndarray, mission: np.ndarray) -> None:
    """Fill `mission`, the zeroed tail of a board with cell plane `cells`. May raise InputError."""
    _check_progress(state)
    kinds = cells & KIND
    if (kinds == GOAL).any():
        raise InputError("grid must not contain a goal when the state has a mission")
    if kinds[get_cell_index(state, state.agent_pos, "agent_pos")] == LAVA and not state.ending:
        raise InputError(f"ending must be set when agent_pos {state.agent_pos} is on lava, got None")
    if not all(PORTABLE >> item.object[0] & 1 for item in state.contents):
        raise InputError(f"with a mission, contents must be keys, balls or boxes, got {state.contents}")
    mission[rules.ENDING] = OUTCOME_OF_ENDING[state.ending]
    mission[rules.QUIRKS] = sum(1 << QUIRKS.index(name) for name in state.quirks)
    for index, clause in enumerate(state.clauses):
        mission[rules.CLAUSES] |= 1 << index
        mission[rules.FIRST_STAGE] |= (clause.stage == 0) << index
        mission[rules.FINISHED] |= clause.done << index
        if clause.verb in BABYAI_VERBS:
            _pack_babyai_clause(state, index, int(head[HELD]), cells, mission)
        else:
            _pack_minigrid_clause(state, clause, cells, mission)


def unpack_clauses(mission: np.ndarray, template: State) -> State:
    """Return the `clauses`, `quirks` and `ending` fields that `mission` encodes."""
    height, header = template["height"], mission[:MARKS].tolist()
    marks = mission[MARKS:]
    marked = [(IN_HAND, header[HELD_MARKS])]
    marked += [(list(divmod(offset, height)), marks.item(offset)) for offset in marks.nonzero()[0].tolist()]

    def unpack_clause(index: int, clause: dict[str, Any]) -> dict[str, Any]:
        first, second = ([list(xy) for xy, bits in marked if bits >> index + shift & 1] for shift in (0, 4))
        verb = clause["verb"]
        return clause | {
            "done": bool(header[rules.FINISHED] >> index & 1),
            "objects": first,
            "anchors": second if verb == "putnext" else [],
            "cells": second if verb == "goto" else list(map(list, clause["cells"])),
            "kinds": list(map(list, clause["kinds"])),
        }

    return {
        "clauses": [unpack_clause(index, clause) for index, clause in enumerate(template["clauses"])],
        "quirks": [name for index, name in enumerate(QUIRKS) if header[rules.QUIRKS] >> index & 1],
        "ending": _ENDING_OF_OUTCOME[header[rules.ENDING]],
    }
