"""Images of more than 8 bits: which of their values are black and white."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastheads.inputs.errors import InputError

PixelRange = tuple[float, float]  # the values of black and of white
DIM = 1 / 15  # of a range. Twelve bits stored in 16 fill less
FLAT = 1 / 1024  # the noise of a blank frame fills more
OUTLIERS = 1e-4  # the share of pixels at either end that may be dead or hot


class Levels(NamedTuple):
    """The values in one such image, less its outliers."""

    low: float
    median: float
    high: float
    full: PixelRange  # what its type is read with, when no range is given
    adjustable: bool  # False for colour, of which Pillow gives only the top 8 bits

    @staticmethod
    def of(values: np.ndarray, full: PixelRange, adjustable: bool) -> "Levels":
        finite = values[np.isfinite(values)]
        if not finite.size:
            return Levels(0, 0, 0, full, adjustable)
        spared = int(finite.size * OUTLIERS)
        ranks = [0, spared, finite.size // 2, finite.size - 1 - spared, finite.size - 1]
        finite.partition(ranks)
        least, low, median, high, most = map(float, finite[ranks])
        if low == high:  # the outliers are all that it shows
            low, high = least, most
        return Levels(low, median, high, full, adjustable)

    def check(self, path: Path, pixel_range: PixelRange | None, least_share: float) -> None:
        """Refuses an image whose contrast would be lost."""
        black, white = pixel_range if pixel_range and self.adjustable else self.full
        shown = min(self.high, white) - max(self.low, black)
        faint = self.high > self.low and shown < least_share * (white - black)
        if not (faint or self.median > white + (white - black)):
            return
        if not self.adjustable:
            raise InputError(
                f"{path} has 16-bit colour, of which only the top 8 bits can be read, and they are "
                "nearly blank. Is it 12 bits stored in 16? Save it in 8 bits, or as 16-bit grey"
            )
        raise InputError(
            f"{path} has values from {self.low:g} to {self.high:g}, and would be nearly blank with "
            f"{black:g} as black and {white:g} as white. --black-level and --white-level set those"
        )


def stated_range(black: float | None, white: float | None) -> PixelRange | None:
    if black is None and white is None:
        return None
    if white is None or not -np.inf < (black or 0) < white < np.inf:
        raise InputError("--white-level must be given, and be above --black-level")
    return black or 0.0, white


def fitted_range(images: Sequence[Levels | None]) -> PixelRange | None:
    """One range that holds all the images that need one."""
    deep = [levels for levels in images if levels and levels.adjustable]
    black = min((levels.low for levels in deep), default=0)
    white = max((levels.high for levels in deep), default=0)
    return (black, white) if white > black else None


def to_bytes(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """NaN is black."""
    black, white = pixel_range
    shares = (np.nan_to_num(values, nan=black).clip(black, white) - black) / (white - black)
    return (255 * shares).round().astype(np.uint8)
