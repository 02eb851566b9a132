"""CODH's RoI head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastheads.nn.codh_blocks import Counts, block_maker, build_steps
from fastheads.nn.egca import EGCA, ImageSizes
from fastheads.nn.parameters import reset_xavier
from fastheads.nn.roi import PyramidRoIAlign, RoIAlignSR

# By alpha, the stride and padding that take 49 bins to alpha squared.
SR_GEOMETRY = {5: (2, 2), 4: (3, 1), 3: (5, 0), 2: (12, 0)}


class CODHHead(nn.Module):
    """A pyramid and RoIs to `[R, width]` features for the classifier and for the regressor.

        RoIAlign 7x7 -> EGCA gate -> SR -> CR -> FC1, ReLU -> AFE -> FC2, ReLU -> CCR

    Args:
        egca: whether the head has a gate of its own. `extraction_first` is `EGCA`'s.
        alpha: SR leaves alpha squared bins: 5, 4, 3, 2, or None for no SR.
        beta: CR keeps this share of the channels; None for no CR.
        reduction: for alpha 5, Table 8's `conv3x3`, `depthwise` or `roi_align` in place of `conv1d`.
        placement: the blocks around FC2, in Table 6's notation. `afe` or `ccr` False drops those.
        block: `pointwise`, or the `conv3x3` and `inverted` variants of Tables 2 and 3.
        expansion: as for `AFE`, and so are `eca_kernel_size` and `bias`.
        ccr_pool: whether CCR's means cover one `image` or the whole `batch`.
    """

    def __init__(
        self,
        channels: int = 256,
        strides: Sequence[float] = (4, 8, 16, 32),
        width: int = 1024,
        *,
        egca: bool = True,
        extraction_first: bool = False,
        alpha: int | None = 5,
        beta: float | None = None,
        reduction: str = "conv1d",
        placement: str = "AFE-FC2-CCR",
        afe: bool = True,
        ccr: bool = True,
        block: str = "pointwise",
        expansion: int = 16,
        eca_kernel_size: int | None = 3,
        bias: bool = True,
        ccr_pool: str = "image",
    ) -> None:
        super().__init__()
        if ccr_pool not in ("image", "batch"):
            raise ValueError(f"ccr_pool must be image or batch, got {ccr_pool!r}")
        if beta is not None and not (beta <= 1 and round(beta * channels) >= 1):
            raise ValueError(f"beta must be above 0 and at most 1, or None, got {beta!r}")
        self.strides, self.width, self.ccr_pool = tuple(strides), width, ccr_pool
        self.egca = EGCA(strides, extraction_first=extraction_first) if egca else None
        self.pool, self.reduce = _pooling(channels, strides, alpha, reduction)
        kept = channels if beta is None else round(beta * channels)
        self.cr = nn.Identity() if beta is None else nn.Conv1d(channels, kept, 1)
        self.fc1, self.fc2 = nn.Linear(kept * (alpha or 7) ** 2, width), nn.Linear(width, width)
        layers = self.pool, self.reduce, self.cr, self.fc1, self.fc2
        reset_xavier(*(layer for layer in layers if hasattr(layer, "weight")))
        enabled = [name for name, wanted in (("AFE", afe), ("CCR", ccr)) if wanted]
        make = block_maker(block, expansion, eca_kernel_size, bias)
        self.before_fc2, self.after_fc2 = build_steps(placement, enabled, make)

    def forward(
        self,
        features: Sequence[Tensor],
        rois: Tensor,
        image_sizes: ImageSizes | None = None,
        *,
        counts: Counts = None,
        gate: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The two results are the same tensor unless `placement` splits the tasks.

        Args:
            features: a map for each stride; any further ones are ignored.
            rois: `[R, 5]` rows of image index, x1, y1, x2, y2, in any order.
            image_sizes: each image's height and width, to keep the padding out of the gate.
            counts: each image's number of RoIs, if they are grouped by image. It saves a sort.
                One entry more counts rows of padding at the end, which no other row then sees.
            gate: a `[B, C]` gate to use instead of the head's own.
        """
        features = list(features[: len(self.strides)])
        if gate is None and self.egca is not None:
            gate = self.egca(features, image_sizes)
        batch = features[0].shape[0]
        if self.ccr_pool == "batch":
            return self._run(features, rois, gate, _as_one_image(counts, batch))
        if counts is not None:
            return self._run(features, rois, gate, counts)
        images = rois[:, 0].long().clamp(0, batch - 1)
        counts = (images == torch.arange(batch, device=rois.device)[:, None]).sum(1)
        # Keys that all differ make the sort stable. ONNX export does not take `stable=True`.
        places = torch.arange(rois.shape[0], device=rois.device)
        order = (images * rois.shape[0] + places).argsort()
        cls, reg = self._run(features, rois[order], gate, counts)
        restore = places.scatter(0, order, places)
        return (restored := cls[restore]), restored if reg is cls else reg[restore]

    def _run(
        self, features: list[Tensor], rois: Tensor, gate: Tensor | None, counts: Counts
    ) -> tuple[Tensor, Tensor]:
        pooled = self.reduce(self.pool(features, rois, gate=gate))
        x = self.fc1(self.cr(pooled.flatten(2)).flatten(1)).relu_()
        for step in self.before_fc2:
            x, _ = step(x, counts)
        x = reg = self.fc2(x).relu_()
        for step in self.after_fc2:
            x, reg = step(x, counts)
        return x, reg


def _as_one_image(counts: Counts, batch: int) -> Counts:
    """The images' rows as one group, apart from any padding."""
    if counts is None or len(counts) <= batch:
        return None
    counts = torch.as_tensor(counts)
    return torch.cat([counts[:batch].sum(0, keepdim=True), counts[batch:]])


def _pooling(
    channels: int, strides: Sequence[float], alpha: int | None, reduction: str
) -> tuple[nn.Module, nn.Module]:
    if alpha is not None and alpha not in SR_GEOMETRY:
        raise ValueError(f"alpha must be 5, 4, 3, 2 or None, got {alpha!r}")
    if reduction == "conv1d":
        if alpha is None:
            return PyramidRoIAlign(strides), nn.Identity()
        stride, padding = SR_GEOMETRY[alpha]
        return RoIAlignSR(
            channels, channels, strides, stride=stride, padding=padding
        ), nn.Identity()
    if reduction not in ("conv3x3", "depthwise", "roi_align") or alpha != 5:
        raise ValueError(
            "reduction must be conv1d, or with alpha 5 conv3x3, depthwise or roi_align; "
            f"got {reduction!r} with alpha {alpha}"
        )
    if reduction == "roi_align":
        return PyramidRoIAlign(strides, 5), nn.Identity()
    groups = channels if reduction == "depthwise" else 1
    return PyramidRoIAlign(strides), nn.Conv2d(channels, channels, 3, groups=groups, bias=False)
