"""Choosing the positives and negatives that a loss is taken over, for a whole batch at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastheads.models.matching import NEGATIVE
from fastheads.models.padding import at_most, top

IOU_BINS = 3


def random_keys(like: Tensor) -> Tensor:
    """In [0, 1). The candidates with the lowest keys are taken."""
    return torch.rand(like.shape, device=like.device)


class Samples(NamedTuple):
    """`[B, K]` slots, positives first. Only those marked `used` hold a sample."""

    indices: Tensor
    used: Tensor
    positive: Tensor


class Sampler(NamedTuple):
    """`balanced` is Libra R-CNN's: positives spread over the boxes, and negatives over IoU bins."""

    count: int  # type: ignore[assignment]
    positive_fraction: float
    negatives_per_positive: int | None = None
    balanced: bool = False

    def __call__(self, matches: Tensor, ious: Tensor | None = None) -> Samples:
        is_positive, is_negative = matches >= 0, matches == NEGATIVE
        most_positives = int(self.count * self.positive_fraction)
        keys = random_keys(matches)
        if self.balanced:
            ranks = _ranks_in_groups(matches, keys)
            boxes = (is_positive & (ranks == 0)).sum(1, keepdim=True).clamp(min=1)
            # A second draw, or the boxes with the most candidates would have the lowest keys.
            keys = random_keys(matches) + torch.where(
                ranks > (most_positives / boxes).round(), 1, 0
            )
        positives, has_positive = _lowest(keys, is_positive, most_positives)

        found = has_positive.sum(1, keepdim=True)
        wanted = self.count - found
        if self.negatives_per_positive is not None:
            wanted = wanted.minimum(self.negatives_per_positive * found.clamp(min=1))
        if self.balanced:
            assert ious is not None
            overlaps = is_negative & (ious > 0)
            ranks = _ranks_in_groups(
                torch.where(overlaps, (ious * IOU_BINS).long(), -1), random_keys(matches)
            )
            # Each bin's share comes first, then other overlapping boxes, then pure background.
            turn = torch.where(overlaps, torch.where(ranks < wanted // IOU_BINS, 0, 1), 2)
            keys = random_keys(matches) + turn
        negatives, has_negative = _lowest(keys, is_negative, self.count)
        slots = torch.arange(at_most(self.count, matches.shape[1]), device=matches.device)
        positive = slots < found
        sources = torch.where(positive, slots, slots - found + positives.shape[1])
        return Samples(
            torch.cat([positives, negatives], 1).gather(1, sources),
            slots < found + wanted.minimum(has_negative.sum(1, keepdim=True)),
            positive,
        )


def _lowest(keys: Tensor, eligible: Tensor, count: int) -> tuple[Tensor, Tensor]:
    values, indices = top(torch.where(eligible, -keys, -torch.inf), at_most(count, keys.shape[1]))
    return indices, values > -torch.inf


def _ranks_in_groups(groups: Tensor, keys: Tensor) -> Tensor:
    """How many members of each candidate's group have lower keys."""
    order = (groups + keys.double()).argsort(1)
    ordered = groups.gather(1, order)
    places = torch.arange(groups.shape[1], device=groups.device)
    return torch.empty_like(order).scatter_(1, order, places - torch.searchsorted(ordered, ordered))
