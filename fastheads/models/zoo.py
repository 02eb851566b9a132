"""Builds the fourteen detectors from their parts. The settings are mmdetection's R50-FPN 1x ones."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from torch import nn
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from fastheads.models.backbone import Backbone
from fastheads.models.boxes import DeltaCoder, Selection
from fastheads.models.conv_branch import ConvBranch
from fastheads.models.dense_heads import ATSSHead, FCOSHead, RetinaHead
from fastheads.models.detectors import Detector, OneStage, TwoStage
from fastheads.models.losses import balanced_l1_loss, l1_loss
from fastheads.models.matching import MaxIoU
from fastheads.models.necks import FPN, BalancedPyramid, StridedLevels
from fastheads.models.roi_heads import RoIHeads, Stage, StageSettings
from fastheads.models.rpn import RPN, Budget
from fastheads.models.sampling import Sampler
from fastheads.nn import EGCA, FFAD, CODHHead

Options = dict[str, Any]

_smooth_l1 = functools.partial(l1_loss, beta=1.0)
STAGES = {
    "faster_rcnn": [StageSettings(0.5, DeltaCoder(0.1, 0.2), l1_loss, 1)],
    "libra_rcnn": [StageSettings(0.5, DeltaCoder(0.1, 0.2), balanced_l1_loss, 1)],
    "double_head_rcnn": [StageSettings(0.5, DeltaCoder(0.1, 0.2), _smooth_l1, 2)],
    "cascade_rcnn": [
        StageSettings(0.5, DeltaCoder(0.1, 0.2), _smooth_l1, 1),
        StageSettings(0.6, DeltaCoder(0.05, 0.1), _smooth_l1, 0.5),
        StageSettings(0.7, DeltaCoder(0.033, 0.067), _smooth_l1, 0.25),
    ],
}
DENSE_HEADS = {"retinanet": RetinaHead, "fcos": FCOSHead, "atss": ATSSHead}
PLAIN_HEAD = {"egca": False, "extraction_first": False, "alpha": None, "placement": "FC2"}


def list_models() -> list[str]:
    two_stage = [base + suffix for base in STAGES for suffix in ("", "_codh")]
    return two_stage + [base + suffix for base in DENSE_HEADS for suffix in ("", "_ffad")]


def base_of(name: str) -> str:
    return name.removesuffix("_codh").removesuffix("_ffad")


def _keyword_defaults(constructor: Callable[..., Any]) -> Options:
    parameters = inspect.signature(constructor).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


def default_options(name: str, loaded_backbone: bool = True) -> Options:
    """Every option that the named detector takes."""
    if name not in list_models():
        raise ValueError(f"there is no model {name!r}; the models are {', '.join(list_models())}")
    base = base_of(name)
    options: Options = {
        "min_size": 800,
        "max_size": 1333,
        "channels": 256,
        "freeze_backbone": loaded_backbone,  # random weights are not worth keeping
        "caffe_backbone": False,
        "score_threshold": 0.05,
        "nms_threshold": 0.6 if base == "atss" else 0.5,
        "max_detections": 100,
        "test_candidates": 1000,
    }
    if base in STAGES:
        options |= {
            "train_candidates": 2000,
            "train_proposals": 2000 if base == "cascade_rcnn" else 1000,
            "test_proposals": 1000,
            "rois_per_image": 512,
        }
    if base == "fcos":
        options["centre_sampling"] = False
    else:
        options["anchor_scale"] = 4.0 if base == "retinanet" else 8.0
    if name != base:
        options |= _keyword_defaults(CODHHead if base in STAGES else FFAD)
    if name == "cascade_rcnn_codh":
        options["placement"] = "AFE-FC2-AFE"
    return options


def create_model(
    name: str,
    num_classes: int = 80,
    backbone: str = "resnet50",
    pretrained_backbone: bool = False,
    **options: Any,
) -> Detector:
    """One of `list_models()`, on a timm backbone. docs/detectors.md lists the options."""
    options = complete_options(name, options, bool(pretrained_backbone))
    if not isinstance(num_classes, int) or num_classes < 1:
        raise ValueError(f"num_classes must be at least 1, got {num_classes!r}")
    base = base_of(name)
    body = Backbone(
        backbone,
        (4, 8, 16, 32) if base in STAGES else (8, 16, 32),
        pretrained_backbone,
        options["max_size"],
        frozen=options["freeze_backbone"],
        train_norms=base != "fcos",
        caffe=options["caffe_backbone"],
    )
    selection = Selection(
        options["score_threshold"], options["nms_threshold"], options["max_detections"]
    )
    config = {"name": name, "num_classes": num_classes, "backbone": backbone, **options}
    return (_two_stage if base in STAGES else _one_stage)(config, body, selection)


def complete_options(name: str, given: Options, loaded_backbone: bool = True) -> Options:
    """Checks the given options, and adds the defaults."""
    defaults = default_options(name, loaded_backbone)
    optional = ("alpha", "beta", "eca_kernel_size", "deform_after")
    for key, value in given.items():
        if key not in defaults:
            raise TypeError(f"{name} has no option {key!r}; its options are {', '.join(defaults)}")
        if value is None and key in optional:
            continue
        kind = float if key == "beta" else type(defaults[key])
        if type(value) not in ((int, float) if kind is float else (kind,)):
            raise TypeError(f"{key} must be of type {kind.__name__}, got {value!r}")
        if key == "anchor_scale":
            if not 0 < value < math.inf:
                raise ValueError(f"anchor_scale must be above 0, got {value}")
        elif (kind is int and value < 1) or (kind is float and not 0 <= value <= 1):
            raise ValueError(
                f"{key} must be {'at least 1' if kind is int else 'from 0 to 1'}, got {value}"
            )
    return defaults | given


def _pick(options: Options, constructor: Callable[..., Any]) -> Options:
    return {key: options[key] for key in _keyword_defaults(constructor)}


def _two_stage(options: Options, backbone: Backbone, selection: Selection) -> Detector:
    name, classes = options["name"], options["num_classes"]
    base, channels = base_of(name), options["channels"]
    libra, cascade, double = (
        base == kind for kind in ("libra_rcnn", "cascade_rcnn", "double_head_rcnn")
    )
    neck = nn.Sequential(FPN(backbone.channels, channels, LastLevelMaxPool()))
    if libra:
        neck.append(BalancedPyramid(channels))
    rpn = RPN(
        channels,
        options["anchor_scale"],
        MaxIoU(0.7, 0.3, 0.3, inside_only=cascade),
        Sampler(256, 0.5, 5 if libra else None),
        beta=1 / 9 if cascade else 0.0,
        train=Budget(options["train_candidates"], options["train_proposals"]),
        test=Budget(options["test_candidates"], options["test_proposals"]),
    )
    head: Options = PLAIN_HEAD if name == base else _pick(options, CODHHead)
    if double and "_" in head["placement"]:
        raise ValueError(
            "Double-Head regresses from its convolutional branch, so placement cannot split the tasks"
        )
    width = 4 * channels
    without_gate: Options = head | {"egca": False}  # the stages share one
    stages = [
        Stage(
            CODHHead(channels, width=width, **without_gate),
            classes,
            1 if cascade else classes,
            settings,
            ConvBranch(channels, width) if double else None,
        )
        for settings in STAGES[base]
    ]
    egca = EGCA(extraction_first=head["extraction_first"]) if head["egca"] else None
    sampler = Sampler(options["rois_per_image"], 0.25, balanced=libra)
    return TwoStage(options, backbone, neck, rpn, RoIHeads(stages, sampler, egca, selection))


def _one_stage(options: Options, backbone: Backbone, selection: Selection) -> Detector:
    name, classes = options["name"], options["num_classes"]
    base, channels = base_of(name), options["channels"]
    neck: nn.Module
    if name == base:
        source = backbone.channels[-1] if base == "retinanet" else None
        neck = FPN(
            backbone.channels, channels, StridedLevels(channels, source, relu=base == "fcos")
        )
    else:
        neck = FFAD(backbone.channels, channels, **_pick(options, FFAD))
    own = _pick(options, DENSE_HEADS[base])
    head = DENSE_HEADS[base](channels, classes, selection, options["test_candidates"], **own)
    return OneStage(options, backbone, neck, head)
