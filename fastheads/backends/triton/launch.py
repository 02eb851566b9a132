"""Launch configurations. There is no autotuning: each kernel runs with the first of its candidates,
which was the fastest on an H100. `make gpu-tune` times them all.

A launcher shrinks a tile to fit the layer, never to fit the number of rows, so that cannot cause a
compile.
"""

from typing import Any, NamedTuple


class Config(NamedTuple):
    """The tile of a product is `rows` by `columns`, summed `depth` at a time.

    For AFE and CCR, a tile is `rows` steps of `columns` pools.
    """

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int = 1


CANDIDATES = {
    "product": [Config(128, 64, 32, 4, 3), Config(128, 128, 32, 8, 3), Config(64, 64, 32, 4, 3)],
    # A row of 1,024 fits one tile, and in one warp its 2r reductions need no shared memory.
    "afe": [Config(1024, 1, 0, 1), Config(1024, 1, 0, 2), Config(1024, 1, 0, 4)],
    # Few columns, since one image of 1,024 of them has to fill the GPU.
    "ccr": [Config(1024, 4, 0, 4), Config(1024, 2, 0, 4), Config(1024, 8, 0, 8)],
}
chosen = {name: candidates[0] for name, candidates in CANDIDATES.items()}


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def ceil_div(size: int, tile: int) -> int:
    return -(-size // tile)


def launch(kernel: Any, grid: tuple[int, ...], tile: Config, *args: Any) -> None:
    kernel[grid](*args, num_warps=tile.warps, num_stages=tile.stages)
