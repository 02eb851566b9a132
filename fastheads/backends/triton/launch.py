"""Launch configurations. There is no autotuning: each kernel runs with the first of its candidates.

`make gpu-tune` times them all. A launcher shrinks a tile to fit the channels, never to fit the image
size or the number of RoIs, so those two cannot cause a compile.
"""

from typing import Any, NamedTuple

import torch

from fastheads.backends import gpu
from fastheads.calls import Call


class Config(NamedTuple):
    """The tile of a product is `rows` by `columns`, summed `depth` at a time, for 2-byte values.

    For AFE and CCR, a tile is `rows` steps of `columns` pools.
    """

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int = 1

    def sampling(self, values: int, dtype: torch.dtype) -> "Config":
        """With few enough warps for each thread to load 16 bytes of a tile of `values` features."""
        return self._replace(warps=min(self.warps, max(1, values * dtype.itemsize // 512)))


CANDIDATES = {
    # Columns are output channels. All 256 in one tile means that each sample is taken once.
    "deform_forward": [
        Config(64, 256, 32, 8, 2),
        Config(64, 256, 64, 8, 1),
        Config(128, 128, 32, 8, 2),
        Config(64, 128, 32, 4, 2),
    ],
    # Columns are input channels, and the depth is output channels.
    "deform_data_grads": [
        Config(64, 32, 64, 8, 2),
        Config(64, 64, 64, 8, 2),
        Config(32, 64, 64, 8, 2),
    ],
    # Rows are output channels, columns are input channels, and the depth is positions.
    "deform_weight_grad": [
        Config(256, 64, 32, 8, 2),
        Config(256, 32, 64, 8, 2),
        Config(128, 64, 32, 4, 2),
    ],
    # Rows are the bins of whole RoIs.
    "roi_sr_forward": [Config(128, 256, 32, 8), Config(128, 256, 64, 8), Config(128, 128, 32, 4)],
    # Rows are the bins of one RoI, columns are input channels, and the depth is output channels.
    "roi_sr_backward": [
        Config(64, 32, 64, 8, 2),
        Config(64, 64, 64, 8, 2),
        Config(64, 32, 64, 4, 2),
    ],
    # A row of 1,024 fits one tile. Few warps keep its 2r reductions cheap.
    "afe": [Config(1024, 1, 0, 2), Config(1024, 1, 0, 4), Config(512, 1, 0, 1)],
    # Narrow strips, since one image of 1,024 columns has to fill the GPU.
    "ccr": [Config(512, 8, 0, 8), Config(256, 8, 0, 4), Config(256, 16, 0, 8)],
}
chosen = {name: candidates[0] for name, candidates in CANDIDATES.items()}


def config(name: str, dtype: torch.dtype) -> Config:
    """float32 operands take twice the shared memory, so they get half the depth."""
    tile = chosen[name]
    return tile._replace(depth=max(tile.depth // 2, 16)) if dtype == torch.float32 else tile


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def fit(most: int, size: int) -> int:
    """A side of a product's tile for `size` values: `tl.dot` needs at least 16."""
    return max(16, min(most, power_of_two(size)))


def ceil_div(size: int, tile: int) -> int:
    return -(-size // tile)


def precision(call: Call) -> str:
    """Where TF32 is not allowed, three TF32 products give float32's accuracy."""
    return "tf32x3" if call.lead.dtype == torch.float32 and not gpu.allows_tf32(call) else "tf32"


def launch(kernel: Any, grid: tuple[int, ...], tile: Config, *args: Any, **constants: Any) -> None:
    kernel[grid](*args, **constants, num_warps=tile.warps, num_stages=tile.stages)
