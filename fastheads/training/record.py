"""The files of a run."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import yaml
from matplotlib.figure import Figure

from fastheads.data.images import OWN_MARK
from fastheads.inputs.errors import InputError
from fastheads.inputs.files import remove_partial_files, replacing
from fastheads.training.options import Options

OPTIONS, LAST, BEST, METRICS = "options.yaml", "last.pt", "best.pt", "metrics.csv"
History = list[dict[str, Any]]  # a row of numbers for each finished epoch


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other runs out of the folder. The system frees the lock of a process that dies."""
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another run is training in {folder}") from None
    try:
        remove_partial_files(folder)
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def best_epoch(history: History) -> dict[str, Any] | None:
    """The first with the highest validation AP."""
    scored = [row for row in history if row.get("AP") is not None]
    return max(scored, key=lambda row: row["AP"], default=None)


def write_options(folder: Path, options: Options) -> None:
    with replacing(folder / OPTIONS) as stream:
        yaml.safe_dump(options.as_plain(), stream, encoding="utf-8", sort_keys=False)


def write_metrics(folder: Path, history: History) -> None:
    table = io.StringIO()
    columns = list(dict.fromkeys(key for row in history for key in row))
    writer = csv.DictWriter(table, columns)
    writer.writeheader()
    writer.writerows(history)
    with replacing(folder / METRICS) as stream:
        stream.write(table.getvalue().encode())

    panels = {
        "Training loss": [column for column in columns if "loss" in column],
        "Validation AP": [column for column in columns if column in ("AP", "AP50", "AP75")],
    }
    panels = {title: curves for title, curves in panels.items() if curves}
    figure = Figure(figsize=(5 * len(panels), 3.5), layout="constrained")
    for axes, (title, curves) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for curve in curves:
            axes.plot(
                [row["epoch"] for row in history],
                [row.get(curve) for row in history],
                ".-",
                label=curve,
            )
        axes.set(title=title, xlabel="epoch", ylim=(0, None))
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.legend(fontsize=8)
    with replacing(folder / "metrics.png") as stream:
        figure.savefig(stream, format="png", dpi=110, metadata={"Comment": OWN_MARK})
