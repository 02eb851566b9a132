"""Prepares a run: its folder, its data and its model."""

import dataclasses
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fastheads.data.dataset import DetectionSet, Surveyor
from fastheads.data.finding import parts_of
from fastheads.data.generated import write_shapes
from fastheads.data.levels import PixelRange, fitted_range, stated_range
from fastheads.inputs.errors import InputError
from fastheads.inputs.files import new_folder
from fastheads.models import checkpoint, create_model
from fastheads.models.detectors import Detector
from fastheads.models.zoo import base_of, complete_options, default_options, list_models
from fastheads.training import fitting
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

    @property
    def present(self) -> list[DetectionSet]:
        return [split for split in self if split is not None]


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


def read_splits(options: Options, warn: bool, surveyor: Surveyor) -> Splits:
    assert options.train is not None
    train = DetectionSet.read(options.train, options.images, warn, surveyor)
    if options.val is not None:
        val = DetectionSet.read(options.val, options.val_images or options.images, warn, surveyor)
        _refuse_namesakes(train, val)
        return Splits(train, val)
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
    splits = Splits(train.subset(np.flatnonzero(~held_out)), train.subset(np.flatnonzero(held_out)))
    splits.train.annotations.require_objects()
    return splits


def _refuse_namesakes(train: DetectionSet, val: DetectionSet) -> None:
    """Or a missing val/0.png would be scored on train/0.png."""
    train_names = dict(zip(train.paths, train.annotations.file_names, strict=True))
    for path, name in zip(val.paths, val.annotations.file_names, strict=True):
        other = train_names.get(path, name)
        ends = zip(parts_of(name.lower())[::-1], parts_of(other.lower())[::-1], strict=False)
        if any(ours != theirs for ours, theirs in ends):
            raise InputError(
                f"{name!r} of {val.annotations.path} and {other!r} of {train.annotations.path} "
                f"would both be {path}. Is one missing? --images and --val-images name their folders"
            )


def options_of_checkpoint(path: Path, model: str | None) -> dict[str, Any]:
    """The defaults that --weights brings, for its own model or another. `make_model` fits the rest."""
    config = checkpoint.read(path)["config"]
    model = model or config["name"]
    theirs = default_options(config["name"])
    ours = default_options(model) if model in list_models() else {}
    own_flags = ("backbone", "min_size", "max_size")
    kept = {
        key: value
        for key, value in config.items()
        if key in ours
        and key not in (*own_flags, *fitting.FITTED)
        and not value == theirs[key] != ours[key]  # a default that differs between the models
    }
    return {"model": model, **{key: config[key] for key in own_flags}, "model_options": kept}


def make_model(options: Options, splits: Splits, report: bool) -> tuple[Detector, Options]:
    """A new model that suits the data, and the options with all that was fitted to it."""
    start = checkpoint.read(options.weights) if options.weights else None
    download = options.pretrained and start is None
    given = {"min_size": options.min_size, "max_size": options.max_size} | options.model_options
    inherited = {}
    if start and base_of(start["config"]["name"]) == base_of(options.model):
        inherited = {key: value for key, value in start["config"].items() if key in fitting.FITTED}
    try:
        usual = complete_options(options.model, inherited | given)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from error
    annotations = [split.annotations for split in splits.present]
    fitted, notes = fitting.fit(options.model, usual, given, annotations, bool(inherited))
    options = dataclasses.replace(options, model_options=inherited | fitted | options.model_options)

    stated = stated_range(options.black_level, options.white_level)
    pixel_range = stated or (start.get("pixel_range") if start else None)
    if not pixel_range and (pixel_range := fitted_range(splits.train.levels)):
        black, white = pixel_range
        notes.append(f"Fitted black_level={black:g} and white_level={white:g} to the images")
    if pixel_range:
        options.black_level, options.white_level = pixel_range
    use_pixel_range(splits, pixel_range)
    for split in splits.present:
        split.check_contrast(stated=bool(stated))

    categories = splits.train.annotations.categories
    torch.manual_seed(options.seed)
    try:
        model = create_model(
            options.model, len(categories), options.backbone, download, **inherited | fitted | given
        )
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from error
    except Exception as error:
        if not download:
            raise
        raise InputError(
            f"cannot get the weights of {options.backbone}: {error}. --no-pretrained does without"
        ) from error
    model.categories, model.pixel_range = categories, pixel_range
    if start:
        _load_what_fits(model, start["state_dict"], options)
    if report and notes:
        print("\n".join(notes))
    return model, options


def use_pixel_range(splits: Splits, pixel_range: PixelRange | None) -> None:
    for split in splits.present:
        split.pixel_range = pixel_range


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
