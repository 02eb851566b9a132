"""The processes of a run, started by Lightning Fabric or by torchrun."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed
from lightning.fabric import Fabric

from fastheads.errors import InputError
from fastheads.training.options import Options

Value = TypeVar("Value")


def launch(options: Options) -> Fabric:
    gpus = torch.cuda.device_count() if options.accelerator != "cpu" else 0
    if options.accelerator == "cuda" and not gpus:
        raise InputError("accelerator is cuda, but torch finds no GPU")
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 0))  # set by torchrun
    devices = options.devices or per_node or gpus or 1
    nodes = options.nodes or (int(os.environ["WORLD_SIZE"]) // per_node if per_node else 1)
    if devices > gpus > 0:
        raise InputError(f"devices is {devices}, but torch finds {gpus} GPUs")
    precision: Any = options.precision
    if precision == "auto":
        native_bfloat16 = gpus and torch.cuda.get_device_capability()[0] >= 8
        precision = "bf16-mixed" if native_bfloat16 else "16-mixed" if gpus else "32"
    fabric = Fabric(
        accelerator="cuda" if gpus else "cpu",
        strategy="ddp" if devices * nodes > 1 else "auto",
        devices=devices,
        num_nodes=nodes,
        precision=precision,
    )
    fabric.launch()
    return fabric


def gather(fabric: Fabric, value: Value) -> list[Value]:
    """Every rank's value."""
    values = [value] * fabric.world_size
    if fabric.world_size > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def on_rank_zero(fabric: Fabric, action: Callable[[], Value]) -> Value:
    """Gives every rank the action's result, or raises its error on every rank."""
    outcome: Any = None
    if fabric.is_global_zero:
        try:
            outcome = action()
        except (InputError, OSError) as error:
            outcome = InputError(str(error))
    outcome = fabric.broadcast(outcome)
    if isinstance(outcome, InputError):
        raise outcome
    return outcome
