"""Datasets

Rates are rows per CPU second, over 400 rows. For PNG encoding, the baseline is Pillow on a frame that
MiniGrid has already rendered. For reading, it is the same rows stored as RGB PNGs, and every PIL image is
loaded. Batches have 32 shuffled rows. The limit is the ratio when decoding costs nothing, because every cell
returns the same prerendered image. What remains is the formatter of `datasets`: it copies each image into the
batch, transposes it for torch, and with every column as NumPy creates an array for each cell of the board.
"""

import io
import tempfile
import time
import timeit
from collections import deque
from unittest import mock

import datasets
import numpy as np
import PIL.Image
from timing import print_section, print_table
from torch.utils.data import DataLoader

import fairgrid
from fairgrid.hub.array_image import ArrayImage
from fairgrid.hub.image import StateImage

SUITES = ("doorkey-8x8", "doorkey-16x16")
ROW_COUNT = 400
BATCH_SIZE = 32


def load_images(rows):
    return (row["image"].load() for row in rows)


READERS = {
    "row by row": load_images,
    "streamed": lambda rows: load_images(rows.to_iterable_dataset()),
    "batches, NumPy images": lambda rows: (
        rows.shuffle(0).with_format("numpy", ["image"], output_all_columns=True).iter(BATCH_SIZE)
    ),
    "batches, all columns NumPy": lambda rows: rows.shuffle(0).with_format("numpy").iter(BATCH_SIZE),
    "DataLoader, NumPy format": lambda rows: make_data_loader(rows, "numpy"),
    "DataLoader, torch format": lambda rows: make_data_loader(rows, "torch"),
}


def make_data_loader(rows, format_name):
    rows = rows.select_columns(["image", "metadata"])
    return DataLoader(
        rows.with_format(format_name, ["image"], output_all_columns=True), BATCH_SIZE, shuffle=True
    )


def measure_best_cpu_seconds(function, repeats=3):
    return min(timeit.repeat(function, timer=time.process_time, repeat=repeats, number=1))


def measure_reader(read, lazy, stored, frame):
    """Return the CPU seconds for lazy rows, for stored rows, and for rows whose decoding is free."""

    def measure_pass(rows):  # like a `for` loop, it keeps each batch while it reads the next
        return measure_best_cpu_seconds(lambda: deque(read(rows), 1), 1)

    def measure_free_pass(image):
        with mock.patch.object(StateImage, "decode_example", lambda *_, **__: image):
            return measure_pass(lazy)

    rounds = [
        (measure_pass(lazy), measure_pass(stored), measure_free_pass(ArrayImage(frame))) for _ in range(4)
    ]
    return np.min(rounds, axis=0)


def encode_with_pillow(frame):
    buffer = io.BytesIO()
    PIL.Image.fromarray(frame).save(buffer, "PNG")
    return buffer.getvalue()


def format_row(label, seconds, peer_seconds, floor_seconds=None):
    return (
        label,
        f"{ROW_COUNT / seconds:,.0f}/s",
        f"{ROW_COUNT / peer_seconds:,.0f}/s",
        f"{peer_seconds / seconds:.1f}×",
        f"{peer_seconds / floor_seconds:.1f}×" if floor_seconds else "",
    )


def measure_suite(name, cache):
    suite = fairgrid.load_suite(name)
    states = [task.initial_state for task in suite["train"][:ROW_COUNT]]
    frames = [
        fairgrid.restore_native(state).get_frame(highlight=False, tile_size=suite.world.tile_size)
        for state in states
    ]
    assert all(map(np.array_equal, frames, map(suite.world.draw, states)))

    # Compressed tile rows are cached, so only the first pass measures the cost of unseen frames.
    start = time.process_time()
    pngs = [suite.world.encode_png(state) for state in states]
    first_pass_seconds = time.process_time() - start
    assert all(
        np.array_equal(PIL.Image.open(io.BytesIO(png)), frame)
        for png, frame in zip(pngs, frames, strict=True)
    )
    peer_seconds = measure_best_cpu_seconds(lambda: list(map(encode_with_pillow, frames)), 2)
    yield format_row(f"{name}: frame to PNG, first pass", first_pass_seconds, peer_seconds)
    yield format_row(
        f"{name}: frame to PNG, later",
        measure_best_cpu_seconds(lambda: list(map(suite.world.encode_png, states))),
        peer_seconds,
    )

    lazy = fairgrid.load_dataset(name, split=f"train[:{ROW_COUNT}]", cache_dir=cache)
    stored = lazy.remove_columns("image").map(
        lambda _, index: {"image": encode_with_pillow(frames[index])},
        with_indices=True,
        features=datasets.Features({**lazy.features, "image": datasets.Image()}),
        new_fingerprint=name,
    )
    for reader_name, read in READERS.items():
        yield format_row(f"{name}: read {reader_name}", *measure_reader(read, lazy, stored, frames[0]))


if __name__ == "__main__":
    print_section(__doc__)
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as cache:
        print_table(
            ["What", "fairgrid", "Peer", "Ratio", "Limit"],
            [row for name in SUITES for row in measure_suite(name, cache)],
        )
