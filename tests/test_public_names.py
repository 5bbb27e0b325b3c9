import fairgrid


def test_every_public_name_exists():
    assert all(callable(getattr(fairgrid, name)) for name in fairgrid.__all__)
