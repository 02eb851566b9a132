"""A small data set of drawn shapes, for trying the training loop with no data at hand."""

import json
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

SIZE = 128
SHAPES = ("rectangle", "ellipse", "triangle")


def write_shapes(folder: Path, split: str, count: int) -> Path:
    """Writes `count` images and a COCO file for them, and returns that file."""
    rng = random.Random(split)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for number in range(count):
        image = Image.new("RGB", (SIZE, SIZE), _colour(rng, 0, 90))
        for corner in rng.sample(
            [(x, y) for x in (0, SIZE // 2) for y in (0, SIZE // 2)], rng.randint(1, 4)
        ):
            annotations.append(
                {"image_id": number, **_draw_shape(ImageDraw.Draw(image), corner, rng)}
            )
        images.append({"id": number, "file_name": f"images/{split}{number:04}.png"})
        image.save(folder / str(images[-1]["file_name"]))
    categories = [{"id": number, "name": name} for number, name in enumerate(SHAPES, 1)]
    path = folder / f"{split}.json"
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return path


def _colour(rng: random.Random, low: int, high: int) -> tuple[int, ...]:
    return tuple(rng.randint(low, high) for _ in range(3))


def _draw_shape(
    pen: ImageDraw.ImageDraw, corner: tuple[int, int], rng: random.Random
) -> dict[str, Any]:
    width, height = rng.randint(24, SIZE // 2 - 2), rng.randint(24, SIZE // 2 - 2)
    left, top = (
        corner[0] + rng.randint(0, SIZE // 2 - width),
        corner[1] + rng.randint(0, SIZE // 2 - height),
    )
    right, bottom, shape, fill = (
        left + width - 1,
        top + height - 1,
        rng.choice(SHAPES),
        _colour(rng, 120, 255),
    )
    if shape == "triangle":
        pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], fill)
    else:
        getattr(pen, shape)((left, top, right, bottom), fill)
    return {"category_id": SHAPES.index(shape) + 1, "bbox": [left, top, width, height]}
