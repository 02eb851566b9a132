"""Orientation, depth and damage in image files."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_runs import command, detections, save_model, training, write_labels, write_set

from fastheads import models
from fastheads.data import images
from fastheads.data.dataset import DetectionSet
from fastheads.inputs.errors import InputError

UPRIGHT = np.kron(np.arange(6).reshape(2, 3) * 40, np.ones((8, 8))).astype(np.uint8)
# By the TIFF standard's table of which sides the first stored row and column are.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.T,
    6: UPRIGHT.T[::-1],
    7: UPRIGHT.T[::-1, ::-1],
    8: UPRIGHT.T[:, ::-1],
}


def exif(*entries):
    """Each is a tag, a type, a count and four bytes."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + table + bytes(4)


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def assert_upright(path):
    assert images.survey(path).size == (24, 16)
    np.testing.assert_allclose(images.read_image(path)[0].int(), UPRIGHT, atol=3)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("form", ["jpg", "webp", "png", "late.png", "tif", "lzw.tif", "16.tif"])
def test_size_and_pixels_are_upright(tmp_path, form, orientation):
    path, stored = tmp_path / f"x.{form}", STORED[orientation]
    image = Image.fromarray(stored.astype(np.uint16) * 257 if form == "16.tif" else stored)
    data = exif((274, 3, 1, bytes([orientation])))
    if form.endswith("tif"):
        compression = "tiff_lzw" if form == "lzw.tif" else "raw"
        image.save(path, tiffinfo={274: orientation}, compression=compression)
    elif form == "late.png":
        image.save(path)
        path.write_bytes(path.read_bytes()[:-12] + chunk(b"eXIf", data) + chunk(b"IEND", b""))
    else:
        image.save(path, exif=b"Exif\0\0" + data, lossless=True)
    assert_upright(path)


@pytest.mark.parametrize(
    ("data", "orientation"),
    [
        (exif((274, 3, 1, b"\6"), (282, 2, 3, b"72")), 6),  # the resolution as text
        (exif((274, 3, 1, b"\6"), (34665, 2, 2, b"x")), 6),
        (exif((274, 2, 2, b"6")), 6),
        (exif((274, 1, 1, b"\6")), 6),
        (b"not EXIF at all", 1),
    ],
    ids=range(5),
)
def test_mistyped_exif_data(tmp_path, data, orientation):
    Image.fromarray(STORED[orientation]).save(tmp_path / "x.jpg", exif=b"Exif\0\0" + data)
    assert_upright(tmp_path / "x.jpg")


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "bmp"])
def test_an_image_cut_in_half_is_named_before_training(tmp_path, suffix):
    train = write_set(tmp_path / "train.json", ["a.png"])
    val, cut = write_set(tmp_path / "val.json", [f"b.{suffix}"]), tmp_path / f"b.{suffix}"
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    with pytest.raises(SystemExit, match=f"cannot read the image {cut}"):
        command(*training(train, tmp_path / "run", "--val", val))
    assert not (tmp_path / "run").exists()


RAMP = np.tile(np.arange(256).reshape(2, 128), (48, 1))
DEPTHS = {
    "float": (RAMP / 255).astype(np.float32),
    "12 bits": (RAMP * 16).astype(np.uint16),
    "signed": (RAMP * 8 - 1000).astype(np.int32),
}


@pytest.mark.parametrize("depth", DEPTHS)
def test_deep_images_keep_their_contrast_by_the_checkpoints_range(tmp_path, depth):
    values = DEPTHS[depth].copy()
    Image.fromarray(values.clip(max=values[0, 100])).save(tmp_path / "dark.tif")
    values[0, 0] = 60_000  # a hot pixel
    Image.fromarray(values).save(tmp_path / "bright.tif")
    command(
        *training(write_labels(tmp_path / "x.json", ["bright.tif", "dark.tif"]), tmp_path / "r")
    )
    pixel_range = models.load(tmp_path / "r/last.pt").pixel_range
    assert pixel_range == (DEPTHS[depth].min(), DEPTHS[depth].max())

    Image.fromarray(RAMP.clip(max=100).astype(np.uint8)).save(tmp_path / "dark.png")
    deep, plain = (images.read_image(tmp_path / f"dark.{x}", pixel_range) for x in ("tif", "png"))
    assert torch.equal(deep, plain)


@pytest.mark.parametrize(("depth", "white"), [("float", 1), ("12 bits", 4080)])
def test_a_model_that_knows_no_range_asks_for_one(tmp_path, capsys, depth, white):
    Image.fromarray(DEPTHS[depth]).save(tmp_path / "deep.tif")
    Image.fromarray(RAMP.astype(np.uint8)).save(tmp_path / "plain.png")
    model = "--checkpoint", save_model(tmp_path / "model.pt")
    with pytest.raises(SystemExit, match=r"deep\.tif has values from 0 to .*--white-level"):
        command("eval", "--annotations", write_labels(tmp_path / "x.json", ["deep.tif"]), *model)
    with pytest.raises(SystemExit, match="1 of 1 images"):
        command("predict", tmp_path / "deep.tif", *model, "--out", tmp_path / "refused")
    assert "nearly blank" in capsys.readouterr().err

    found = []
    for name in ("deep.tif", "plain.png"):
        out = tmp_path / f"from {name}"
        command("predict", tmp_path / name, *model, "--out", out, "--white-level", white)
        found.append([(entry["bbox"], entry["score"]) for entry in detections(out)])
    assert found[0] == found[1] != []


def test_stated_levels_may_leave_images_dim(tmp_path):
    Image.fromarray(DEPTHS["12 bits"]).save(tmp_path / "a.tif")
    labels = write_labels(tmp_path / "x.json", ["a.tif"])
    command(*training(labels, tmp_path / "run", "--white-level", 65535))
    assert models.load(tmp_path / "run/last.pt").pixel_range == (0, 65535)


def test_images_on_different_scales_are_refused(tmp_path):
    for name, depth in (("a.tif", "12 bits"), ("b.tif", "float")):
        Image.fromarray(DEPTHS[depth]).save(tmp_path / name)
    with pytest.raises(SystemExit, match=r"b\.tif has values from 0 to 1, and would be nearly"):
        command(*training(write_labels(tmp_path / "x.json", ["a.tif", "b.tif"]), tmp_path / "run"))


def test_16_bit_colour_must_fill_its_top_bits(tmp_path):
    def write(factor):
        rows = (RAMP * factor).repeat(3, 1).astype(">u2")
        header = chunk(b"IHDR", struct.pack(">IIBBBBB", 128, 96, 16, 2, 0, 0, 0))
        pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
        (tmp_path / "x.png").write_bytes(
            b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")
        )
        return tmp_path / "x.png"

    assert images.read_image(write(257))[2].tolist() == RAMP.tolist()
    with pytest.raises(InputError, match="12 bits stored in 16"):
        images.read_image(write(16))
    with pytest.raises(InputError, match="12 bits stored in 16"):
        DetectionSet.read(write_labels(tmp_path / "x.json", ["x.png"]), None).check_contrast()
