import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fairgrid.reports.frames import FrameStore
from fairgrid.worlds.base import TiledImages


@given(
    st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), max_size=6),
    st.integers(1, 12),
    st.integers(0, 99),
    st.booleans(),
)
def test_frame_store_round_trips_every_frame(shapes, tile, seed, as_tiles):
    rng, store = np.random.default_rng(seed), FrameStore()
    tiles = rng.integers(256, size=(2, tile, tile, 3), dtype=np.uint8)
    scenes = [rng.integers(2, size=shape) for shape in shapes]
    frames = [tiles[scene].swapaxes(1, 2).reshape(len(scene) * tile, -1, 3) for scene in scenes]
    given = [TiledImages(scene[None], tiles) for scene in scenes] if as_tiles else frames
    for (position, index), frame in zip(list(map(store.add_frame, given)), frames, strict=True):
        sequence = store.sequences[position]
        decoded_tiles = [np.array(Image.open(io.BytesIO(png))) for png in sequence.pngs]
        assert (
            np.vstack(
                [
                    np.hstack([decoded_tiles[index_in_atlas] for index_in_atlas in row])
                    for row in sequence.grids[index]
                ]
            )
            == frame
        ).all()
