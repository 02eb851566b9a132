"""Registers the fused modules under new names, leaving mmdetection's own as they are."""

from mmengine.registry import MODELS

from fastheads.compat.mmcv import DeformConv2dPack, ModulatedDeformConv2dPack
from fastheads.compat.mmdet import papers
from fastheads.compat.mmdet.extractor import SingleRoIExtractor

MODELS.register_module("FastDCN", module=DeformConv2dPack)
MODELS.register_module("FastDCNv2", module=ModulatedDeformConv2dPack)
MODELS.register_module("FastSingleRoIExtractor", module=SingleRoIExtractor)
MODELS.register_module("FFAD", module=papers.FFADNeck)
for component in (
    papers.CODHBBoxHead,
    papers.CODHRoIHead,
    papers.FFADRetinaHead,
    papers.FFADFCOSHead,
    papers.FFADATSSHead,
):
    MODELS.register_module(module=component)
