"""Writes tests/mmdet_outputs.json, from real mmdetection with the seeded baselines' weights.

PYTHONPATH=tests .venv-peers/bin/python tests/peers/store_mmdet_outputs.py
"""

import json

import mmdet
import mmdet_models
import seeded_baselines as seeded
import torch
from mmdet.models.task_modules.samplers import RandomSampler
from mmdet.registry import MODELS

from fastheads.models.mmdet_weights import _rename


def each(value):
    """A cascade has a list where the others have one."""
    return value if isinstance(value, list) else [value]


def small_config(name):
    """The shipped one, on ResNet-18 with fewer classes and RoIs."""
    model = mmdet_models.config(name).model
    model.backbone.update(depth=18, style="pytorch")
    model.data_preprocessor = mmdet_models.config("retinanet").model.data_preprocessor
    each(model.neck)[0].in_channels = [64, 128, 256, 512]
    if "rcnn" not in name:
        model.bbox_head.num_classes, model.test_cfg.max_per_img = seeded.CLASSES, seeded.DETECTIONS
        return model
    for head in each(model.roi_head.bbox_head):
        head.num_classes = seeded.CLASSES
    for stage in each(model.train_cfg.rcnn):
        stage.sampler.num = seeded.ROIS
    model.train_cfg.rpn_proposal.max_per_img = model.test_cfg.rpn.max_per_img = seeded.PROPOSALS
    model.test_cfg.rcnn.max_per_img = seeded.DETECTIONS
    return model


def outputs(name):
    theirs, ours = MODELS.build(small_config(name)), seeded.seeded_baseline(name).state_dict()
    for key, value in theirs.state_dict().items():
        (our_key,) = _rename({key: value}, name)
        is_scale = our_key == "head.scales"  # ours are one tensor
        value.copy_(ours[our_key][int(key.split(".")[2])] if is_scale else ours[our_key])
    images, target_sets = seeded.scenes()
    found = mmdet_models.run(theirs, images, target_sets[0], "predict")
    losses = [mmdet_models.run(theirs, images, targets, "loss") for targets in target_sets]
    return {
        "detections": [{key: value.tolist() for key, value in image.items()} for image in found],
        "losses": [{key: float(loss) for key, loss in named.items()} for named in losses],
    }


if __name__ == "__main__":
    RandomSampler.random_choice = mmdet_models.take_the_first
    with torch.no_grad():
        results = {name: outputs(name) for name in seeded.BASELINES}
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.7g}"))
    seeded.OUTPUTS.write_text(json.dumps({"mmdet": mmdet.__version__, "outputs": rounded}) + "\n")
