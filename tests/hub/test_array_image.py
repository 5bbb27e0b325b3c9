"""`ArrayImage` against a plain PIL image of the same pixels."""

import copy
import hashlib
import io
import pickle

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageOps
import pytest

import fairgrid
from fairgrid.hub.array_image import ArrayImage

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)


def encode_png(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def paste_onto_canvas(image):
    (canvas := PIL.Image.new("RGB", (12, 12))).paste(image, (1, 2))
    return canvas


OPERATIONS = {
    "tobytes": lambda image: image.tobytes(),
    "getpixel": lambda image: image.getpixel((7, 2)),
    "core_access": lambda image: image.im.getpixel((7, 2)),
    "pixel_access": lambda image: image.load().__setitem__((7, 2), (1, 2, 3)),
    "putpixel": lambda image: image.putpixel((7, 2), (1, 2, 3)),
    "putalpha": lambda image: image.putalpha(7),
    "frombytes": lambda image: image.frombytes(bytes(PIXELS.size)),
    "draw": lambda image: PIL.ImageDraw.Draw(image).line((0, 0, 5, 5), "red"),
    "thumbnail": lambda image: image.thumbnail((4, 4)),
    "resize": lambda image: image.resize((5, 3)),
    "convert": lambda image: image.convert("L"),
    "mirror": PIL.ImageOps.mirror,
    "paste": paste_onto_canvas,
    "save": encode_png,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": pickle.dumps,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_match_a_plain_image(name):
    actual, expected = ArrayImage(PIXELS), PIL.Image.fromarray(PIXELS).copy()
    earlier_array = np.asarray(actual)
    assert OPERATIONS[name](actual) == OPERATIONS[name](expected)
    assert np.array_equal(actual, expected) and np.array_equal(earlier_array, PIXELS)


def test_equality_compares_pixels_in_both_directions():
    plain = PIL.Image.fromarray(PIXELS)
    assert ArrayImage(PIXELS) == plain and plain == ArrayImage(PIXELS)
    assert ArrayImage(PIXELS) == ArrayImage(PIXELS) and ArrayImage(PIXELS) != ArrayImage(PIXELS[::-1])


def test_arrays_are_read_only_views_of_a_private_copy():
    source = PIXELS.copy()[:, ::-2]
    image = ArrayImage(source)
    source[:] = 0
    array = np.asarray(image)
    assert np.array_equal(array, PIXELS[:, ::-2]) and not array.flags.writeable
    assert np.shares_memory(array, np.asarray(image)) and not np.shares_memory(array, np.array(image))


def test_closed_image_raises():
    (image := ArrayImage(PIXELS)).close()
    with pytest.raises(ValueError, match="closed image"):
        np.asarray(image)


@pytest.mark.parametrize("format_name", ["numpy", pytest.param("torch", marks=pytest.mark.needs("torch"))])
def test_shuffled_batches_have_the_recorded_pixels_without_loading(
    format_name, tmp_path_factory, monkeypatch
):
    monkeypatch.setattr(ArrayImage, "load", lambda _: pytest.fail("an image was copied into Pillow"))
    cache_directory = tmp_path_factory.getbasetemp() / "datasets"
    rows = fairgrid.load_dataset("doorkey-8x8", split="validation[:12]", cache_dir=cache_directory).shuffle(0)
    batches = list(rows.with_format(format_name, ["image"], output_all_columns=True).iter(4))
    for batch in batches:
        images = batch["image"].permute(0, 2, 3, 1).numpy() if format_name == "torch" else batch["image"]
        hashes = [hashlib.sha256(image.tobytes()).hexdigest() for image in images]
        assert hashes == [metadata["image_sha256"] for metadata in batch["metadata"]]
    assert len(batches) == 3
