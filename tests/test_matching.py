"""Matching the anchors of an image with very many boxes."""

import pytest
import torch
from tiny_runs import BACKBONE
from torchvision.ops import box_iou

from fastheads.models import create_model, matching


@pytest.mark.parametrize("name", ["faster_rcnn", "retinanet", "fcos", "atss"])
def test_matches_do_not_depend_on_how_boxes_are_grouped(name, monkeypatch):
    with torch.device("meta"):
        model = create_model(name, 1, BACKBONE, channels=8)
    head = model.rpn if name == "faster_rcnn" else model.head
    anchors = head.grid([torch.empty(1, 1, 256 // s, 256 // s) for s in head.grid.strides])
    corners = torch.randint(0, 160, (40, 2)).float()
    boxes = torch.cat([corners, corners + torch.randint(8, 96, (40, 2))], 1).repeat(
        2, 1
    )  # with ties
    few = torch.cat([boxes[:11], torch.zeros(69, 4)])
    boxes, sizes = torch.stack([few, boxes]), torch.tensor([[256, 256]] * 2)
    at_once = head.matcher(anchors, boxes, sizes)
    assert len(at_once[1].unique()) > 20
    assert torch.equal(head.matcher(anchors, few[None, :11], sizes[:1])[0], at_once[0])
    monkeypatch.setattr(matching, "CPU_TABLE", 1)
    assert torch.equal(head.matcher(anchors, boxes, sizes), at_once)


def test_proposals_find_their_best_box_in_any_group(monkeypatch):
    monkeypatch.setattr(matching, "CPU_TABLE", 1)
    corners = 100 * torch.rand(2, 700, 2)
    proposals, boxes = torch.cat([corners, corners + 20], 2).split([100, 600], 1)
    expected = box_iou(proposals, boxes).max(2)
    torch.testing.assert_close(tuple(matching.best_overlaps(proposals, boxes)), tuple(expected))
