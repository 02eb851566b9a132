"""A timm model as a detector's backbone."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
from timm.models.resnet import Bottleneck
from torch import Tensor, nn

BatchNorm = nn.modules.batchnorm._BatchNorm
CAFFE_MEAN = (122.7717, 115.9465, 102.9801)  # RGB, of 255


class Backbone(nn.Module):
    """Gives a map for each of `strides`.

    With `frozen`, nothing up to stride 4 trains and batch norms keep their statistics; their scales
    and shifts train only with `train_norms`. `caffe` is for weights from Caffe's ResNets, which have
    their strides on 1x1 convolutions and take unscaled pixels.
    """

    body: Any
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        strides: Sequence[int],
        pretrained: bool,
        frozen: bool = True,
        train_norms: bool = True,
        caffe: bool = False,
    ) -> None:
        super().__init__()
        # timm would also take the address of a model; a name from a checkpoint must not fetch one.
        if not timm.is_model(name):
            raise ValueError(f"backbone must be the name of a timm model, got {name!r}")
        if caffe and pretrained:
            raise ValueError("caffe_backbone cannot use timm's pretrained weights")
        self.body = timm.create_model(name, pretrained=pretrained, features_only=True)
        reductions = self.body.feature_info.reduction()
        if not set(strides) <= set(reductions):
            raise ValueError(
                f"{name} has maps at strides {reductions}, but {list(strides)} are needed"
            )
        self.indices = [reductions.index(stride) for stride in strides]
        self.channels = [self.body.feature_info.channels()[index] for index in self.indices]
        self.frozen = frozen
        mean, std = (self.body.pretrained_cfg[key] for key in ("mean", "std"))
        if caffe:
            mean, std = [value / 255 for value in CAFFE_MEAN], [1 / 255] * 3
            for block in filter(lambda module: isinstance(module, Bottleneck), self.body.modules()):
                block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))
        self._freeze(sum(reduction <= 4 for reduction in reductions) if frozen else 0)
        for norm in self._norms() if frozen and not train_norms else ():
            norm.requires_grad_(False)
        self.train()

    def _norms(self) -> list[nn.Module]:
        return [module for module in self.body.modules() if isinstance(module, BatchNorm)]

    def _freeze(self, early_maps: int) -> None:
        """Also whatever no output depends on, which would stall DDP. Autograd's graph tells which."""
        size = (
            self.body.pretrained_cfg["input_size"][1:]
            if self.body.pretrained_cfg.get("fixed_input_size")
            else (64, 64)
        )
        with torch.enable_grad():
            maps = self.body.eval()(self.mean.new_zeros(1, 3, *size))
        trainable = _leaves([maps[index] for index in self.indices]) - _leaves(maps[:early_maps])
        for parameter in self.body.parameters():
            parameter.requires_grad_(parameter in trainable)

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        for norm in self._norms() if self.frozen else ():
            norm.eval()
        return self

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = self.body(pixels)
        if getattr(self.body, "output_fmt", "NCHW") == "NHWC":
            maps = [level.permute(0, 3, 1, 2) for level in maps]
        return [maps[index] for index in self.indices]


def _leaves(outputs: Sequence[Tensor]) -> set[Tensor]:
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
