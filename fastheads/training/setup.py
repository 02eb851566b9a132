"""Prepares a run: its folder, its data and its model."""

import dataclasses
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fastheads.categories import Category
from fastheads.data.dataset import DetectionSet
from fastheads.data.generated import write_shapes
from fastheads.errors import InputError
from fastheads.files import new_folder
from fastheads.models import checkpoint, create_model
from fastheads.models.detectors import Detector
from fastheads.models.zoo import default_options
from fastheads.training.options import Options

logger = logging.getLogger("fastheads")
# Far fewer RoIs than for photographs, in a model that has any.
SHAPES_BUDGET = {
    "rois_per_image": 64,
    "train_candidates": 200,
    "train_proposals": 100,
    "test_proposals": 50,
}


class Splits(NamedTuple):
    train: DetectionSet
    val: DetectionSet | None


def claim_folder(options: Options) -> Path:
    return new_folder(options.out, Path("runs") / options.model, "--resume continues the run in it")


def with_generated_data(options: Options, folder: Path) -> Options:
    budget = {
        key: value for key, value in SHAPES_BUDGET.items() if key in default_options(options.model)
    }
    return dataclasses.replace(
        options,
        train=write_shapes(folder / "shapes", "train", 400),
        val=write_shapes(folder / "shapes", "val", 50),
        model_options=budget | options.model_options,
    )


def read_splits(options: Options, warn: bool) -> Splits:
    assert options.train is not None
    train = DetectionSet.read(options.train, options.images, warn)
    if options.val is not None:
        return Splits(
            train, DetectionSet.read(options.val, options.val_images or options.images, warn)
        )
    if not options.val_fraction:
        return Splits(train, None)
    # By file, so that an image listed twice is not on both sides; and whatever the run's seed.
    files, file_of = np.unique([str(path) for path in train.paths], return_inverse=True)
    held_out = np.random.default_rng(0).permutation(len(files))[file_of] < round(
        options.val_fraction * len(files)
    )
    if held_out.all() or not held_out.any():
        raise InputError(
            f"val_fraction {options.val_fraction} leaves one side of {len(files)} images empty"
        )
    return Splits(train.subset(np.flatnonzero(~held_out)), train.subset(np.flatnonzero(held_out)))


def make_model(options: Options, categories: list[Category]) -> Detector:
    torch.manual_seed(options.seed)
    given = {"min_size": options.min_size, "max_size": options.max_size}
    if not options.pretrained and options.weights is None:
        given["freeze_backbone"] = False  # random weights are not worth keeping
    start = checkpoint.read(options.weights) if options.weights else None
    if start:
        given["caffe_backbone"] = start["config"]["caffe_backbone"]
    download = options.pretrained and start is None
    try:
        model = create_model(
            options.model,
            len(categories),
            options.backbone,
            download,
            **given | options.model_options,
        )
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from error
    except Exception as error:
        if not download:
            raise
        raise InputError(
            f"cannot get the weights of {options.backbone}: {error}. --no-pretrained does without"
        ) from error
    model.categories = categories
    if start:
        _load_what_fits(model, start["state_dict"], options)
    return model


def _load_what_fits(model: Detector, state: dict[str, torch.Tensor], options: Options) -> None:
    own = model.state_dict()
    fitting = {
        key: value for key, value in state.items() if key in own and own[key].shape == value.shape
    }
    missing = [key for key in own if key not in fitting]
    if any(key.startswith("backbone.") for key in missing):
        raise InputError(
            f"{options.weights} does not have the weights of the backbone {options.backbone}"
        )
    model.load_state_dict(fitting, strict=False)
    if missing:
        logger.warning(
            "%d tensors are not in %s and start afresh, such as %s",
            len(missing),
            options.weights,
            missing[0],
        )
