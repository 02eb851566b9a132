"""The options of a model that must suit its data: the size of anchors, and how much it may detect."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from fastheads.data.annotations import Annotations
from fastheads.models.batch import resized_size
from fastheads.models.zoo import STAGES, base_of

BUDGETS = ("test_candidates", "test_proposals", "train_proposals")
FITTED = ("anchor_scale", "max_detections", *BUDGETS)
# The sides of the boxes that a model's anchors learn well, in pixels for each unit of anchor_scale.
# They are those with an IoU of about a half with the finest anchor, or a third with the coarsest.
RPN_REACH = (3, 110)
DENSE_REACH = {"retinanet": (6, 290), "atss": (3, 220)}
SCALES = np.arange(2, 16.5, 0.5)  # smaller anchors would barely overlap their neighbours
# The share of boxes that a scale may miss beyond the best one, and still be preferred as more usual.
SLACK, SLACK_IF_TRAINED = 0.02, 0.2


def box_sides(annotations: Annotations, min_size: int, max_size: int) -> np.ndarray:
    """The root of each box's area, after resizing."""
    resized = resized_size(torch.tensor(annotations.sizes), min_size, max_size).numpy()
    area_factors = (resized / annotations.sizes).prod(1)
    return np.sqrt(annotations.boxes[:, 2:].prod(1) * area_factors[annotations.images])


def anchor_scale(
    model: str, sides: np.ndarray, labels: np.ndarray, usual: float, trained: bool
) -> float:
    """The scale nearest to the usual one that reaches nearly as many boxes as any.

    Each class counts alike, since AP does so. A trained head is worth keeping for a worse fit.
    """
    base = base_of(model)
    low, high = RPN_REACH if base in STAGES else DENSE_REACH[base]
    sides = sides.clip(low * SCALES[0], high * SCALES[-1])  # the nearest scale serves those best
    weights = 1 / np.bincount(labels)[labels]
    scales = sorted([usual, *SCALES.tolist()], key=lambda scale: abs(np.log(scale / usual)))
    reached = np.array(
        [np.average((sides >= low * s) & (sides <= high * s), weights=weights) for s in scales]
    )
    if trained and reached[0] >= reached.max() - SLACK_IF_TRAINED:
        return usual
    return scales[int(np.argmax(reached >= reached.max() - SLACK))]


def fit(
    model: str,
    usual: dict[str, Any],
    fixed: Collection[str],
    splits: Sequence[Annotations],
    trained: bool,
) -> tuple[dict[str, Any], list[str]]:
    """Better values for the `usual` options, except the `fixed` ones, and what to tell the user.

    The first of `splits` is the one to train on.
    """
    fitted, notes = {}, []

    def propose(values: dict[str, Any], why: str) -> None:
        if new := {k: v for k, v in values.items() if k not in fixed and v != usual[k]}:
            fitted.update(new)
            notes.append(f"Fitted {', '.join(f'{k}={v:g}' for k, v in new.items())}: {why}")

    objects = splits[0].keeping(~splits[0].crowd)
    sides = box_sides(objects, usual["min_size"], usual["max_size"])
    if "anchor_scale" in usual:
        scale = anchor_scale(model, sides, objects.labels, usual["anchor_scale"], trained)
        small, large = np.percentile(sides, (5, 95))
        propose(
            {"anchor_scale": scale}, f"most boxes are {small:.0f} to {large:.0f} pixels, resized"
        )
    most = max(int(split.objects_per_image().max()) for split in splits)
    if most > usual["max_detections"] and "max_detections" not in fixed:
        # Room for false detections too, and for the candidates that NMS will remove.
        limit = -(-3 * most // 100) * 50
        budgets = {key: max(usual[key], 3 * limit) for key in BUDGETS if key in usual}
        propose({"max_detections": limit, **budgets}, f"an image has {most} boxes")
    stride = 4 if base_of(model) in STAGES else 8
    if (share := (sides < stride).mean()) > 0.1:
        notes.append(
            f"{share:.0%} of the boxes are under {stride} pixels when resized, the stride of this "
            "model's finest map: raise --min-size and --max-size"
        )
    return fitted, notes
