"""The progress bar of every pass over images."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(iterable: Any, title: str, **options: Any) -> tqdm:
    seconds = 0.1 if sys.stderr.isatty() else 60  # a log keeps every redraw
    return tqdm(iterable, title, leave=False, mininterval=seconds, maxinterval=60, **options)
