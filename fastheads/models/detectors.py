"""The one-stage and two-stage skeletons."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fastheads.inputs.categories import Category
from fastheads.models.backbone import Backbone
from fastheads.models.batch import Batch, Truth
from fastheads.models.boxes import Detections, Selection
from fastheads.models.dense_heads import DenseHead
from fastheads.models.losses import Losses
from fastheads.models.roi_heads import RoIHeads
from fastheads.models.rpn import RPN


class Detector(nn.Module):
    """Takes a list of `[3, H, W]` images from 0 to 1, as torchvision's detectors do.

    In training mode, `targets` has a dict of `boxes` and `labels` for each image, and the result is
    a dict of losses. Otherwise it is a dict of `boxes`, `labels` and `scores` for each image. Boxes
    are x1, y1, x2, y2 in the image's pixels. Labels start at 0; there is none for the background.
    """

    config: dict[str, Any]  # the arguments with which `create_model` builds it again
    categories: list[Category]
    min_size: int
    max_size: int
    # Black and white in grey image files of over 8 bits, for the commands that read those.
    pixel_range: tuple[float, float] | None = None

    def __init__(self, backbone: Backbone, neck: nn.Module, selection: Selection) -> None:
        super().__init__()
        self.backbone, self.neck, self.selection = backbone, neck, selection

    def forward(
        self, images: Sequence[Tensor], targets: Sequence[Mapping[str, Tensor]] | None = None
    ) -> Any:
        batch = Batch.of(
            images, self.min_size, self.max_size, self.backbone.mean, self.backbone.std
        )
        truth = Truth.of(targets, batch, len(self.categories)) if self.training else None
        results = self.head_results(self.neck(self.backbone(batch.pixels)), batch, truth)
        if isinstance(results, dict):
            return results
        return [
            found | {"boxes": found["boxes"] / scale}
            for found, scale in zip(results, batch.scales, strict=True)
        ]

    def head_results(
        self, features: Any, batch: Batch, truth: Truth | None
    ) -> Losses | list[Detections]:
        raise NotImplementedError


class OneStage(Detector):
    """The neck gives one pyramid, or one for classification and one for regression."""

    def __init__(self, backbone: Backbone, neck: nn.Module, head: DenseHead) -> None:
        super().__init__(backbone, neck, head.selection)
        self.head = head

    def head_results(
        self, features: Any, batch: Batch, truth: Truth | None
    ) -> Losses | list[Detections]:
        for_cls, for_reg = features if isinstance(features, tuple) else (features, features)
        return self.head(for_cls, for_reg, batch, truth)


class TwoStage(Detector):
    def __init__(self, backbone: Backbone, neck: nn.Module, rpn: RPN, roi_heads: RoIHeads) -> None:
        super().__init__(backbone, neck, roi_heads.selection)
        self.rpn, self.roi_heads = rpn, roi_heads

    def head_results(
        self, features: Any, batch: Batch, truth: Truth | None
    ) -> Losses | list[Detections]:
        proposals, rpn_losses = self.rpn(features, batch, truth)
        results = self.roi_heads(features[:4], proposals, batch, truth)  # P6 serves only the RPN
        return rpn_losses | results if self.training else results
