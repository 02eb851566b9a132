from typing import NamedTuple

Id = int | str  # opaque: whatever the annotation file uses


class Category(NamedTuple):
    """What a label stands for."""

    id: Id
    name: str
