"""AFE and CCR."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastheads import ops
from fastheads.nn.parameters import reset_like_conv


class _GatedPointwise(nn.Module):
    """`expansion` is the paper's r. `eca_kernel_size=None` drops the gate."""

    def __init__(
        self, expansion: int = 16, eca_kernel_size: int | None = 3, bias: bool = True
    ) -> None:
        super().__init__()
        if expansion < 1:
            raise ValueError(f"expansion must be positive, got {expansion}")
        if eca_kernel_size is not None and (eca_kernel_size < 1 or eca_kernel_size % 2 == 0):
            raise ValueError(f"eca_kernel_size must be odd or None, got {eca_kernel_size}")
        self.w1 = nn.Parameter(torch.empty(expansion))
        self.b1 = nn.Parameter(torch.empty(expansion)) if bias else None
        self.eca = None if eca_kernel_size is None else nn.Parameter(torch.empty(eca_kernel_size))
        self.w2 = nn.Parameter(torch.empty(expansion))
        self.b2 = nn.Parameter(torch.empty(1)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_like_conv(1, self.w1, self.b1)
        reset_like_conv(len(self.w2), self.w2, self.b2)
        if self.eca is not None:
            reset_like_conv(len(self.eca), self.eca)

    def extra_repr(self) -> str:
        eca = None if self.eca is None else len(self.eca)
        return f"expansion={len(self.w1)}, eca_kernel_size={eca}, bias={self.b1 is not None}"


class AFE(_GatedPointwise):
    """`ops.afe`: enhances each RoI's `[N, d]` features from their own statistics."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.afe(x, self.w1, self.b1, self.eca, self.w2, self.b2)


class CCR(_GatedPointwise):
    """`ops.ccr`: enhances `[N, d]` features from their statistics over each image's RoIs."""

    def forward(self, x: Tensor, counts: Sequence[int] | Tensor | None = None) -> Tensor:
        return ops.ccr(x, self.w1, self.b1, self.eca, self.w2, self.b2, counts=counts)
