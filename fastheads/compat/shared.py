"""RoIAlign and NMS as the front ends have them in common. All of it can be scripted."""

import torch
from torch import Tensor
from torch.jit.annotations import BroadcastingList2
from torch.nn.modules.utils import _pair

from fastheads.core.rois import rois_of
from fastheads.onnx import register_for_torchscript
from fastheads.ops import direct


def allow_onnx_export() -> None:
    """Lets plain `torch.onnx.export(dynamo=False)` write the op that is about to be traced."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a test of this alone)
        if torch.jit.is_tracing():
            register_for_torchscript()


def check_columns(name: str, boxes: Tensor, columns: int) -> None:
    """All the libraries assert this, so their callers catch AssertionError."""
    if boxes.dim() != 2 or boxes.shape[1] != columns:
        raise AssertionError(f"{name} must have shape [N, {columns}], got {list(boxes.shape)}")


def rois_of_images(boxes: list[Tensor]) -> Tensor:
    """`[R, 5]` RoIs, from an `[L, 4]` tensor for each image."""
    for corners in boxes:
        check_columns("each tensor in the list of boxes", corners, 4)
    if not torch.jit.is_scripting():
        return rois_of(boxes)
    return torch.cat(
        [torch.constant_pad_nd(corners, [1, 0], image) for image, corners in enumerate(boxes)]
    )


def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: BroadcastingList2[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    check_columns("rois", rois, 5)
    allow_onnx_export()
    return direct.roi_align(input, rois, spatial_scale, _pair(output_size), sampling_ratio, aligned)


def is_scored_list(boxes: Tensor, scores: Tensor) -> bool:
    """Whether `nms` takes these. torchvision deals with the rest, such as quantised ones."""
    return (
        boxes.is_floating_point()
        and scores.is_floating_point()
        and boxes.device == scores.device
        and scores.dim() == 1
        and list(boxes.shape) == [scores.shape[0], 4]
    )


def nms(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    iou_threshold: float,
    max_kept: int | None = None,
) -> Tensor:
    """`labels` may have any dtype."""
    if labels is not None:
        if labels.is_floating_point():
            labels = torch.unique(labels, return_inverse=True)[1]
        labels = labels.to(boxes.device, torch.int64)
    allow_onnx_export()
    return direct.nms(boxes, scores, iou_threshold, labels, max_kept)
