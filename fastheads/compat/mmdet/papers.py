"""The CODH head and the FFAD neck as mmdetection components."""

from collections.abc import Sequence
from typing import Any

from mmdet.models import ATSSHead, BBoxHead, FCOSHead, RetinaHead, StandardRoIHead
from mmengine.model import BaseModule
from torch import Tensor

from fastheads.nn import FFAD, CODHHead


class CODHBBoxHead(BBoxHead):
    """`codh` holds the options of `CODHHead`; the rest are those of mmdetection's `BBoxHead`."""

    def __init__(
        self,
        in_channels: int = 256,
        fc_out_channels: int = 1024,
        featmap_strides: Sequence[int] = (4, 8, 16, 32),
        codh: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels=fc_out_channels, **kwargs | {"roi_feat_size": 1})
        self.codh = CODHHead(in_channels, featmap_strides, fc_out_channels, **codh or {})

    def forward(
        self, features: Sequence[Tensor], rois: Tensor, image_sizes: Any = None
    ) -> tuple[Tensor, Tensor]:
        for_cls, for_reg = self.codh(features, rois, image_sizes)
        return self.fc_cls(for_cls), self.fc_reg(for_reg)


class CODHRoIHead(StandardRoIHead):
    """`StandardRoIHead` for a `CODHBBoxHead`, which pools for itself."""

    image_sizes: Any = None

    def loss(self, x: Any, rpn_results_list: Any, batch_data_samples: Any) -> Any:
        self.image_sizes = [sample.img_shape[:2] for sample in batch_data_samples]
        return super().loss(x, rpn_results_list, batch_data_samples)

    def predict_bbox(self, x: Any, batch_img_metas: Any, *args: Any, **kwargs: Any) -> Any:
        self.image_sizes = [meta["img_shape"][:2] for meta in batch_img_metas]
        return super().predict_bbox(x, batch_img_metas, *args, **kwargs)

    def _bbox_forward(self, x: Sequence[Tensor], rois: Tensor) -> dict[str, Any]:
        sizes, self.image_sizes = self.image_sizes, None
        cls_score, bbox_pred = self.bbox_head(x, rois, sizes)
        return {"cls_score": cls_score, "bbox_pred": bbox_pred, "bbox_feats": None}


class FFADNeck(BaseModule):
    """Takes FPN's first arguments, and gives a pair of maps for each level. `options` are `FFAD`'s."""

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: int = 256,
        num_outs: int = 5,
        start_level: int = 0,
        init_cfg: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(init_cfg)
        self.start_level = start_level
        self.ffad = FFAD(in_channels[start_level:], out_channels, num_outs, **options)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[tuple[Tensor, Tensor], ...]:
        return tuple(zip(*self.ffad(inputs[self.start_level :]), strict=True))


class _TwoPyramids:
    """Runs a dense head on `FFADNeck`'s pairs, giving the regression tower a map of its own."""

    reg_convs: Any

    def forward_single(self, pair: tuple[Tensor, Tensor], *args: Any) -> Any:
        for_cls, for_reg = pair
        # The heads feed both towers from one argument; a hook swaps what the second one gets.
        with self.reg_convs[0].register_forward_pre_hook(lambda module, inputs: (for_reg,)):
            return super().forward_single(for_cls, *args)  # type: ignore[misc]


class FFADRetinaHead(_TwoPyramids, RetinaHead):
    pass


class FFADFCOSHead(_TwoPyramids, FCOSHead):
    pass


class FFADATSSHead(_TwoPyramids, ATSSHead):
    pass
