"""The processes of a run, started by Lightning Fabric, torchrun or srun, and how they agree."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed
from lightning.fabric import Fabric

from fastheads.data.images import Survey, survey_all
from fastheads.inputs.errors import InputError
from fastheads.training.launchers import layout
from fastheads.training.options import Options

Value = TypeVar("Value")


def launch(options: Options) -> Fabric:
    gpus = torch.cuda.device_count() if options.accelerator != "cpu" else 0
    if options.accelerator == "cuda" and not gpus:
        raise InputError("accelerator is cuda, but torch finds no GPU")
    devices, nodes, environment = layout(options, gpus)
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
        plugins=environment,
    )
    fabric.launch()
    return fabric


def gather(fabric: Fabric, value: Value) -> list[Value]:
    """Every rank's value."""
    values = [value] * fabric.world_size
    if fabric.world_size > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def on_every_rank(fabric: Fabric, action: Callable[[], Value]) -> list[Value]:
    """Gives every rank all the results, or raises the first error on every rank."""
    outcome: Any
    try:
        outcome = action()
    except (InputError, OSError) as error:
        outcome = InputError(str(error))
    outcomes = gather(fabric, outcome)
    for outcome in outcomes:
        if isinstance(outcome, InputError):
            raise outcome
    return outcomes


def on_rank_zero(fabric: Fabric, action: Callable[[], Value]) -> Value:
    """Gives every rank the action's result, or raises its error on every rank."""
    outcomes: list[Any] = on_every_rank(fabric, lambda: action() if fabric.is_global_zero else None)
    return outcomes[0]


def survey_together(fabric: Fabric, paths: Sequence[Path]) -> list[Survey]:
    """Each rank decodes a share of the images."""
    ranks = fabric.world_size
    shares = on_every_rank(fabric, lambda: survey_all(paths[fabric.global_rank :: ranks]))
    return [shares[index % ranks][index // ranks] for index in range(len(paths))]
