"""What a resumed run starts from, and what must not have changed since."""

import hashlib
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from fastheads.data.dataset import DetectionSet
from fastheads.inputs.errors import InputError
from fastheads.models import checkpoint
from fastheads.training import record
from fastheads.training.options import Options, read_file
from fastheads.training.setup import Splits

SAMPLED_IMAGES = 32
Identity = dict[str, Any]


def read_last(folder: Path) -> checkpoint.Checkpoint | None:
    """None for a run that stopped before it had anything to save."""
    last, best = folder / record.LAST, folder / record.BEST
    if last.exists():
        saved = checkpoint.read(last)
        if "training" not in saved:
            raise InputError(
                f"{last} holds only a model, as {record.BEST} does, and not a run's step and "
                f"optimizer. --weights {last} starts a new run from it"
            )
        return saved
    if any(folder.glob("*.pt")) or (folder / record.METRICS).exists():
        raise InputError(
            f"{last} is gone, so the run cannot be resumed. "
            f"--weights {best if best.exists() else 'CHECKPOINT'} starts a new run from a model"
        )
    return None


def identity(splits: Splits, total_batch: int) -> Identity:
    """Paths are no part of it, since data may move."""
    return {
        "total_batch": total_batch,
        "train": _fingerprint(splits.train),
        "val": _fingerprint(splits.val) if splits.val else None,
    }


def _fingerprint(dataset: DetectionSet) -> dict[str, Any]:
    annotations, digest = dataset.annotations, hashlib.sha256()
    digest.update(repr([category.name for category in annotations.categories]).encode())
    for name in ("sizes", "images", "labels", "boxes", "crowd"):
        digest.update(np.rint(100 * getattr(annotations, name)).astype("<i8").tobytes())
    sample = dataset.paths[:: -(-len(dataset) // SAMPLED_IMAGES)]
    return {"labels": digest.hexdigest(), "images": [zlib.crc32(p.read_bytes()) for p in sample]}


def check_unchanged(state: dict[str, Any], now: Identity, epoch_steps: int, folder: Path) -> None:
    """`state` is the checkpoint's `training`."""

    def refuse(what: str) -> None:
        raise InputError(
            f"a resumed run must keep its data and its total batch size, but {what}. "
            f"--weights {folder / record.LAST} starts a new run from its model"
        )

    total_batch = now["total_batch"]
    if before := state.get("identity"):
        if before["total_batch"] != total_batch:
            refuse(f"the batch was {before['total_batch']} and would now be {total_batch}")
        for split, title in (("train", "training"), ("val", "validation")):
            old, new = before[split], now[split]
            if old and (not new or old["labels"] != new["labels"]):
                refuse(f"the {title} labels are not those that it began with")
            # A few may differ, so that a damaged file can be replaced.
            if old and np.not_equal(old["images"], new["images"]).mean() > 0.5:
                refuse(f"the {title} images are not those that it began with")
    elif total_batch % (each := Options.of(read_file(folder / record.OPTIONS)).batch_size):
        refuse(f"the batch was {each} on each device and would now be {total_batch} in all")
    if state["epoch_steps"] != epoch_steps:
        refuse(f"an epoch had {state['epoch_steps']} steps and would now have {epoch_steps}")
