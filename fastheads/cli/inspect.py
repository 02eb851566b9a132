"""Count the images, boxes and classes of an annotation file, and list its problems."""

import argparse
import json
from pathlib import Path

import numpy as np

from fastheads.cli.options import ANNOTATIONS
from fastheads.data.reading import read_annotations
from fastheads.inputs.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help=f"{ANNOTATIONS}; no images are needed")
    parser.add_argument("--json", action="store_true", help="print an object")


def run(options: argparse.Namespace) -> None:
    stated = read_annotations(options.file)
    clean = stated.cleaned()
    objects = clean.keeping(~clean.crowd)
    per_image = clean.objects_per_image()
    per_class = np.bincount(objects.labels, minlength=len(clean.categories)).tolist()
    try:
        clean.require_objects()
        refusal = None
    except InputError as error:
        refusal = str(error)
    summary = {
        "images": len(stated.image_ids),
        "boxes": len(stated.boxes),
        "classes": [category.name for category in clean.categories],
        "class_ids": [category.id for category in clean.categories],
        "objects_per_class": per_class,
        "dropped_boxes": len(stated.boxes) - len(clean.boxes),
        "crowds": int(clean.crowd.sum()),
        "images_without_objects": int((per_image == 0).sum()),
        "most_objects_in_an_image": int(per_image.max(initial=0)),
        "problems": dict(clean.problems),
        "unusable": refusal,
    }
    if options.json:
        print(json.dumps(summary, indent=1))
        return
    for name, value in summary.items():
        if isinstance(value, int):
            print(f"{name.replace('_', ' '):<28}{value:,}")
    print(f"{'classes':<28}{len(per_class)}")
    for (id, name), count in zip(clean.categories, per_class, strict=True):
        print(f"  {f'{name} (id {id})':<25} {count:,}")
    problems = [f"{count:,} {what}" for what, count in clean.problems.items()]
    if refusal:
        problems.append(refusal)
    print("problems", *(problems or ["none"]), sep="\n  ")
