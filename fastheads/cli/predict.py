"""Detect objects in image files or folders, and draw them."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from fastheads.cli.options import add_device, device_of, fraction, positive_int
from fastheads.errors import InputError
from fastheads.files import new_folder, replacing

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", type=Path, nargs="+", metavar="IMAGE_OR_FOLDER")
    add("--checkpoint", type=Path, required=True)
    add("--out", type=Path, help="a new or empty folder; default: a new one under runs/")
    add(
        "--annotations",
        type=Path,
        help="take the image ids from this file; by default they are the paths",
    )
    add(
        "--threshold",
        type=fraction,
        default=0.3,
        help="draw detections from this score; default: %(default)s",
    )
    add("--max-detections", type=positive_int, help="of an image; default: the checkpoint's")
    add("--no-draw", action="store_true", help="write only detections.json")
    add_device(parser)


def run(options: argparse.Namespace) -> None:
    from fastheads.data.drawing import draw
    from fastheads.data.images import read_image
    from fastheads.models import load
    from fastheads.training.inference import as_xywh, detect
    from fastheads.training.progress import progress_bar

    paths = _image_files(options.inputs)
    ids = _image_ids(paths, options.annotations)
    model = load(options.checkpoint).to(device_of(options.device))
    model.selection.max_detections = options.max_detections or model.selection.max_detections
    folder = new_folder(options.out, Path("runs/predict"))
    results, failures, drawn = [], 0, set()
    for path in (bar := progress_bar(paths, "predicting")):
        try:
            pixels = read_image(path)
        except InputError as error:  # the other images are still worth having
            failures += 1
            bar.write(str(error), sys.stderr)
            continue
        found = detect(model, pixels)
        for box, label, score in zip(
            as_xywh(found["boxes"]), found["labels"], found["scores"], strict=True
        ):
            category = model.categories[label]
            entry = {
                "image_id": ids[path],
                "category_id": category.id,
                "bbox": box.round(3).tolist(),
            }
            results.append(
                entry
                | {"score": score.item(), "file_name": str(path), "category_name": category.name}
            )
        if not options.no_draw:
            names = (
                f"{path.stem}{f'-{copy}' * (copy > 1)}.jpg" for copy in range(1, len(paths) + 1)
            )
            drawn.add((name := next(name for name in names if name.lower() not in drawn)).lower())
            draw(pixels, found, model.categories, options.threshold).save(folder / name, quality=90)
    with replacing(folder / "detections.json") as stream:
        stream.write(json.dumps(results).encode())
    print(f"{len(results)} detections in {len(paths) - failures} images, written to {folder}")
    if failures:
        raise InputError(f"{failures} of {len(paths)} images could not be read")


def _image_files(inputs: list[Path]) -> list[Path]:
    from fastheads.data.reading import files_under

    paths = []
    for given in inputs:
        if not given.exists():
            raise InputError(f"{given} does not exist")
        found = (
            [path for path in files_under(given) if path.suffix.lower() in SUFFIXES]
            if given.is_dir()
            else [given]
        )
        if not found:
            raise InputError(f"{given} has no images")
        paths += found
    return list(dict.fromkeys(paths))


def _image_ids(paths: list[Path], annotation_file: Path | None) -> dict[Path, Any]:
    from fastheads.data.reading import images_by_name, read_annotations

    if annotation_file is None:
        return {path: str(path) for path in paths}
    annotations = read_annotations(annotation_file)
    by_name = images_by_name(annotations)
    for path in paths:
        if path.name not in by_name:
            raise InputError(f"{annotation_file} does not have exactly one image named {path.name}")
    return {path: annotations.image_ids[by_name[path.name]] for path in paths}
