"""Checkpoints: tensors and plain values only, so that loading one runs no code from it."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fastheads.inputs.categories import Category
from fastheads.inputs.errors import InputError
from fastheads.inputs.files import replacing
from fastheads.models.detectors import Detector
from fastheads.models.zoo import create_model

FORMAT_VERSION = 1
Checkpoint = dict[str, Any]


def describe(model: Detector) -> Checkpoint:
    """All of a checkpoint but its `state_dict`."""
    return {
        "format_version": FORMAT_VERSION,
        "config": model.config,
        "categories": [category._asdict() for category in model.categories],
        "pixel_range": model.pixel_range,
    }


def write(checkpoint: Checkpoint, path: Path) -> None:
    with replacing(path) as stream:
        torch.save(checkpoint, stream)


def save(model: Detector, path: str | os.PathLike[str]) -> None:
    """Writes the model, its options and its classes. An interruption leaves any earlier file whole."""
    write(describe(model) | {"state_dict": model.state_dict()}, Path(path))


@contextmanager
def reporting_damage(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, PermissionError):
        raise
    except Exception as error:  # a damaged archive or pickle raises many kinds
        raise InputError(
            f"{path} is damaged, or is not a checkpoint of tensors and plain values"
        ) from error


def _verify_checksums(path: str | os.PathLike[str]) -> None:
    """torch.load does not. torch.save writes zeros for them if it is told to save the time."""
    with zipfile.ZipFile(path) as archive:
        if any(member.CRC for member in archive.infolist()) and (faulty := archive.testzip()):
            raise zipfile.BadZipFile(f"{faulty} does not match its checksum")


def read_tensors(path: str | os.PathLike[str]) -> Any:
    with reporting_damage(path):
        if zipfile.is_zipfile(path):  # torch's older form is none
            _verify_checksums(path)
        return torch.load(path, "cpu", weights_only=True)


def read(path: str | os.PathLike[str]) -> Checkpoint:
    checkpoint = read_tensors(path)
    if not isinstance(checkpoint, dict) or "format_version" not in checkpoint:
        raise InputError(f"{path} is not a fastheads checkpoint; load_mmdet reads mmdetection's")
    if checkpoint["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {checkpoint['format_version']}, but this fastheads reads "
            f"version {FORMAT_VERSION}: upgrade it"
        )
    if missing := {"config", "categories", "state_dict"} - checkpoint.keys():
        raise InputError(f"{path} is damaged: it has no {' or '.join(sorted(missing))}")
    return checkpoint


def build(checkpoint: Checkpoint, **options: Any) -> Detector:
    model = create_model(**checkpoint["config"] | options | {"pretrained_backbone": False})
    model.load_state_dict(checkpoint["state_dict"])
    model.categories = [Category(**category) for category in checkpoint["categories"]]
    model.pixel_range = checkpoint.get("pixel_range")
    return model


def load(path: str | os.PathLike[str], **options: Any) -> Detector:
    """The model in a checkpoint, on the CPU and in eval mode. `options` override the saved ones."""
    return build(read(path), **options).eval()
