"""The shipped suites have the figures that are published for them."""

import json
from collections import Counter

import pytest

import fairgrid
from fairgrid.suite.audit import audit_suite

# From the training file of zhangdw/minigrid: line, seed, agent, door row, length, and how two hashes start.
PUBLISHED = [
    (0, 387, (1, 3, 1), 2, 16, "035cd972c29623c4", "b87926163b867d5e"),
    (1, 1105, (2, 3, 1), 1, 17, "0aef4a6d91aa69ba", "2d7626a8598df3be"),
    (5, 209, (1, 4, 2), 2, 22, "2ec7dfa88936f6d3", "f44aeb47a27e25ae"),
    (6, 2586, (2, 6, 2), 1, 21, "2133d0df6bbe88ce", "a4f490ac70758fa7"),
    (10, 2470, (2, 2, 1), 2, 16, "7dfcea815cc91fd9", "6115b1608ae749d0"),
    (11, 383, (2, 1, 3), 2, 15, "4cd497d0d6958658", "90a4b84a3bf32788"),
    (15, 1454, (1, 4, 1), 5, 13, "7baddaa446ffeb09", "94161ca402e656e1"),
    (16, 1287, (1, 6, 0), 3, 16, "e58285dbb6b05633", "f339b475e1484cdf"),
    (20, 708, (1, 3, 3), 4, 14, "b5e6248c89f77ca8", "071e8cd7373f7281"),
    (21, 3209, (3, 4, 0), 4, 14, "3c9031ff6b5378b9", "c4757104ea2e2a07"),
    (25, 74, (1, 2, 2), 5, 14, "deeee6989f979f47", "bfebf2312c5cd5f9"),
    (26, 2419, (2, 4, 0), 1, 19, "e4d7fcc043de3540", "29f3b07b60efb4b4"),
    (30, 3568, (2, 3, 2), 1, 16, "c2c7f1748c016d8b", "c068b93d0b912e62"),
    (31, 1069, (3, 3, 3), 5, 14, "93bebf31e3ba3851", "c897b93db307c55c"),
    (35, 2492, (3, 5, 0), 5, 15, "af4fbc3406490554", "b223502d9fb9dcbe"),
    (36, 3176, (1, 3, 2), 4, 13, "3f082d7fc84bf8e7", "0d2664438eee45d5"),
    (40, 3627, (2, 6, 1), 1, 20, "f2628abc693c99ec", "9aef36b889c86e07"),
    (41, 3704, (1, 2, 2), 5, 14, "756f0a6c120f6c09", "bc2e0f11abc1df37"),
    (45, 2912, (3, 1, 2), 2, 13, "1b288c39430db540", "64f9b5401a4885fa"),
    (46, 2309, (2, 2, 2), 1, 19, "92afabe9b66015bf", "e1a731152547d099"),
    (50, 333, (2, 3, 3), 3, 17, "1fc8edaa5322e7c2", "e0790258faa2918c"),
    (51, 974, (2, 2, 2), 5, 15, "018e3ea1772a71a4", "ef63adaf0ce34027"),
    (55, 2151, (2, 4, 1), 4, 18, "8fc9aa48ee7557ad", "c31b8139d4d2729d"),
    (56, 2755, (2, 6, 1), 4, 16, "372e0763ae513407", "7630b938d7d3827f"),
    (60, 2705, (2, 2, 1), 5, 12, "0a1c04b2b871dd04", "3e5ed6b2c5e20dd8"),
    (61, 2359, (1, 2, 0), 4, 18, "b69284d384af3451", "c9ec264a63abdbc4"),
    (65, 1487, (2, 4, 2), 3, 17, "4581d7ea38842f9f", "8b009db5f40490c5"),
    (66, 3335, (3, 3, 2), 4, 17, "0bded1d57d7e1599", "a248e5010441a6b8"),
    (70, 2099, (1, 5, 3), 3, 18, "93301262b5b312b5", "cbfab5eb24a5fcba"),
    (71, 2576, (2, 6, 0), 3, 17, "bde6ad891ae1cdf1", "76b256e16a9e6fc5"),
    (75, 2341, (1, 1, 0), 2, 15, "1bab70c4dd4a5cff", "4841c275f2a55167"),
    (76, 1405, (1, 6, 3), 2, 17, "e94a47d854f25546", "7dd3fa6e8fe4c841"),
    (80, 1439, (3, 3, 2), 1, 19, "a38a399404774840", "3d29c6d41e207f18"),
    (81, 1962, (1, 3, 0), 5, 13, "97bbea0382fdb5c5", "214c62c5d2fe407c"),
    (85, 734, (2, 2, 3), 5, 16, "70092bb0be5ec601", "363cd7e12460ea6c"),
    (86, 4000, (3, 3, 0), 5, 15, "0803d20aeea98260", "d355aab34e2730eb"),
    (90, 2120, (3, 1, 2), 3, 15, "981a6017627740f4", "1a9490931efa05a4"),
    (91, 2374, (2, 2, 3), 4, 14, "c1dc2db24eecbf11", "9863850c75bd25db"),
    (95, 1471, (3, 5, 0), 5, 9, "5b1fde8466f48564", "540295bf2845c711"),
    (96, 850, (1, 5, 1), 4, 14, "7e52fe708f030b23", "d4f06122b244ae87"),
]


def test_doorkey_has_the_published_split(doorkey):
    assert Counter(task.metadata["split"] for task in doorkey.candidates) == {
        "train": 2886,
        "validation": 256,
        "reserved": 201,
    }
    record = json.loads((doorkey.directory / "evaluation-256.selection.json").read_text())
    assert (record["selection"], record["boundaries"], len(record["quotas"])) == (
        "minigrid-eval-256-v1",
        [14, 17, 19],
        80,
    )
    assert record["counts"]["validation_groups"] == 242
    assert doorkey.world.protocol == "minigrid-doorkey-8x8-h64-v1"


@pytest.mark.parametrize("published", PUBLISHED)
def test_doorkey_has_the_published_rows(doorkey, published):
    task = doorkey["train"][published[0]]
    state, metadata = task.initial_state, task.metadata
    assert published[1:] == (
        metadata["seed"],
        (*state["agent_pos"], state["agent_dir"]),
        metadata["door_position"],
        metadata["shortest_length"],
        metadata["image_sha256"][:16],
        metadata["split_group_id"][:16],
    )


def test_audit_shows_what_the_published_split_shares(doorkey):
    assert audit_suite(doorkey) == {
        "task": (0, 256),
        "picture": (0, 256),
        "group": (0, 256),
        "scene": (0, 256),
        "board": (255, 256),
        "layout": (256, 256),
        "distinct_layouts": (20, 20),
        "solution_states": (3752, 4297),
    }


@pytest.mark.parametrize(
    "name", ["doorkey-8x8-layouts", "doorkey-8x8-varied", "doorkey-16x16", "lava-crossing", "multiroom"]
)
def test_layout_suites_share_nothing(cli, name):
    overlap = json.loads(cli("audit", name, "--json").stdout)["overlap"]
    assert len(overlap) == 8
    assert all(counts["shared"] == 0 and counts["total"] > 0 for counts in overlap.values())


def test_layout_suite_has_every_state_and_every_wall_on_both_sides():
    suite = fairgrid.load_suite("doorkey-8x8-layouts")
    assert len(suite.candidates) == 20_400
    for split in suite.values():
        assert {task.metadata["wall_position"] for task in split} == {2, 3, 4, 5}
