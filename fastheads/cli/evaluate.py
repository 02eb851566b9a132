"""Score a checkpoint, or a file of detections, with the COCO metrics."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from fastheads.cli.options import (
    ANNOTATIONS,
    add_compile,
    add_device,
    add_levels,
    device_of,
    positive_int,
)
from fastheads.inputs.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--annotations", type=Path, required=True, help=ANNOTATIONS)
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--checkpoint", type=Path, help="a model to run on the images")
    source("--detections", type=Path, help="a COCO results file")
    add("--images", type=Path, help="image folder; default: the annotation file's")
    add(
        "--max-detections",
        type=positive_int,
        help="of an image; default: 100, or a checkpoint's higher limit",
    )
    add_levels(parser)
    add_device(parser)
    add_compile(parser)
    add("--json", action="store_true", help="print an object of fractions")


def run(options: argparse.Namespace) -> None:
    from fastheads.data import evaluation
    from fastheads.data.dataset import DetectionSet, usable
    from fastheads.data.reading import read_annotations

    limit = options.max_detections or 100
    if limit <= 10:
        raise InputError("--max-detections must be above 10, the limit of AR10")
    if options.detections:
        annotations = usable(read_annotations(options.annotations))
        results = evaluation.read_results(options.detections, annotations)
    else:
        from fastheads.data.levels import stated_range
        from fastheads.data.loading import Loader
        from fastheads.models import load
        from fastheads.training.inference import GPU_WORKERS, compile_for, detect_in

        device = device_of(options.device)
        pixel_range = stated_range(options.black_level, options.white_level)
        model = load(options.checkpoint).to(device)
        dataset = DetectionSet.read(options.annotations, options.images)
        dataset.pixel_range = pixel_range or model.pixel_range
        dataset.check_contrast(stated=bool(pixel_range))
        limit = model.selection.max_detections = options.max_detections or max(
            limit, model.selection.max_detections
        )
        annotations = dataset.annotations
        labels = evaluation.label_map(model.categories, annotations)
        if options.compile:
            compile_for(model, device)
        loader = (
            Loader(dataset, GPU_WORKERS, pin=True) if device.type == "cuda" else Loader(dataset)
        )
        results = detect_in(model, loader, range(len(dataset)), labels, progress=True)
    counts = annotations.objects_per_image()
    if counts.max() > limit:
        print(
            f"{(counts > limit).sum()} images have more boxes than the limit of {limit} detections, "
            f"which can lower the scores. {annotations.file_names[counts.argmax()]} has "
            f"{counts.max()}; --max-detections raises the limit",
            file=sys.stderr,
        )
    scores = evaluation.score(annotations, results, limit)
    print(json.dumps(scores, indent=1) if options.json else _as_text(scores))


def _as_text(scores: dict[str, Any]) -> str:
    def lines(values: dict[str, Any]) -> list[str]:
        return [
            f"  {name:<24} {'-' if value is None else f'{value:.4f}'}"
            for name, value in values.items()
            if not isinstance(value, dict)
        ]

    return "\n".join(["COCO metrics", *lines(scores), "AP by class", *lines(scores["per_class"])])
