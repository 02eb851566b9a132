"""Where AFE and CCR go in a CODH head, and the paper's convolutional variants of them."""

import math
import re
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastheads.nn.gated_pointwise import AFE, CCR

Counts = Sequence[int] | Tensor | None


class ConvBlock(nn.Module):
    """AFE or CCR with 3x3 kernels, or with a depthwise 3x3 between its 1x1 ones, in plain PyTorch.

    Each pool is laid out as a square image, whose last cells are zero if it does not fill one.
    """

    def __init__(
        self,
        across_rois: bool,
        inverted: bool,
        expansion: int,
        eca_kernel_size: int | None,
        bias: bool,
    ) -> None:
        super().__init__()
        self.across_rois = across_rois
        kernel = 1 if inverted else 3
        layers = [nn.Conv2d(1, expansion, kernel, padding="same", bias=bias), nn.ReLU()]
        if inverted:
            depthwise = nn.Conv2d(expansion, expansion, 3, padding=1, groups=expansion, bias=bias)
            layers += [depthwise, nn.ReLU()]
        self.expand = nn.Sequential(*layers)
        self.eca = (
            nn.Conv1d(1, 1, eca_kernel_size, padding="same", bias=False)
            if eca_kernel_size
            else None
        )
        self.squeeze = nn.Conv2d(expansion, 1, kernel, padding="same", bias=bias)

    def forward(self, x: Tensor, counts: Counts = None) -> Tensor:
        if not self.across_rois:
            return self._enhance(x)
        if counts is None:
            return self._enhance(x.T).T
        return self._enhance_each_image(x, torch.as_tensor(counts).to(x.device))

    def _enhance(self, pools: Tensor) -> Tensor:
        length = pools.shape[1]
        side = _side_of_square(length)
        hidden = self.expand(F.pad(pools, (0, side * side - length)).reshape(-1, 1, side, side))
        means = hidden.flatten(2)[..., :length].sum(2) / max(length, 1)
        return pools + self._squeeze(hidden, means).flatten(1)[:, :length]

    def _enhance_each_image(self, x: Tensor, counts: Tensor) -> Tensor:
        """Each image's square lies in the corner of one that is large enough for any of them."""
        (rows, width), images = x.shape, len(counts)
        # Eager code waits for the counts, since the bound that a graph must use is far larger.
        side = _side_of_square(rows if torch.compiler.is_compiling() else int(counts.max()))
        steps = torch.arange(side, device=x.device)
        within = steps * steps < counts[:, None]
        in_square = (within[:, :, None] & within[:, None])[:, None, None]

        places, ends = torch.arange(rows, device=x.device), counts.cumsum(0)
        image = (places[:, None] >= ends).sum(1)
        ranks, own_side = places - (ends - counts)[image], within.sum(1)[image]
        cells = (image * side + ranks // own_side) * side + ranks % own_side

        def lay_out(values: Tensor) -> Tensor:
            spread = values.new_zeros(images * side * side, values.shape[1])
            spread = spread.index_put((cells,), values).view(images, side, side, -1)
            return spread.permute(0, 3, 1, 2)[:, :, None]

        hidden = lay_out(x)
        for convolution in list(self.expand)[::2]:  # each has a ReLU after it
            hidden = convolution(hidden.flatten(0, 1)).relu().unflatten(0, (images, width))
            hidden = hidden.where(in_square, 0)
        sums = (hidden * lay_out(torch.ones_like(x[:, :1]))).sum((3, 4))
        means = sums / counts.clamp(min=1)[:, None, None]
        squeezed = self._squeeze(hidden.flatten(0, 1), means.flatten(0, 1))
        return x + squeezed.reshape(images, width, -1).mT.flatten(0, 1)[cells]

    def _squeeze(self, hidden: Tensor, means: Tensor) -> Tensor:
        if self.eca is not None:
            hidden = hidden * self.eca(means[:, None]).sigmoid().mT[..., None]
        return self.squeeze(hidden)


def _side_of_square(cells: int) -> int:
    return max(1, math.ceil(math.sqrt(cells)))


class Step(nn.ModuleList):
    """Blocks side by side. Their outputs are summed, unless each serves one task."""

    def __init__(self, blocks: Sequence[nn.Module], tasks: Sequence[str]) -> None:
        super().__init__(blocks)
        self.tasks = list(tasks)

    def forward(self, x: Tensor, counts: Counts) -> tuple[Tensor, Tensor]:
        outputs = [block(x) if isinstance(block, AFE) else block(x, counts) for block in self]
        if not any(self.tasks):
            total = sum(outputs[1:], outputs[0])
            return total, total
        by_task = dict(zip(self.tasks, outputs, strict=True))
        return by_task.get("cls", x), by_task.get("reg", x)


def block_maker(
    kind: str, expansion: int, eca_kernel_size: int | None, bias: bool
) -> Callable[[str], nn.Module]:
    if kind == "pointwise":
        return lambda name: {"AFE": AFE, "CCR": CCR}[name](expansion, eca_kernel_size, bias)
    if kind in ("conv3x3", "inverted"):
        return lambda name: ConvBlock(
            name == "CCR", kind == "inverted", expansion, eca_kernel_size, bias
        )
    raise ValueError(f"block must be pointwise, conv3x3 or inverted, got {kind!r}")


_BLOCK = "(?:AFE|CCR)"
_STEP = rf"(?:{_BLOCK}(?:X[1-9])?|\{{{_BLOCK}(?:,{_BLOCK})+\}})"
_SPLIT = rf"\{{(?:{_BLOCK}_CLS,{_BLOCK}_REG|{_BLOCK}_REG,{_BLOCK}_CLS)\}}"
_PLACEMENT = re.compile(rf"(?:{_STEP}-)*FC2(?:-{_STEP})*(?:-{_SPLIT})?")


def build_steps(
    placement: str, enabled: Sequence[str], make: Callable[[str], nn.Module]
) -> tuple[nn.ModuleList, nn.ModuleList]:
    """The steps before and after FC2, from the notation of the paper's Table 6."""
    text = placement.upper().replace(" ", "").replace("\N{MULTIPLICATION SIGN}", "X")
    if not _PLACEMENT.fullmatch(text):
        raise ValueError(
            "placement must be like AFE-FC2-CCR, AFEx2-FC2, FC2-{AFE,CCR} or "
            f"FC2-{{AFE_cls,CCR_reg}}, got {placement!r}"
        )
    sides = nn.ModuleList(), nn.ModuleList()
    for steps, side in zip(sides, text.split("FC2"), strict=True):
        for step in filter(None, side.split("-")):
            names, _, repeats = step.partition("X")
            blocks = [(name[:3], name[4:].lower()) for name in names.strip("{}").split(",")]
            blocks = [(name, task) for name, task in blocks if name in enabled]
            for _ in range(int(repeats or 1) if blocks else 0):
                steps.append(Step([make(name) for name, _ in blocks], [task for _, task in blocks]))
    return sides
