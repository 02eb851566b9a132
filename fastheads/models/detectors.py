"""The one-stage and two-stage skeletons."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastheads.inputs.categories import Category
from fastheads.models.backbone import Backbone
from fastheads.models.batch import Batch, Truth
from fastheads.models.boxes import PaddedDetections, Selection
from fastheads.models.compiling import CompiledCore
from fastheads.models.dense_heads import DenseHead
from fastheads.models.losses import Losses
from fastheads.models.roi_heads import RoIHeads
from fastheads.models.rpn import RPN


class Detector(nn.Module):
    """Takes a list of `[3, H, W]` images from 0 to 1, as torchvision's detectors do.

    In training mode, `targets` has a dict of `boxes` and `labels` for each image, and the result is
    a dict of losses. Otherwise it is a dict of `boxes`, `labels` and `scores` for each image. Boxes
    are x1, y1, x2, y2 in the image's pixels. Labels start at 0; there is none for the background.

    Attributes:
        config: the arguments with which `create_model` builds it again.
        categories: what each label stands for.
        min_size, max_size: images are resized to this short side, if the long side then fits.
        pixel_range: black and white in grey files of over 8 bits, for the commands that read those.
    """

    def __init__(
        self,
        config: dict[str, Any],
        backbone: Backbone,
        neck: nn.Module,
        heads: Mapping[str, nn.Module],
        selection: Selection,
    ) -> None:
        super().__init__()
        self.config, self.selection = config, selection
        self.min_size: int = config["min_size"]
        self.max_size: int = config["max_size"]
        self.categories = [Category(label, str(label)) for label in range(config["num_classes"])]
        self.pixel_range: tuple[float, float] | None = None
        self.backbone, self.neck = backbone, neck
        for name, head in heads.items():
            self.add_module(name, head)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):  # deformable kernels would copy such a weight back
                module.to(memory_format=torch.channels_last)
        self._compiled: CompiledCore | None = None

    def forward(
        self, images: Sequence[Tensor], targets: Sequence[Mapping[str, Tensor]] | None = None
    ) -> Any:
        if torch.jit.is_tracing():
            raise RuntimeError(
                "tracing a detector would bake in its example's size, and give wrong boxes for any "
                "other. Use torch.export, or fastheads.onnx.export without dynamo=False"
            )
        compiled = None if torch.compiler.is_compiling() else self._compiled
        batch = Batch.of(
            images,
            self.min_size,
            self.max_size,
            self.backbone.mean,
            self.backbone.std,
            shared_canvas=self.training and compiled is not None,
        )
        truth = Truth.of(targets, batch, len(self.categories)) if self.training else None
        if compiled is None:
            results = self.core(batch.pixels, batch.sizes, *(truth or ()))
        else:
            results = compiled(self, batch, truth)
        return results.as_list(batch.scales) if isinstance(results, PaddedDetections) else results

    def core(
        self,
        pixels: Tensor,
        sizes: Tensor,
        truth_boxes: Tensor | None = None,
        truth_labels: Tensor | None = None,
    ) -> Losses | PaddedDetections:
        """All the work of a call, on tensors of fixed shapes and with no wait for the device.

        Args:
            pixels: `[B, 3, H, W]` resized and normalised images, padded with zeros below and to the
                right. H and W are multiples of 32.
            sizes: `[B, 2]` integers, each image's height and width in `pixels`.
            truth_boxes: `[B, G, 4]` in those pixels, padded with zeros to at least one row.
            truth_labels: `[B, G]`, padded with -1.

        Returns:
            With the truth, the losses. Otherwise `boxes`, `labels` and `scores` for each image's
            detections, in resized pixels, by falling score, and padded with the label -1.
        """
        truth = None
        if truth_boxes is not None and truth_labels is not None:
            truth = Truth(truth_boxes, truth_labels)
        return self._run_heads(self.neck(self.backbone(pixels)), sizes, truth)

    def compile(self, **options: Any) -> None:
        """Makes later calls run `core` as one graph. `options` are those of `torch.compile`.

        `mode="reduce-overhead"` adds CUDA graphs. Neither the number of boxes nor the sizes of the
        images within a canvas cause a recompile. Training pads its batches to a few canvases.
        """
        self._compiled = CompiledCore(type(self).core, options)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not compiled, as with any module."""
        return super().__getstate__() | {"_compiled": None}

    def _run_heads(
        self, features: Any, sizes: Tensor, truth: Truth | None
    ) -> Losses | PaddedDetections:
        raise NotImplementedError


class OneStage(Detector):
    """The neck gives one pyramid, or one for classification and one for regression."""

    head: DenseHead

    def __init__(
        self, config: dict[str, Any], backbone: Backbone, neck: nn.Module, head: DenseHead
    ) -> None:
        super().__init__(config, backbone, neck, {"head": head}, head.selection)

    def _run_heads(
        self, features: Any, sizes: Tensor, truth: Truth | None
    ) -> Losses | PaddedDetections:
        for_cls, for_reg = features if isinstance(features, tuple) else (features, features)
        return self.head(for_cls, for_reg, sizes, truth)


class TwoStage(Detector):
    """An RPN proposes boxes, and the RoI heads classify and refine them."""

    rpn: RPN
    roi_heads: RoIHeads

    def __init__(
        self,
        config: dict[str, Any],
        backbone: Backbone,
        neck: nn.Module,
        rpn: RPN,
        roi_heads: RoIHeads,
    ) -> None:
        heads = {"rpn": rpn, "roi_heads": roi_heads}
        super().__init__(config, backbone, neck, heads, roi_heads.selection)

    def _run_heads(
        self, features: Any, sizes: Tensor, truth: Truth | None
    ) -> Losses | PaddedDetections:
        proposals, rpn_losses = self.rpn(features, sizes, truth)
        results = self.roi_heads(features[:4], proposals, sizes, truth)  # P6 serves only the RPN
        return results if truth is None else {**rpn_losses, **results}
