from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fastheads.compat import shared
from fastheads.compat.mmcv import RoIAlign
from fastheads.core.rois import FINEST_SCALE, levels_by_size, rescale_rois
from fastheads.core.sizes import pair
from fastheads.ops import direct


class SingleRoIExtractor(nn.Module):
    """mmdetection's extractor, with all levels in one op. `roi_layer` must describe a RoIAlign."""

    def __init__(
        self,
        roi_layer: Mapping[str, Any],
        out_channels: int,
        featmap_strides: Sequence[int],
        finest_scale: float = FINEST_SCALE,
        init_cfg: Any = None,
    ) -> None:
        super().__init__()
        settings = dict(roi_layer)
        kind = settings.pop("type")
        if getattr(kind, "__name__", kind) != "RoIAlign":
            raise ValueError(f"roi_layer must have the type RoIAlign, got {kind!r}")
        self.roi_layers = nn.ModuleList(
            RoIAlign(spatial_scale=1 / stride, **settings) for stride in featmap_strides
        )
        self.out_channels, self.featmap_strides = out_channels, featmap_strides
        self.finest_scale, self.init_cfg = finest_scale, init_cfg

    @property
    def num_inputs(self) -> int:
        return len(self.featmap_strides)

    def init_weights(self) -> None:
        """There are none."""

    def map_roi_levels(self, rois: Tensor, num_levels: int) -> Tensor:
        return levels_by_size(rois, num_levels, self.finest_scale)

    def roi_rescale(self, rois: Tensor, scale_factor: float) -> Tensor:
        return rescale_rois(rois, scale_factor)

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        shared.check_columns("rois", rois, 5)
        first: Any = self.roi_layers[0]
        if len(feats) == 1:  # where mmdetection ignores roi_scale_factor
            return RoIAlign.forward(first, feats[0], rois)
        levels = self.map_roi_levels(rois, len(feats))
        if roi_scale_factor is not None:
            rois = self.roi_rescale(rois, roi_scale_factor)
        scales: list[Any] = [layer.spatial_scale for layer in self.roi_layers][: len(feats)]
        settings = pair(first.output_size, "output_size"), first.sampling_ratio, first.aligned
        shared.allow_onnx_export()
        return direct.pyramid_roi_align(list(feats), rois, scales, *settings, levels)
