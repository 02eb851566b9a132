"""`make bench-peers`: mmdetection's DCNv2 Faster R-CNN, before and after `accelerate`."""

import copy
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mmdet
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import Config, init_default_scope
from mmengine.structures import InstanceData

import fastheads
from fastheads.bench import report, suite
from fastheads.bench.features import Features
from fastheads.bench.modules import Scene, module_runner, versus
from fastheads.bench.workload import Settings, Workload

CONFIG = ".mim/configs/dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py"


def workloads(settings: Settings) -> Iterator[Workload]:
    init_default_scope("mmdet")
    stock = MODELS.build(Config.fromfile(Path(mmdet.__file__).parent / CONFIG).model)
    for name, parameter in stock.named_parameters():
        if name.endswith("conv_offset.bias"):
            torch.nn.init.normal_(parameter, std=2)
    fused, scene = fastheads.accelerate(copy.deepcopy(stock)), Scene(settings)
    shapes = {"img_shape": scene.size, "ori_shape": scene.size, "scale_factor": (1.0, 1.0)}
    sample = DetDataSample(
        metainfo=shapes, gt_instances=InstanceData(bboxes=scene.boxes, labels=scene.labels)
    )
    batch = stock.data_preprocessor({"inputs": [255 * scene.image], "data_samples": [sample]}, True)

    def backbone(module: Any, training: bool) -> Any:
        return module(batch["inputs"])[1:]

    def detector(module: Any, training: bool) -> Any:
        if not training:
            return [found.pred_instances.bboxes for found in module(**batch, mode="predict")]
        return [loss for name, loss in module(**batch, mode="loss").items() if "loss" in name]

    for name, call, pair in (
        ("DCNv2 ResNet-50", backbone, (fused.backbone, stock.backbone)),
        ("DCNv2 Faster R-CNN", detector, (fused, stock)),
    ):
        ours, theirs = (module_runner(module, call, settings) for module in pair)
        yield versus(name, scene.label, ours, "mmcv", {"": theirs})


if __name__ == "__main__":
    torch.manual_seed(0)
    settings = Settings(torch.device("cpu"), torch.float32, rounds=3, backward=True)
    results = suite.describe(settings, Features())
    results["peers"] = {name: sys.modules[name].__version__ for name in ("mmcv", "mmdet")}
    results["cases"] = list(suite.run(workloads(settings), settings, print))
    print(report.as_text(results))
    Path(sys.argv[1]).write_text(json.dumps(results, indent=1) + "\n")
