"""Converts BabyAI's instruction tree to clauses, and rebuilds it from clauses at any step of an episode."""

from collections.abc import Callable
from typing import Any

from minigrid.core.roomgrid import Room
from minigrid.envs.babyai.core import verifier

from fairgrid.errors import UnsupportedError
from fairgrid.worlds.base import State
from fairgrid.worlds.grid.missions import versions
from fairgrid.worlds.grid.schema import IN_HAND, QUIRKS, make_clause

_VERBS = {
    verifier.GoToInstr: "goto",
    verifier.PickupInstr: "pickup",
    verifier.OpenInstr: "open",
    verifier.PutNextInstr: "putnext",
}
_RULES = frozenset({"verify", "verify_action", "update_objs_poss", "find_matching_objs"})


def _get_supported_class(obj: Any, *supported: type) -> type:
    cls = type(obj).__base__ if type(obj).__module__ == versions.__name__ else type(obj)
    if cls not in supported or not _RULES.isdisjoint(vars(obj)):
        raise UnsupportedError(f"{type(obj).__name__} is not one of BabyAI's own instructions")
    return cls


def _list_stages(root: Any, won: bool) -> list[list[tuple[Any, bool]]]:
    """Return each stage's (instruction, done) pairs, in execution order."""

    def get_children(instruction: Any) -> list[tuple[Any, bool]]:
        first_done, second_done = instruction.a_done == "success", instruction.b_done == "success"
        return [(instruction.instr_a, first_done), (instruction.instr_b, second_done)]

    stages = [(root, won)]
    if isinstance(root, verifier.BeforeInstr | verifier.AfterInstr):
        is_before = (
            _get_supported_class(root, verifier.BeforeInstr, verifier.AfterInstr) is verifier.BeforeInstr
        )
        stages = get_children(root)[:: 1 if is_before else -1]
        if root.strict:
            raise UnsupportedError("a strict sequence of instructions is not modelled")
    return [
        get_children(stage)
        if _get_supported_class(stage, verifier.AndInstr, *_VERBS) is verifier.AndInstr
        else [(stage, done)]
        for stage, done in stages
    ]


def read_instructions(env: Any, won: bool) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the clauses and quirks of a BabyAI env. Raises UnsupportedError for custom instructions."""
    width, cells = env.grid.width, [*env.grid.grid, env.carrying]
    located = [(index, obj) for index, obj in enumerate(cells) if obj is not None]

    def find_positions(description: Any, portable_only: bool = False) -> list[list[int]]:
        _get_supported_class(description, verifier.ObjDesc)
        members = {id(obj) for obj in description.obj_set if not portable_only or obj.can_pickup()}
        if any(id(obj.contains) in members for _, obj in located):
            raise UnsupportedError("a mission about an object inside a box is not modelled")
        indexes = [index for index, obj in located if id(obj) in members]
        return sorted(
            list(IN_HAND) if index == len(cells) - 1 else [index % width, index // width] for index in indexes
        )

    clauses, quirks, is_active = [], set(), True
    for stage_index, stage in enumerate(_list_stages(env.instrs, won)):
        for instruction, done in stage:
            verb = _VERBS[_get_supported_class(instruction, *_VERBS)]
            strict = bool(getattr(instruction, "strict", False)) and len(stage) == 1
            clause = make_clause(verb, stage=stage_index, strict=strict, done=done)
            if verb == "putnext":
                clause["objects"] = find_positions(instruction.desc_move, portable_only=True)
                clause["anchors"] = find_positions(instruction.desc_fixed)
            else:
                clause["objects"] = find_positions(instruction.desc, portable_only=verb == "pickup")
            if verb == "goto":
                tracked = sorted([int(x), int(y)] for x, y in instruction.desc.obj_poss)
                clause["cells"] = [cell for cell in tracked if cell not in clause["objects"]]
            clauses.append(clause)

            observed_held = getattr(instruction, "preCarrying", env.carrying)
            if is_active and not done and observed_held is not env.carrying:
                quirks.add("load_unnoticed")
            if strict and stage_index and versions.has_quirk(env.instrs, "handover_can_fail"):
                quirks.add("handover_can_fail")
            if strict and verb == "putnext" and versions.has_quirk(instruction, "any_pickup_fails"):
                quirks.add("any_pickup_fails")
        is_active = all(done for _, done in stage)
    return clauses, [name for name in QUIRKS if name in quirks]


def restore_instructions(env: Any, state: State, get_object: Callable[[list[int]], Any]) -> None:
    """Set `env.instrs` from the clauses of `state`. The env's grid must already match `state`."""
    versions.reject_done_actions()
    quirks = state["quirks"]

    def make_desc(
        kind: str | None, positions: list[list[int]], stale_cells: list[list[int]]
    ) -> verifier.ObjDesc:
        # Bypass `reset_verifier`, which would match the objects again from the current pose.
        result = verifier.ObjDesc(kind)
        result.obj_set = list(map(get_object, positions))
        result.obj_poss = [tuple(cell) for cell in positions + stale_cells if cell != IN_HAND]
        for obj, position in zip(result.obj_set, positions, strict=True):
            obj.cur_pos = tuple(position)
        return result

    def make_instruction(clause: dict[str, Any], is_active: bool) -> tuple[Any, bool]:
        verb, strict = clause["verb"], clause["strict"]
        subject = make_desc("door" if verb == "open" else None, clause["objects"], clause["cells"])
        if verb == "goto":
            result: Any = verifier.GoToInstr(subject)
            result.strict = strict
        elif verb == "putnext":
            cls = versions.select_class("any_pickup_fails", quirks) if strict else verifier.PutNextInstr
            result = cls(subject, make_desc(None, clause["anchors"], []), strict)
        else:
            result = (verifier.OpenInstr if verb == "open" else verifier.PickupInstr)(subject, strict)
        if verb in ("pickup", "putnext"):
            result.preCarrying = env.carrying if is_active and "load_unnoticed" not in quirks else None
        result.env = env
        return result, clause["done"]

    def join_instructions(cls: type, parts: list[tuple[Any, bool]]) -> tuple[Any, bool]:
        if len(parts) == 1:
            return parts[0]
        result = cls(*(part for part, _ in parts))
        result.env, (result.a_done, result.b_done) = env, (done and "success" for _, done in parts)
        return result, all(done for _, done in parts)

    stages: list[tuple[Any, bool]] = []
    for stage_index in range(state["clauses"][-1]["stage"] + 1):
        is_active = all(done for _, done in stages)
        clauses = [clause for clause in state["clauses"] if clause["stage"] == stage_index]
        instructions = [make_instruction(clause, is_active) for clause in clauses]
        stages.append(join_instructions(verifier.AndInstr, instructions))
    can_fail = len(stages) > 1 and state["clauses"][-1]["strict"]
    sequence_class = versions.select_class("handover_can_fail", quirks) if can_fail else verifier.BeforeInstr
    env.instrs = join_instructions(sequence_class, stages)[0]
    env.surface = state["mission"]
    # A drop looks up the agent's room and ignores the result.
    env.room_size, env.num_rows, env.num_cols = max(env.width, env.height), 1, 1
    env.room_grid = [[Room((0, 0), (env.width, env.height))]]
