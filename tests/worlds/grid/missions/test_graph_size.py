"""The estimate and the lower bound of a graph's size, compared with the graph."""

import random
from contextlib import suppress

import pytest

from fairgrid.errors import LimitError
from fairgrid.worlds.grid import explore, search
from fairgrid.worlds.grid.babyai_search.graph_size import compute_min_node_count
from fairgrid.worlds.grid.world import infer_world
from worlds.grid.missions.mission_boards import get_source, make_random_mission, parse_mission


def count_nodes(state, actions=range(6)):
    return len(search.build_state_graph([state], actions, 2**13).outcome)


@pytest.mark.parametrize("stage", ["goto a", "pickup k", "putnext a k"])
def test_node_count_estimate_has_the_magnitude_of_the_graph(stage):
    state = parse_mission("###### #>...# #..k.# #...a# ######", stage)
    solver = infer_world(state).solver
    assert 1 / 4 < solver.estimate_node_count(state) / len(solver.build_graph([state]).outcome) < 4


def test_lower_bound_holds_on_random_missions(request):
    rng, ratios = random.Random(0), []
    while len(ratios) < request.config.getoption("steps") // 40:
        state = make_random_mission(rng, max_side=6, max_objects=4)
        actions = rng.choice([range(6), range(6), range(4)])
        with suppress(LimitError):
            ratios.append(compute_min_node_count(state, actions) / count_nodes(state, actions))
    assert 0.1 < max(ratios) <= 1


@pytest.mark.parametrize(
    ("layout", "stage", "strict"),
    [
        ("###### #>...# #.kb.# #....# ######", "pickup a", True),  # any pickup loses
        ("###### #>.a## ##.### #....# #k..b# ######", "goto a", False),  # the first move wins
        ("####### #>.a..# ###.kb# #######", "goto a", False),  # the target blocks the distractors
        ("###### #k>.b# ######", "goto a", False),  # no leaf is empty
    ],
)
def test_lower_bound_holds_where_distractors_cannot_be_rearranged(layout, stage, strict):
    state = parse_mission(layout, stage, strict=strict)
    assert compute_min_node_count(state, range(6)) <= count_nodes(state)


@pytest.mark.parametrize("level", ["PickupLoc", "Open"])
def test_oversized_graph_is_refused_without_a_search(level, monkeypatch):
    monkeypatch.delattr(explore, "run_bfs")
    source = get_source(f"BabyAI-{level}-v0")
    with pytest.raises(LimitError, match="limit of 4,194,304 states"):
        source.world.solver.build_graph([source.generate(0)])
