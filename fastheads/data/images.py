"""Image files as upright RGB tensors."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from fastheads.data.levels import DIM, FLAT, Levels, PixelRange, to_bytes
from fastheads.data.progress import progress_bar
from fastheads.inputs.errors import InputError

MAX_PIXELS = 1 << 27  # 134 megapixels
EIGHT_BITS, SIXTEEN_BITS = (0, 255), (0, 65535)
OWN_MARK = "Drawn by fastheads"  # the comment of each picture that it writes
# What makes an image upright, by its EXIF orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Survey(NamedTuple):
    """What reading an image will give."""

    size: tuple[int, int]  # width and height, upright
    levels: Levels | None  # None for 8 bits


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps a raw TIFF into memory, and scrambles one that lies on its side.
        with path.open("rb") as stream, Image.open(stream) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"{path} has over {MAX_PIXELS:,} pixels")
            yield image
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"cannot read the image {path}: Pillow does not know its form") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"cannot read the image {path}: {error}") from error


def _decode(image: Image.Image) -> tuple[int, bool]:
    """Loads the pixels. Gives the orientation still to apply, and whether bits were dropped."""
    # A tile ends with its decoder's arguments, which name the file's own mode.
    stored_as = str([arguments for *_, arguments in getattr(image, "tile", ())[:1]])
    narrowed = len(image.getbands()) > 1 and bool(re.search(";16[BLN]", stored_as))
    image.load()  # a PNG's EXIF data may follow its pixels
    if image.format == "TIFF":  # Pillow has turned it
        return 1, narrowed
    try:
        stated = image.getexif().get(ExifTags.Base.Orientation, 1)
        return ord(stated) if isinstance(stated, bytes) else int(stated), narrowed
    except Exception:  # viewers show an image with broken EXIF data as it is stored
        return 1, narrowed


def _levels(image: Image.Image, narrowed: bool) -> Levels | None:
    if narrowed:
        return Levels.of(np.asarray(image.convert("RGB")), EIGHT_BITS, adjustable=False)
    if image.mode[0] in "IF":
        full = EIGHT_BITS if image.mode == "F" else SIXTEEN_BITS
        return Levels.of(np.asarray(image), full, adjustable=True)
    return None


def survey(path: Path) -> Survey:
    """Decodes the whole file, since its header does not show that it was cut short."""
    with _opened(path) as image:
        header_size = image.size
        shrunk = image.draft(None, (1, 1))  # a JPEG decodes faster at an eighth of its size
        orientation, narrowed = _decode(image)
        width, height = header_size if shrunk else image.size
        size = (height, width) if 5 <= orientation <= 8 else (width, height)
        return Survey(size, _levels(image, narrowed))


def survey_all(paths: Sequence[Path]) -> list[Survey]:
    with ThreadPoolExecutor(8) as pool:
        surveys = pool.map(survey, paths)
        return list(progress_bar(surveys, "checking images", total=len(paths), delay=2))


def read_image(path: Path, pixel_range: PixelRange | None = None, check: bool = True) -> Tensor:
    """`[3, H, W]` uint8, turned as its EXIF data asks.

    `pixel_range` applies to grey images of more than 8 bits. `check` refuses one that it would blank.
    """
    with _opened(path) as image:
        orientation, narrowed = _decode(image)
        if check and (levels := _levels(image, narrowed)):
            levels.check(path, pixel_range, FLAT if pixel_range and levels.adjustable else DIM)
        if image.mode[0] == "I" or (image.mode == "F" and pixel_range):
            values = np.asarray(image).astype(np.float64)
            image = Image.fromarray(to_bytes(values, pixel_range or SIXTEEN_BITS))
        if orientation in TURNS:
            image = image.transpose(TURNS[orientation])
        return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


def is_own_picture(path: Path) -> bool:
    """Whether it is a drawing of detections or a chart of a run, and so no photograph."""
    try:
        with _opened(path) as image:
            comment = image.info.get("comment") or image.info.get("Comment")  # JPEG's, PNG's
    except InputError:
        return False
    return comment in (OWN_MARK, OWN_MARK.encode())
