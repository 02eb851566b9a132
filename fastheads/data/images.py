"""Image files as upright RGB tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from fastheads.errors import InputError

MAX_PIXELS = 1 << 27  # 134 megapixels


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"{path} has over {MAX_PIXELS:,} pixels")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from error


def read_size(path: Path) -> tuple[int, int]:
    """The upright width and height, from the header."""
    with _opened(path) as image:
        # Asking a PNG for EXIF data that did not come before its pixels would decode them all.
        has_exif = image.format != "PNG" or "exif" in image.info
        sideways = has_exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        turned = sideways and image.format != "TIFF"  # Pillow gives a TIFF's size upright
        return (image.height, image.width) if turned else image.size


def read_image(path: Path) -> Tensor:
    """`[3, H, W]` uint8, turned as its EXIF data asks."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to 255
            image = Image.fromarray(
                (np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8)
            )
        return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)
