"""A small model that uses every op, for tests of the PyTorch stack."""

import torch

import cases
from fastheads import nn, ops


class EveryOp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.taconv = nn.TaConv(8, 8)
        self.offsets = torch.nn.Conv2d(8, 2 * 2 * 6, (3, 2), 2, (1, 0))
        self.deform = nn.DeformConv2d(8, 8, (3, 2), 2, (1, 0), groups=2, bias=False)
        self.egca, self.sr = nn.EGCA((16, 32)), nn.RoIAlignSR(8, 4, (16, 32), bias=True)
        self.pyramid = nn.PyramidRoIAlign((16, 32), (2, 3), 2, aligned=False)
        self.afe, self.ccr, self.plain_ccr = nn.AFE(4), nn.CCR(4), nn.CCR(3, 5, bias=False)
        torch.nn.init.normal_(self.taconv.conv_offset.weight, std=0.1)

    def forward(self, maps, rois, counts):
        fine, other = self.taconv(maps)
        features = [fine, self.deform(other, self.offsets(maps))]
        rows = self.sr(features, rois, gate=self.egca(features)).flatten(1)
        rows = self.plain_ccr(self.ccr(self.afe(rows), counts))
        return rows, self.pyramid(features, rois), ops.roi_align(maps, rois, 2, 1 / 16)


def inputs(size=(20, 24), counts=(4, 5)):
    rois = cases.random_rois(sum(counts), 1, 16 * size[0], 16 * size[1])
    counts = torch.tensor(counts)
    rois[:, 0] = torch.arange(len(counts)).repeat_interleave(counts)
    return torch.randn(len(counts), 8, *size), rois, counts


def dynamic_shapes():
    dynamic = torch.export.Dim.DYNAMIC
    return {0: dynamic, 2: dynamic, 3: dynamic}, {0: dynamic}, {0: dynamic}


def gradients(model, arguments, forward=None):
    loss = sum(
        output.square().mean() for output in (model if forward is None else forward)(*arguments)
    )
    return torch.autograd.grad(loss, list(model.parameters()))
