"""A detector's core under `torch.compile`, with as few graphs as its inputs allow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fastheads.models.batch import Batch, Truth
from fastheads.models.boxes import PaddedDetections
from fastheads.models.losses import Losses

# A CUDA graph is recorded for each number of rows, so the truth is padded to a power of two.
LEAST_ROWS = 16
# All detectors share one function, and so torch's limit of eight graphs. This is its overall limit.
MOST_GRAPHS = 256


class CompiledCore:
    """The number of boxes is always symbolic. In training, each canvas has a graph of its own.

    A prediction cannot be padded without changing it, and a set of photographs needs dozens of
    canvases. So the first has a graph of its own, and the others share one with symbolic sizes.
    """

    def __init__(self, core: Callable[..., Any], options: dict[str, Any]) -> None:
        usual: dict[str, Any] = {"fullgraph": True, "dynamic": False}
        self.core = torch.compile(core, **usual | options)
        self.first_shape: torch.Size | None = None

    def __call__(
        self, model: nn.Module, batch: Batch, truth: Truth | None
    ) -> Losses | PaddedDetections:
        if truth is None:
            self.first_shape = self.first_shape or batch.pixels.shape
            symbolic = [] if batch.pixels.shape == self.first_shape else ["pixels"]
            return self._run(symbolic, model, batch.pixels, batch.sizes)
        rows = max(LEAST_ROWS, 1 << (truth.labels.shape[1] - 1).bit_length())
        arguments = model, batch.pixels, batch.sizes, *truth.with_rows(rows)
        losses = self._run(["truth_boxes", "truth_labels"], *arguments)
        # The next replay of a CUDA graph overwrites its outputs.
        return {name: loss.clone() for name, loss in losses.items()}

    def _run(self, symbolic: list[str], *arguments: Any) -> Any:
        """`symbolic` names the parameters of the core whose sizes may change."""
        sources = ",".join(f"L['{name}']" for name in symbolic)
        config: Any = torch.compiler.config
        with config.patch(dynamic_sources=sources, recompile_limit=MOST_GRAPHS):
            return self.core(*arguments)
