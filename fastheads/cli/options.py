"""Argument types that the subcommands share."""

import argparse

import torch

from fastheads.inputs.errors import InputError

ANNOTATIONS = "COCO JSON or Global Wheat CSV, or a folder that holds one"


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, got {text!r}")
    return int(text)


def fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, got {text!r}")
    return float(text)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="default: cuda if there is a GPU, else cpu")


def add_compile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compile", action="store_true", help="run the model as one graph; compiling takes minutes"
    )


def add_levels(parser: argparse.ArgumentParser) -> None:
    for colour in ("black", "white"):
        parser.add_argument(
            f"--{colour}-level",
            type=float,
            help=f"{colour} in grey images of over 8 bits; default: the checkpoint's",
        )


def device_of(name: str | None) -> torch.device:
    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from error
