"""Reads the config in an mmdetection checkpoint, and holds it against what a baseline here computes.

Each setting is either applied as an option, known to leave detections alone, or must have the value
that is built in. So a setting that this module has never heard of is refused.
"""

import ast
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from fastheads.models import mmdet_baselines
from fastheads.models.zoo import STAGES

Settings = dict[str, Any]  # by dotted path, such as "rpn_head.anchor_generator.scales"

# A path with any of these parts matters only to training, or to the shapes of weights, which loading checks.
HARMLESS = {
    *("train_cfg", "init_cfg", "pretrained", "frozen_stages", "norm_eval", "with_cp", "_scope_"),
    *("zero_init_residual", "requires_grad", "stage_loss_weights", "reg_decoded_bbox"),
    *("regress_ranges", "center_sample_radius", "loss_bbox", "loss_centerness", "batch_augments"),
    *("non_blocking", "boxtype2tensor", "use_box_type", "pad_mask", "use_torchvision"),
    *("in_channels", "out_channels", "feat_channels", "fc_out_channels", "conv_out_channels"),
    *("num_classes", "depth", "groups", "base_width", "stacked_convs", "num_convs", "num_fcs"),
    *("reg_class_agnostic", "roi_feat_size", "conv_bias", "split_thr"),
}
# Building a detector copies its `test_cfg` over these, so a stored config may repeat it there.
OVERWRITTEN = ("bbox_head.test_cfg", "roi_head.test_cfg", "rpn_head.test_cfg")
# What mmdetection assumes for a setting that a config leaves out, where a baseline may differ.
IMPLIED: dict[str, Settings] = {
    "FPN": {"start_level": 0, "add_extra_convs": False, "relu_before_extra_convs": False},
    "BFP": {"refine_type": None},
    "DeltaXYWHBBoxCoder": {"target_stds": [1, 1, 1, 1]},
    "DetDataPreprocessor": {
        "mean": [0, 0, 0],
        "std": [1, 1, 1],
        "bgr_to_rgb": False,
        "pad_size_divisor": 1,
    },
    "FCOSHead": {"strides": [4, 8, 16, 32, 64], "norm_cfg": {"num_groups": 32}},
    "ATSSHead": {"norm_cfg": {"num_groups": 32}},
    "Resize": {"keep_ratio": False},
}
INERT_STEPS = {
    *("LoadImageFromFile", "LoadAnnotations", "PackDetInputs", "RandomFlip", "ImageToTensor"),
    *("DefaultFormatBundle", "Collect"),
}


class Config(NamedTuple):
    options: Settings  # of create_model
    mean: list[float] | None  # of 255, in the order of the model's channels
    std: list[float] | None
    rgb: bool | None
    unsupported: Settings


def read_config(text: str, name: str, ignore: Collection[str]) -> Config:
    """Raises ValueError if the text is no config. Nothing in it is run."""
    document = _parse(text)
    settings = {
        path: value
        for path, value in [*_flatten(document.get("model", {}), ""), *_pipeline(document)]
        if not any(f"{path}.".startswith(f"{prefix}.") for prefix in (*ignore, *OVERWRITTEN))
    }
    options = _take_options(settings, name)
    shared = dict(_flatten(document.get("img_norm_cfg"), ""))
    pixels = {
        key: settings.pop(f"pipeline.Normalize.{key}", shared.get(key))
        for key in ("mean", "std", "to_rgb")
    }
    for key in ("mean", "std"):
        pixels[key] = settings.pop(f"data_preprocessor.{key}", pixels[key])
        if not (pixels[key] is None or _are_numbers(pixels[key], 3)):
            raise ValueError(f"its pixel {key} is not three numbers")
    swaps = [settings.pop(f"data_preprocessor.{key}", None) for key in ("bgr_to_rgb", "rgb_to_bgr")]
    rgb = pixels["to_rgb"] if swaps[0] is None else any(swaps)  # images are read as BGR
    baseline = mmdet_baselines.built_in(name, options.get("channels", 256))
    built_in = dict(_flatten(baseline, "", imply=False))
    unsupported = {
        path: value
        for path, value in settings.items()
        if not (_is_harmless(path) or _agrees(value, built_in.get(path)))
    }
    return Config(options, pixels["mean"], pixels["std"], rgb, unsupported)


def _parse(text: str) -> Settings:
    """Early files hold a config and those that it inherits from, each below a line with its path."""
    document: Settings = {}
    try:
        for statement in ast.parse(re.sub(r"(?m)^\S+\.py$", "", text)).body:
            if isinstance(statement, ast.Assign):
                name = ast.unparse(statement.targets[0])
                document = _merged(document, {name: _value(statement.value)})
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"it is not Python ({error})") from error
    if text and not isinstance(document.get("model"), dict):
        raise ValueError("it has no model")
    outer = document.get("test_cfg")  # version 2 once kept it here; in version 3 this is a loop
    if isinstance(outer, dict) and outer and "type" not in outer:
        document["model"].setdefault("test_cfg", outer)
    return document


def _merged(base: Any, update: Any) -> Any:
    if not isinstance(update, dict):
        return update
    if update.pop("_delete_", False) or not isinstance(base, dict):
        base = {}
    return base | {key: _merged(base.get(key), value) for key, value in update.items()}


def _value(node: ast.expr) -> Any:
    """An expression that is no literal becomes its text, which equals no setting's value."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return {keyword.arg or "**": _value(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Dict) and all(node.keys):
        return {str(_value(k)): _value(v) for k, v in zip(node.keys, node.values, strict=True) if k}
    if isinstance(node, (ast.List, ast.Tuple)):
        return list(map(_value, node.elts))
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return ast.unparse(node)


def _flatten(value: Any, path: str, imply: bool = True) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield path, value
        return
    implied = IMPLIED.get(str(value.get("type")), {}) if imply else {}
    for key, item in (implied | value).items():
        yield from _flatten(item, f"{path}.{key}".lstrip("."), imply)


def _pipeline(document: Settings) -> Iterator[tuple[str, Any]]:
    """The settings of the steps that prepare a test image, as in "pipeline.Resize.scale"."""
    steps = document.get("test_pipeline")
    for source in (("data", "test"), ("test_dataloader", "dataset")):
        found: Any = document
        for key in (*source, "pipeline"):
            found = found.get(key) if isinstance(found, dict) else None
        steps = found if isinstance(found, list) else steps
    pending = list(steps) if isinstance(steps, list) else []
    for step in pending:
        if isinstance(step, dict) and str(step.get("type")) not in INERT_STEPS:
            pending += step.pop("transforms", [])
            yield from _flatten(step, f"pipeline.{step.get('type')}")


def _take_options(settings: Settings, name: str) -> Settings:
    """Removes the settings that create_model has an option for."""
    two_stage = name in STAGES
    final = "test_cfg.rcnn" if two_stage else "test_cfg"
    paths = {
        "score_threshold": [f"{final}.score_thr"],
        "nms_threshold": [f"{final}.nms.iou_threshold", f"{final}.nms.iou_thr"],
        "max_detections": [f"{final}.max_per_img"],
        "test_candidates": ["test_cfg.rpn.nms_pre" if two_stage else "test_cfg.nms_pre"],
        "test_proposals": ["test_cfg.rpn.max_per_img", "test_cfg.rpn.max_num"] if two_stage else [],
        "centre_sampling": ["bbox_head.center_sampling"] if name == "fcos" else [],
        "anchor_scale": ["bbox_head.anchor_generator.octave_base_scale"],
        "channels": ["neck.out_channels", "neck.0.out_channels"],
    }
    options = {
        option: settings.pop(path)
        for option, spellings in paths.items()
        for path in spellings
        if isinstance(settings.get(path), (int, float)) and settings[path] >= 0
    }
    if settings.get("test_cfg.rpn.nms_post") == options.get("test_candidates"):
        settings.pop("test_cfg.rpn.nms_post", None)  # version 2's limit after NMS, never reached
    if two_stage and _are_numbers(settings.get("rpn_head.anchor_generator.scales"), 1):
        (options["anchor_scale"],) = settings.pop("rpn_head.anchor_generator.scales")
    if settings.get("backbone.style", "pytorch") in ("caffe", "pytorch") and settings:
        options["caffe_backbone"] = settings.pop("backbone.style", None) == "caffe"
    for path in ("pipeline.Resize.scale", "pipeline.MultiScaleFlipAug.img_scale"):
        if _are_numbers(settings.get(path), 2):
            options["min_size"], options["max_size"] = sorted(settings.pop(path))
    return options


def _are_numbers(value: Any, count: int) -> bool:
    return (
        isinstance(value, list)
        and len(value) == count
        and all(type(v) in (int, float) for v in value)
    )


def _is_harmless(path: str) -> bool:
    """Of a classification loss, only the choice of sigmoid or softmax affects detections."""
    return bool(HARMLESS & set(path.split(".")) or re.search(r"loss_cls\.(?!use_sigmoid)", path))


def _agrees(value: Any, built_in: Any) -> bool:
    if isinstance(built_in, tuple):
        return any(_agrees(value, choice) for choice in built_in)
    if isinstance(value, list) and isinstance(built_in, list):
        return len(value) == len(built_in) and all(map(_agrees, value, built_in))
    return value == built_in
