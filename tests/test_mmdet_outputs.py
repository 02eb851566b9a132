"""Each baseline gives the detections and losses that tests/peers/store_mmdet_outputs.py stored."""

import json

import pytest
import torch
from seeded_baselines import BASELINES, OUTPUTS, never_resize, scenes, seeded_baseline
from tiny_detectors import assert_same_detections, sample_the_first


@pytest.mark.parametrize("name", BASELINES)
def test_the_same_detections_and_losses(name, monkeypatch):
    sample_the_first(monkeypatch)
    never_resize(monkeypatch)
    stored = json.loads(OUTPUTS.read_text())["outputs"][name]
    model, (images, target_sets) = seeded_baseline(name), scenes()
    images = [image / 255 for image in images]
    with torch.no_grad():
        expected = [
            {k: torch.tensor(v) for k, v in image.items()} for image in stored["detections"]
        ]
        assert_same_detections(model.eval()(images), expected)
        for targets, losses in zip(target_sets, stored["losses"], strict=True):
            ours = {key: float(loss) for key, loss in model.train()(images, targets).items()}
            assert ours == pytest.approx(losses, rel=1e-4, abs=1e-6)
