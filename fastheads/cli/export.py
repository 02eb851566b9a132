"""Write a checkpoint's model as an ONNX file that takes an image of any size."""

import argparse
from pathlib import Path

from fastheads.cli.options import fraction, positive_int
from fastheads.inputs.errors import InputError
from fastheads.inputs.files import replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--checkpoint", type=Path, required=True)
    add("--out", type=Path, required=True, help="the .onnx file to write")
    add("--score-threshold", type=fraction, help="keep scores above it; default: the checkpoint's")
    add("--max-detections", type=positive_int, help="of an image; default: the checkpoint's")


def run(options: argparse.Namespace) -> None:
    _check_out(options.out, options.checkpoint)

    from fastheads.models import load
    from fastheads.training.exporting import checked_onnx

    given = {name: getattr(options, name) for name in ("score_threshold", "max_detections")}
    model = load(
        options.checkpoint, **{k: value for k, value in given.items() if value is not None}
    )
    contents, how_checked = checked_onnx(model)
    with replacing(options.out) as stream:
        stream.write(contents)
    print(f"Wrote {options.out}. {how_checked}")


def _check_out(out: Path, checkpoint: Path) -> None:
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"cannot write {out}: it is a folder, or its folder does not exist")
    if out.exists() and (out.suffix.lower() != ".onnx" or out.samefile(checkpoint)):
        raise InputError(f"{out} exists, and is not an earlier export: choose another --out")
