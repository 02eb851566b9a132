"""What each baseline computes, in the words of an mmdetection config."""

from collections.abc import Collection
from typing import Any

from fastheads.models.dense_heads import STRIDES, group_count
from fastheads.models.zoo import STAGES

Settings = dict[str, Any]
TYPES = {  # of the detector, and of its dense or RoI head
    "faster_rcnn": ("FasterRCNN", "StandardRoIHead"),
    "libra_rcnn": ("FasterRCNN", "StandardRoIHead"),
    "double_head_rcnn": ("FasterRCNN", "DoubleHeadRoIHead"),
    "cascade_rcnn": ("CascadeRCNN", "CascadeRoIHead"),
    "retinanet": ("RetinaNet", "RetinaHead"),
    "fcos": ("FCOS", "FCOSHead"),
    "atss": ("ATSS", "ATSSHead"),
}


def _coder(shift_std: float = 1, scale_std: float = 1) -> Settings:
    return {
        "type": "DeltaXYWHBBoxCoder",
        "target_means": [0] * 4,
        "target_stds": [shift_std] * 2 + [scale_std] * 2,
        "clip_border": True,
        "add_ctr_clamp": False,
    }


def _anchors(strides: Collection[int], ratios: list[float], **more: Any) -> Settings:
    usual = {"type": "AnchorGenerator", "scale_major": True, "center_offset": 0}
    return usual | {"strides": list(strides), "ratios": ratios} | more


def built_in(name: str, channels: int) -> Settings:
    """As a config, with a tuple for a choice of values. What it leaves out must be None."""
    two_stage = name in STAGES
    from_input = name == "retinanet"
    fpn = {
        "type": "FPN",
        "num_outs": 5,
        "start_level": 0 if two_stage else 1,
        "end_level": (-1, 3),
        "add_extra_convs": False
        if two_stage
        else ("on_input", True)
        if from_input
        else "on_output",
        "relu_before_extra_convs": (False, True) if two_stage else name == "fcos",
        "no_norm_on_lateral": (False, True),
        "upsample_cfg": {"mode": "nearest"},
    }
    balanced = {"type": "BFP", "num_levels": 5, "refine_level": 2, "refine_type": "non_local"}
    return {
        "type": TYPES[name][0],
        "data_preprocessor": {
            "type": "DetDataPreprocessor",
            "pad_size_divisor": 32,
            "pad_value": 0,
        },
        "pipeline": {
            "Resize": {"type": "Resize", "keep_ratio": True, "backend": ("cv2", "pillow")}
            | {"interpolation": "bilinear"},
            "MultiScaleFlipAug": {"type": "MultiScaleFlipAug", "flip": False},
            "Normalize": {"type": "Normalize", "**": "img_norm_cfg"},
            "Pad": {"type": "Pad", "size_divisor": 32},
        },
        "backbone": {
            "type": ("ResNet", "ResNeXt"),
            "num_stages": 4,
            "out_indices": [0, 1, 2, 3],
            "strides": [1, 2, 2, 2],
            "dilations": [1, 1, 1, 1],
            "deep_stem": False,
            "avg_down": False,
            "stage_with_dcn": [False] * 4,
            "norm_cfg": {"type": ("BN", "SyncBN"), "eps": 1e-5},
        },
        "neck": [fpn, balanced] if name == "libra_rcnn" else fpn,
        **(_two_stage_heads(name) if two_stage else _dense_head(name, channels)),
    }


def _two_stage_heads(name: str) -> Settings:
    double = name == "double_head_rcnn"
    box_heads = [
        {
            "type": "DoubleConvFCBBoxHead" if double else "Shared2FCBBoxHead",
            "bbox_coder": _coder(*stage.coder),
            "loss_cls": {"use_sigmoid": False},
            "with_avg_pool": double,
        }
        for stage in STAGES[name]
    ]
    pooling = {"type": "RoIAlign", "output_size": (7, [7, 7]), "sampling_ratio": 0}
    return {
        "rpn_head": {
            "type": "RPNHead",
            "anchor_generator": _anchors((4, 8, 16, 32, 64), [0.5, 1, 2]),
            "bbox_coder": _coder(),
            "loss_cls": {"use_sigmoid": True},
        },
        "roi_head": {
            "type": TYPES[name][1],
            "num_stages": len(box_heads),
            "reg_roi_scale_factor": 1.3 if double else None,
            "bbox_roi_extractor": {
                "type": "SingleRoIExtractor",
                "roi_layer": pooling
                | {"aligned": True, "pool_mode": "avg", "out_size": 7, "sample_num": 0},
                "featmap_strides": [4, 8, 16, 32],
                "finest_scale": 56,
            },
            "bbox_head": box_heads if len(box_heads) > 1 else box_heads[0],
        },
        "test_cfg": {
            "rpn": {"nms": {"type": "nms", "iou_threshold": 0.7}, "min_bbox_size": 0}
            | {"nms_thr": 0.7, "nms_across_levels": False},
            "rcnn": {"nms": {"type": "nms", "class_agnostic": False}},
        },
    }


def _dense_head(name: str, channels: int) -> Settings:
    norm = {"type": "GN", "num_groups": group_count(channels)}
    own: Settings = {
        "retinanet": {
            "anchor_generator": _anchors(STRIDES, [0.5, 1, 2], scales_per_octave=3),
            "bbox_coder": _coder(),
        },
        "atss": {
            "anchor_generator": _anchors(STRIDES, [1], scales_per_octave=1),
            "bbox_coder": _coder(0.1, 0.2),
            "norm_cfg": norm,
        },
        "fcos": {
            "strides": list(STRIDES),
            "bbox_coder": {"type": "DistancePointBBoxCoder"},
            "norm_cfg": norm,
            **dict.fromkeys(("norm_on_bbox", "centerness_on_reg", "dcn_on_last_conv"), False),
        },
    }
    return {
        "bbox_head": {"type": TYPES[name][1], "loss_cls": {"use_sigmoid": True}, **own[name]},
        "test_cfg": {"nms": {"type": "nms", "class_agnostic": False}, "min_bbox_size": 0},
    }
