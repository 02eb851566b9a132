"""A timm model as a detector's backbone."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.models.resnet import Bottleneck
from torch import Tensor, nn

from fastheads.models.batch import Size, padded

BatchNorm = nn.modules.batchnorm._BatchNorm
CAFFE_MEAN = (122.7717, 115.9465, 102.9801)  # RGB, of 255
SMALL_IMAGE = (64, 96)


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
        max_size: int,
        frozen: bool = True,
        train_norms: bool = True,
        caffe: bool = False,
    ) -> None:
        super().__init__()
        # timm would also take the address of a model; a name from a checkpoint must not fetch one.
        if not timm.is_model(name):
            raise ValueError(f"backbone must be the name of a timm model, got {name!r}")
        try:
            timm.get_pretrained_cfg(name)
        except RuntimeError:
            known = timm.list_pretrained(name.partition(".")[0] + ".*")
            raise ValueError(
                f"timm has no backbone {name!r}; of that kind it has {', '.join(known) or 'no weights'}"
            ) from None
        if caffe and pretrained:
            raise ValueError("caffe_backbone cannot use timm's pretrained weights")
        any_size: Any = {"strict_img_size": False} if name.startswith("swin") else {}
        self.body = timm.create_model(name, pretrained=pretrained, features_only=True, **any_size)
        reductions = self.body.feature_info.reduction()
        if not set(strides) <= set(reductions):
            raise ValueError(
                f"{name} has maps at strides {reductions}, but {list(strides)} are needed"
            )
        self.indices = [reductions.index(stride) for stride in strides]
        self.channels = [self.body.feature_info.channels()[index] for index in self.indices]
        self.frozen, self.strides = frozen, strides
        mean, std = (self.body.pretrained_cfg[key] for key in ("mean", "std"))
        if caffe:
            mean, std = [value / 255 for value in CAFFE_MEAN], [1 / 255] * 3
            for block in filter(lambda module: isinstance(module, Bottleneck), self.body.modules()):
                block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))
        self.tile, maps = self._probe(name, max_size)
        self._freeze(maps, sum(reduction <= 4 for reduction in reductions) if frozen else 0)
        if frozen and not train_norms:
            for norm in self._norms():
                norm.requires_grad_(False)
        self.train()

    def _norms(self) -> list[nn.Module]:
        return [module for module in self.body.modules() if isinstance(module, BatchNorm)]

    def _probe(self, name: str, max_size: int) -> tuple[int | None, list[Tensor]]:
        """The side to whose multiples images must be padded, if any, and the maps of a blank one."""
        config = self.body.pretrained_cfg
        side = config["input_size"][-1]
        trials: list[tuple[int | None, list[Size]]] = [(None, [SMALL_IMAGE])]
        if config.get("fixed_input_size"):  # many that say so take other sizes, and some only a few
            thin = padded(1), padded(max_size)
            trials = [
                (None, [thin, thin[::-1], SMALL_IMAGE]),
                (side, [(side, side if max_size <= side else 2 * side)]),
            ]
        for tile, sizes in trials:
            try:
                with torch.enable_grad():
                    maps = [self.body.eval()(self.mean.new_zeros(1, 3, *size)) for size in sizes]
                return tile, maps[-1]
            except (AssertionError, IndexError, RuntimeError, ValueError) as error:
                failure = error
        why = (
            f"it takes no image over {side}x{side}, and max_size is {max_size}"
            if config.get("fixed_input_size")
            else "it does not take images of every size"
        )
        raise ValueError(f"the backbone {name} is not supported: {why}") from failure

    def _freeze(self, maps: list[Tensor], early_maps: int) -> None:
        """Also whatever no output depends on, which would stall DDP. Autograd's graph tells which."""
        trainable = _leaves([maps[index] for index in self.indices]) - _leaves(maps[:early_maps])
        for parameter in self.body.parameters():
            parameter.requires_grad_(parameter in trainable)

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        if self.frozen:
            for norm in self._norms():
                norm.eval()
        return self

    def forward(self, pixels: Tensor) -> list[Tensor]:
        height, width = pixels.shape[2:]
        if self.tile:
            pixels = F.pad(pixels, (0, -width % self.tile, 0, -height % self.tile))
        maps = self.body(pixels)
        if getattr(self.body, "output_fmt", "NCHW") == "NHWC":
            maps = [level.permute(0, 3, 1, 2) for level in maps]
        maps = [maps[index] for index in self.indices]
        if not self.tile:
            return maps
        return [
            level[..., : height // stride, : width // stride]
            for level, stride in zip(maps, self.strides, strict=True)
        ]


def _leaves(outputs: Sequence[Tensor]) -> set[Tensor]:
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
