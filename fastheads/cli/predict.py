"""Detect objects in image files or folders, and draw them."""

import argparse
import sys
from pathlib import Path

from fastheads.cli.options import (
    add_compile,
    add_device,
    add_levels,
    device_of,
    fraction,
    positive_int,
)
from fastheads.inputs.errors import InputError
from fastheads.inputs.files import new_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", type=Path, nargs="+", metavar="IMAGE_OR_FOLDER")
    add("--checkpoint", type=Path, required=True)
    add("--out", type=Path, help="a new or empty folder; default: a new one under runs/")
    add(
        "--annotations",
        type=Path,
        help="take the ids of images and classes from this file; default: the paths, and the model's",
    )
    add(
        "--threshold",
        type=fraction,
        default=0.3,
        help="draw detections from this score; default: %(default)s",
    )
    add("--max-detections", type=positive_int, help="of an image; default: the checkpoint's")
    add("--no-draw", action="store_true", help="write only detections.json")
    add_levels(parser)
    add_device(parser)
    add_compile(parser)


def run(options: argparse.Namespace) -> None:
    from fastheads.data.images import read_image
    from fastheads.data.interruption import Interruption, exit_status
    from fastheads.data.levels import stated_range
    from fastheads.data.predictions import Predictions, images_to_read
    from fastheads.data.progress import progress_bar
    from fastheads.data.reading import read_annotations
    from fastheads.models import load
    from fastheads.training.inference import as_xywh, compile_for, detect

    annotations = read_annotations(options.annotations) if options.annotations else None
    image_ids = images_to_read(options.inputs, annotations)
    device = device_of(options.device)
    model = load(options.checkpoint).to(device)
    if options.compile:
        compile_for(model, device)
    model.selection.max_detections = options.max_detections or model.selection.max_detections
    pixel_range = stated_range(options.black_level, options.white_level) or model.pixel_range
    predictions = Predictions(model.categories, annotations)
    folder = new_folder(options.out, Path("runs/predict"))
    done, failures = 0, 0
    with Interruption() as interruption:
        try:
            for path, ids in (bar := progress_bar(image_ids.items(), "predicting")):
                if interruption.signal:
                    bar.write(f"Interrupted before {path}", sys.stderr)
                    sys.exit(exit_status(interruption.signal))
                try:
                    pixels = read_image(path, pixel_range)
                    found = detect(model, pixels)
                    predictions.add(path, ids, as_xywh(found["boxes"]), found)
                    done += 1
                    if not options.no_draw:
                        predictions.draw(path, pixels, found, options.threshold, folder)
                except Exception as error:  # the other images are still worth having
                    failures += 1
                    named = isinstance(error, InputError)
                    bar.write(str(error) if named else f"{path}: {error!r}", sys.stderr)
        finally:
            predictions.write(folder / "detections.json")
            print(f"{len(predictions.entries)} detections in {done} images, written to {folder}")
    if failures:
        what = "read" if failures == len(image_ids) - done else "read or drawn"
        raise InputError(f"{failures} of {len(image_ids)} images could not be {what}")
