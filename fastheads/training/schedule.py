"""The optimiser, its rate at each step, and the order of the images."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from fastheads.data.dataset import Request
from fastheads.models.zoo import STAGES, base_of

WARMUP_STEPS, WARMUP_START = 500, 0.001
DROPS = (8 / 12, 11 / 12)  # the shares of the run after which the rate falls tenfold
FCOS_GRADIENT_NORM = 35.0
ADAMW_RATE = 2e-4


def default_rate(model_name: str, total_batch: int, optimizer: str = "sgd") -> float:
    if optimizer == "adamw":
        return ADAMW_RATE
    return (0.02 if base_of(model_name) in STAGES else 0.01) * total_batch / 16


def rate_factor(step: int, total_steps: int) -> float:
    """A short run warms up for a tenth of its steps."""
    warmup = min(WARMUP_STEPS, total_steps // 10)
    rising = WARMUP_START + (1 - WARMUP_START) * step / warmup if step < warmup else 1.0
    return rising * 0.1 ** sum(step >= round(share * total_steps) for share in DROPS)


def make_optimizer(model: nn.Module, model_name: str, kind: str) -> torch.optim.Optimizer:
    """Each group's `share` multiplies the rate. FCOS doubles it for biases, and does not decay them.

    The model must be on its device.
    """
    special: Iterable[nn.Module] = model.modules() if base_of(model_name) == "fcos" else ()
    norms = (nn.GroupNorm, nn.BatchNorm2d, nn.LayerNorm)
    biases = {getattr(module, "bias", None) for module in special if not isinstance(module, norms)}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p not in biases], "share": 1, "weight_decay": 1e-4},
        {"params": [p for p in trained if p in biases], "share": 2, "weight_decay": 0},
    ]
    groups = [group for group in groups if group["params"]]
    if kind == "adamw":
        return torch.optim.AdamW(groups, lr=0, fused=True)
    optimizer = torch.optim.SGD(groups, lr=0, momentum=0.9, fused=True)
    # Fused SGD would leave these uninitialised if a float16 overflow skipped its first step.
    for parameter in trained:
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def restore_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """It stays fused whatever the saved one was, and keeps any state that the saved one lacks."""
    groups = [group | {"fused": True} for group in saved["param_groups"]]
    state = optimizer.state_dict()["state"] | saved["state"]
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def epoch_batches(
    sizes: np.ndarray, total_batch: int, seed: int, epoch: int, flip: bool
) -> list[list[Request]]:
    """Landscape and portrait images go apart, to need less padding. Repeats fill the last batch."""
    rng = np.random.default_rng([seed, epoch])
    order = rng.permutation(len(sizes))
    order = order[(sizes[order, 0] < sizes[order, 1]).argsort(kind="stable")]
    batches = rng.permutation(np.resize(order, (-(-len(order) // total_batch), total_batch)))
    mirrored = (rng.random(batches.shape) < 0.5) & flip
    return [
        list(zip(*rows, strict=True))
        for rows in zip(batches.tolist(), mirrored.tolist(), strict=True)
    ]
