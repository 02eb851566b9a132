"""Pictures of detections."""

import colorsys
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, PngImagePlugin
from torch import Tensor

from fastheads.data.images import OWN_MARK
from fastheads.inputs.categories import Category

MAX_JPEG_SIDE = 65500


def colour_of(label: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep neighbouring labels far apart in hue."""
    return tuple(
        round(255 * part) for part in colorsys.hsv_to_rgb((0.58 + 0.618 * label) % 1, 0.85, 0.75)
    )


def draw(
    pixels: Tensor,
    detections: Mapping[str, Tensor],
    categories: Sequence[Category],
    threshold: float,
) -> Image.Image:
    """The `[3, H, W]` uint8 image, with the detections from `threshold` up. The best is on top."""
    image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    pen, size = ImageDraw.Draw(image), max(10, min(max(image.size) // 50, min(image.size) // 8))
    font = ImageFont.load_default(size)
    rows = zip(*(detections[key].tolist() for key in ("scores", "labels", "boxes")), strict=True)
    for score, label, box in sorted(rows):
        if score < threshold:
            continue
        caption = f"{' '.join(categories[label].name.split())[:40]} {score:.2f}"
        length = pen.textlength(caption, font) + 4
        x, y = max(0, min(box[0], image.width - length)), max(0, box[1] - size - 2)
        pen.rectangle(box, outline=colour_of(label), width=max(1, size // 6))
        pen.rectangle((x, y, x + length, y + size + 2), fill=colour_of(label))
        pen.text((x + 2, y), caption, "white", font)
    return image


def save(image: Image.Image, folder: Path, stem: str) -> None:
    """As a JPEG if it fits in one, and marked, so that it is never taken for a photograph."""
    if max(image.size) <= MAX_JPEG_SIDE:
        image.save(folder / f"{stem}.jpg", quality=90, comment=OWN_MARK)
    else:
        text = PngImagePlugin.PngInfo()
        text.add_text("Comment", OWN_MARK)
        image.save(folder / f"{stem}.png", pnginfo=text)
