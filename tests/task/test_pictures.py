"""One picture gives one result in every container, and a file that cannot be read is named."""

import io
import struct
import tarfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

import mechicl
from mechicl import MechiclError
from mechicl.config import Config
from mechicl.task.images import decoding
from mechicl.task.images.decoding import decode, read_picture
from mechicl.task.images.sources import load_characters

GREY = np.random.RandomState(0).randint(256, size=(9, 12)).astype(np.uint8)
CONTAINERS = {
    "floats": lambda levels: levels / 255,
    "floats to 255": lambda levels: levels.astype(np.float32),
    "16 bits": lambda levels: levels.astype(np.uint16) * 257,
    "32 bits": lambda levels: levels.astype(np.int32),
    "colour": lambda levels: np.stack([levels] * 3, axis=-1),
    "bytes": lambda levels: levels,
}


def saved(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


@settings(max_examples=40)
@given(st.integers(0, 2**31), st.sampled_from([2, 256]), st.sampled_from(["auto", "dark", "light"]))
def test_every_container_gives_the_same_pixels(seed, shades, ink):
    levels = (np.random.RandomState(seed).randint(shades, size=(9, 12)) * (255 // (shades - 1))).astype(np.uint8)
    expected = decode(saved(Image.fromarray(levels), "PNG"), "", ink)[0]
    arrays = [convert(levels) for convert in CONTAINERS.values()]
    if shades == 2:
        arrays += [levels > 0, levels // 255]
    for array in arrays:
        image = Image.fromarray(array)
        tensor = torch.from_numpy(array)
        channels_first = torch.atleast_3d(tensor).permute(2, 0, 1)
        for picture in (array, array.tolist(), image, tensor, channels_first):
            assert read_picture(picture, ink).equal(expected)
        assert decode(saved(image, "TIFF"), "", ink)[0].equal(expected)


@pytest.mark.parametrize("scale", [3, -1, np.nan])
def test_floats_of_an_unknown_scale_are_refused(scale):
    for picture in (array := (GREY / 255 * scale).astype(np.float32), Image.fromarray(array)):
        with pytest.raises(MechiclError, match=r"scale them to \[0, 1\]"):
            read_picture(picture, "auto")


@pytest.mark.parametrize("ink", ["dark", "light"])
def test_an_episode_is_read_with_the_ink_of_the_run(model, ink):
    model.config = replace(model.config, ink=ink)
    stroke = np.eye(9, dtype=np.uint8) * 255
    context = [(stroke, 0), (255 - stroke, 1)] * 4
    found, told, guessed = (mechicl.make_episode(model, context, GREY, ink=each).images for each in (None, ink, "auto"))
    assert found.equal(told) and not found.equal(guessed)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tag_of_an_unexpected_type_is_no_obstacle(orientation):
    def jpeg(*more):
        tags = [struct.pack("<HHLL", 0x0112, 3, 1, orientation), *more]
        exif = b"Exif\0\0II*\0" + struct.pack("<LH", 8, len(tags)) + b"".join(tags) + bytes(4)
        return saved(Image.fromarray(GREY), "JPEG", exif=exif)

    expected = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(jpeg()))))
    # The resolution should be a fraction, and is text.
    assert (decode(jpeg(struct.pack("<HHL4s", 0x011A, 2, 4, b"dpi")), "", "dark")[0].numpy() == expected).all()


def test_large_metadata_is_read_up_to_a_named_limit(monkeypatch):
    (notes := PngImagePlugin.PngInfo()).add_text("history", "x" * 3 * 2**20, zip=True)
    content = saved(Image.fromarray(GREY), "PNG", pnginfo=notes)
    assert (decode(content, "a.png", "dark")[0].numpy() == GREY).all()
    monkeypatch.setattr(decoding, "MAX_METADATA_BYTES", 2 * 2**20)
    with pytest.raises(MechiclError, match=r"a\.png has over 2 MiB of metadata, which is the limit"):
        decode(content, "a.png", "dark")


def test_other_packings_are_named(tmp_path):
    np.save(tmp_path / "a.npy", GREY), np.savez(tmp_path / "a.npz", GREY)
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "a.npy")
    for name, message in [("a.tar.gz", "unpack it"), ("a.npy", "neither a folder nor a zip"), ("a.npz", "arrays")]:
        with pytest.raises(MechiclError, match=message):
            load_characters(Config(data=str(tmp_path / name)))


def test_the_overshoot_of_resampling_is_cut_off():
    resized = Image.fromarray((GREY > 127).astype(np.float32)).resize((30, 30))
    assert resized.getextrema()[1] > 1.05
    assert read_picture(resized, "dark").equal(read_picture(np.asarray(resized).clip(0, 1), "dark"))
