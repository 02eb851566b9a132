"""Each baseline, with the weights of mmdetection's, gives its detections and losses."""

import mmdet_models
import pytest
import torch
from mmdet.models.task_modules.samplers import RandomSampler
from mmdet_models import assert_same_detections, run
from mmengine import ConfigDict, MessageHub
from mmengine.runner import save_checkpoint
from seeded_baselines import BASELINES, never_resize
from tiny_detectors import sample_the_first

from fastheads import models


@pytest.fixture(autouse=True)
def alike(monkeypatch):
    """Both sides sample the lowest indices, and neither resizes."""
    monkeypatch.setattr(RandomSampler, "random_choice", mmdet_models.take_the_first)
    sample_the_first(monkeypatch)
    never_resize(monkeypatch)


@pytest.mark.parametrize("name", BASELINES)
def test_the_same_detections_and_losses(name, tmp_path):
    config = mmdet_models.config(name)
    theirs = mmdet_models.build(config)
    hub = MessageHub.get_instance(name)
    hub.update_scalar("train/loss", 1.0)
    meta = {
        "cfg": config.pretty_text,
        "dataset_meta": ConfigDict(classes=[f"c{i}" for i in range(80)]),
    }
    saved = {"meta": meta, "state_dict": theirs.state_dict(), "message_hub": hub.state_dict()}
    save_checkpoint(saved, str(tmp_path / "epoch_12.pth"))
    ours = models.load_mmdet(tmp_path / "epoch_12.pth", name)
    assert ours.categories[3].name == "c3"

    images, targets = mmdet_models.scenes()
    scaled = [image / 255 for image in images]
    with torch.no_grad():
        assert_same_detections(ours(scaled), run(theirs, images, targets, "predict"))
        for batch_targets in (
            targets,
            [targets[0], {key: value[:0] for key, value in targets[1].items()}],
        ):
            expected = run(theirs, images, batch_targets, "loss")
            torch.testing.assert_close(
                ours.train()(scaled, batch_targets), expected, rtol=1e-4, atol=1e-6
            )
