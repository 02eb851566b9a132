"""Builds a baseline detector from an mmdetection checkpoint, version 2 or 3."""

import collections
import os
import re
import zipfile
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fastheads.inputs.categories import Category
from fastheads.inputs.errors import InputError
from fastheads.models.checkpoint import read_tensors, reporting_damage
from fastheads.models.detectors import Detector
from fastheads.models.mmdet_config import Config, read_config
from fastheads.models.zoo import STAGES, base_of, create_model, default_options

# The first pattern that matches the start of a key renames it. _rename fills in the braces.
RENAMES = [
    (r"backbone\.", "backbone.body."),
    (r"neck\.(?:0\.)?lateral_convs\.(\d)\.conv", r"{fpn}.inner_blocks.\1.0"),
    (r"neck\.(?:0\.)?fpn_convs\.([{levels}])\.conv", r"{fpn}.layer_blocks.\1.0"),
    (r"neck\.fpn_convs\.3\.conv", "neck.extra_blocks.p6"),
    (r"neck\.fpn_convs\.4\.conv", "neck.extra_blocks.p7"),
    (r"neck\.1\.refine\.(?:conv_)?(\w+)\.conv", r"neck.1.\1"),
    (r"rpn_head\.rpn_", "rpn."),
    (r"{stage}(?:shared_fcs|fc_branch)\.0", r"roi_heads.stages.\1.head.fc1"),
    (r"{stage}(?:shared_fcs|fc_branch)\.1", r"roi_heads.stages.\1.head.fc2"),
    (r"{stage}fc_(cls|reg)", r"roi_heads.stages.\1.\2"),
    (r"{stage}conv_branch", r"roi_heads.stages.\1.branch.blocks"),
    (r"{stage}res_block\.conv_identity\.conv", r"roi_heads.stages.\1.branch.shortcut.0"),
    (r"{stage}res_block\.conv_identity\.bn", r"roi_heads.stages.\1.branch.shortcut.1"),
    (r"{stage}res_block\.(conv\d)\.conv", r"roi_heads.stages.\1.branch.\2.0"),
    (r"{stage}res_block\.(conv\d)\.bn", r"roi_heads.stages.\1.branch.\2.1"),
    (r"bbox_head\.(cls|reg)_convs\.(\d)\.conv", r"head.\1_tower.\2.0"),
    (r"bbox_head\.(cls|reg)_convs\.(\d)\.gn", r"head.\1_tower.\2.1"),
    (r"bbox_head\.(?:retina|conv|atss)_(cls|reg)", r"head.\1"),
    (r"bbox_head\.(?:conv|atss)_centerness", "head.centre"),
]


class _Inert:
    """Stands in for every class and function that a checkpoint names beside its tensors."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def load_mmdet(
    path: str | os.PathLike[str],
    name: str,
    backbone: str = "resnet50",
    *,
    ignore: Collection[str] = (),
    **options: Any,
) -> Detector:
    """The baseline `name`, with the file's weights and classes, in eval mode.

    The config in the file gives the defaults of `options`. A setting there that would change the
    detections is refused, unless `ignore` has its name or the start of it, or "config" for all.
    """
    if name != base_of(name):
        raise ValueError(f"mmdetection has only the baselines, such as {base_of(name)}")
    frozen = {"freeze_backbone": default_options(name)["freeze_backbone"]}
    checkpoint = _read(path)
    meta = checkpoint.get("meta") or {}
    config = _config(str(meta.get("cfg") or meta.get("config") or ""), name, ignore, path)
    state = _rename(checkpoint.get("state_dict", checkpoint), name)
    options = frozen | config.options | options
    if "caffe_backbone" not in options and name == "fcos":
        raise InputError(f"{path} has no config, and FCOS comes in both kinds: pass caffe_backbone")

    classifier = state.get("roi_heads.stages.0.cls.bias" if name in STAGES else "head.cls.bias")
    if classifier is None:
        raise InputError(f"{path} does not hold the weights of {name}")
    classes = (
        len(classifier) - 1
        if name in STAGES
        else len(classifier) // (9 if name == "retinanet" else 1)
    )
    model = create_model(name, classes, backbone, **options)
    state |= _normalisation(config, model)
    stem = "backbone.body.conv1.weight"
    if stem in state and (model.config["caffe_backbone"] if config.rgb is None else not config.rgb):
        state[stem] = state[stem].flip(1)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"{path} does not fit {name} on {backbone}: {str(error)[:400]}") from error
    names = (meta.get("dataset_meta") or {}).get("classes") or meta.get("CLASSES") or ()
    if len(names) == classes:
        model.categories = [Category(label, str(text)) for label, text in enumerate(names)]
    return model.eval()


def _config(text: str, name: str, ignore: Collection[str], path: str | os.PathLike[str]) -> Config:
    ignore = [ignore] if isinstance(ignore, str) else ignore
    try:
        config = read_config("" if "config" in ignore else text, name, ignore)
    except ValueError as error:
        raise InputError(
            f"cannot read the config in {path}: {error}. ignore=['config'] assumes the usual settings"
        ) from error
    if config.unsupported:
        listed = ", ".join(f"{key}={value!r}"[:120] for key, value in config.unsupported.items())
        raise InputError(
            f"{path} was trained with settings that {name} here does not have: {listed[:1000]}. "
            "To load it with other detections than mmdetection's, name them in `ignore`"
        )
    return config


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Training state in these files names mmengine's and numpy's classes. None of them is loaded."""
    with reporting_damage(path):
        zipped = zipfile.is_zipfile(path)
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
    stand_ins: list[Any] = [
        (collections.OrderedDict if name.endswith("Dict") else _Inert, name) for name in named
    ]
    with torch.serialization.safe_globals(stand_ins):
        checkpoint = read_tensors(path)
    if not isinstance(checkpoint, dict):
        raise InputError(f"{path} is not an mmdetection checkpoint")
    return checkpoint


def _rename(state: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    fields = {
        "fpn": "neck.0" if name in STAGES else "neck",
        "levels": "0-3" if name in STAGES else "0-2",
        "stage": r"roi_head\.bbox_head\.(\d)\.",
    }
    rules = [(re.compile("^" + old.format(**fields)), new.format(**fields)) for old, new in RENAMES]
    renamed = {}
    for key, value in state.items():
        key = re.sub(r"^(roi_head\.bbox_head\.)(?!\d)", r"\g<1>0.", key.removeprefix("module."))
        renamed[next((old.sub(new, key) for old, new in rules if old.match(key)), key)] = value
    if scales := [
        renamed.pop(key) for key in sorted(renamed) if key.startswith("bbox_head.scales.")
    ]:
        renamed["head.scales"] = torch.stack(scales)
    return renamed


def _normalisation(config: Config, model: Detector) -> dict[str, Tensor]:
    """The config's pixel mean and deviation, as RGB from 0 to 1, or else the backbone's usual ones."""
    state = {}
    for key in ("mean", "std"):
        values = getattr(model.backbone, key)
        if (stated := getattr(config, key)) is not None:
            values = torch.tensor(stated).view(3, 1, 1) / 255
            values = values.flip(0) if config.rgb is False else values
        state[f"backbone.{key}"] = values
    return state
