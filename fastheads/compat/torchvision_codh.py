"""CODH's head inside torchvision's Faster R-CNN."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

from fastheads.core.rois import rois_of
from fastheads.nn import CODHHead


class CODHPooler(MultiScaleRoIAlign):
    """Stands where the box pooler does, and gives what the box head would: `[R, width]` features."""

    def __init__(self, featmap_names: list[str], head: CODHHead) -> None:
        super().__init__(featmap_names, 7, 0)
        if any(any(step.tasks) for step in head.after_fc2):  # type: ignore[arg-type]
            raise ValueError(
                "torchvision's predictor has one input, so placement cannot split the tasks"
            )
        self.head = head

    def forward(
        self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]
    ) -> Tensor:
        features = [x[name] for name in self.featmap_names]
        counts = torch.tensor([len(corners) for corners in boxes])
        return self.head(features, rois_of(boxes), image_shapes, counts=counts)[0]


def use_codh_head(model: Any, **options: Any) -> Any:
    """Gives an R-CNN with an FPN a new, untrained CODH head and predictor. `options` are `CODHHead`'s."""
    heads, like = model.roi_heads, model.roi_heads.box_predictor.cls_score.weight
    head = CODHHead(model.backbone.out_channels, **options)
    heads.box_roi_pool = CODHPooler(heads.box_roi_pool.featmap_names, head).to(like)
    heads.box_head = nn.Identity()
    heads.box_predictor = FastRCNNPredictor(head.width, len(like)).to(like)
    return model.train(model.training)
