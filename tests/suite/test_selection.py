import random
from fractions import Fraction
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from fairgrid.errors import InputError
from fairgrid.suite.selection import Candidate, allocate_quotas, compute_quartiles, select_split

WORLD = SimpleNamespace(kind="test", columns=SimpleNamespace(is_paired=False, strata=("side",)))


def test_quartiles_are_by_nearest_rank():
    assert compute_quartiles([4, 1, 3, 2]) == [1, 2, 3]
    assert compute_quartiles([1, 2, 3, 4, 5]) == [2, 3, 4]
    assert compute_quartiles([7]) == [7, 7, 7]


def test_tied_remainders_go_to_the_earlier_stratum():
    assert allocate_quotas([5, 5, 5], 4) == [2, 1, 1]


@given(st.lists(st.integers(1, 500), min_size=1, max_size=30), st.data())
def test_quotas_add_up_and_stay_within_one_of_the_share(sizes, data):
    total_quota = data.draw(st.integers(0, sum(sizes)))
    quotas = allocate_quotas(sizes, total_quota)
    assert sum(quotas) == total_quota
    assert all(
        abs(quota - Fraction(size * total_quota, sum(sizes))) < 1
        for size, quota in zip(sizes, quotas, strict=True)
    )


def test_no_selection_leaks():
    rng, success_count = random.Random(0), 0
    for _ in range(300):
        candidates = []
        for number in range(rng.randint(1, 120)):
            layout = rng.randrange(12)
            group = f"{layout}-{rng.randrange(8)}"
            scene, image = f"{layout}-{rng.randrange(30)}", str(rng.randrange(200))
            keys = group, scene, image, str(layout)
            candidates.append(Candidate(f"{number:04}", *keys, rng.randint(1, 9), (layout % 3,), number))
        size, holdout = rng.randint(0, 30), rng.choice(["state", "layout"])
        try:
            selection = select_split(WORLD, candidates, size, holdout)
        except InputError as error:
            assert "too few distinct states" in str(error)
            continue
        success_count += 1
        train, validation = (
            [candidate for candidate in candidates if selection.get_split(candidate) == name]
            for name in ("train", "validation")
        )
        assert len(validation) == size and train
        for field in ("split_group", "scene", "image_sha256"):
            assert not {getattr(candidate, field) for candidate in train} & {
                getattr(candidate, field) for candidate in validation
            }
        assert holdout == "state" or not {candidate.layout for candidate in train} & {
            candidate.layout for candidate in validation
        }
    assert success_count > 200
