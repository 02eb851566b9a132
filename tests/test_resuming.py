"""A run keeps its work when it is stopped, and is resumed only as the same run."""

import csv
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny_runs import command, contents_of, detections, training, write_image, write_set

from fastheads import models
from fastheads.training import loop, record

NAMES = [f"{number}.png" for number in range(5)]
STORED = Path(__file__).parent / "stored_run"  # written by version 0.1.0


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("data") / "x.json", NAMES)


def two_epochs(labels, out, *more):
    """Of two steps each."""
    return training(labels, out, "--val", labels, "--epochs", 2, "--batch-size", 3, *more)


@pytest.fixture(scope="module")
def whole(labels, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    command(*two_epochs(labels, folder))
    return folder


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def before_call(monkeypatch, owner, name, number, event):
    original, calls = getattr(owner, name), iter(range(1, 99))

    def replacement(*args):
        if next(calls) == number:
            event(*args)
        return original(*args)

    monkeypatch.setattr(owner, name, replacement)


def step_of(folder):
    return torch.load(folder / "last.pt")["training"]["step"]


def assert_resumes_to(whole, folder):
    command("train", "--resume", folder)
    ours, theirs = (torch.load(path / "last.pt") for path in (folder, whole))
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
    rows = (
        [row | {"seconds": 0} for row in saved["training"]["history"]] for saved in (ours, theirs)
    )
    assert next(rows) == next(rows)


@pytest.mark.parametrize(
    ("number", "owner", "name", "call", "step"),
    [
        (signal.SIGINT, loop._Losses, "forward", 3, 3),
        (signal.SIGTERM, loop._Losses, "forward", 4, 4),
        (signal.SIGINT, loop, "detect_in", 1, 2),
    ],
    ids=["in mid-epoch", "in the last step", "while scoring"],
)
def test_a_signal_saves_the_step(
    whole, labels, tmp_path, monkeypatch, capsys, number, owner, name, call, step
):
    before_call(monkeypatch, owner, name, call, lambda *_: os.kill(os.getpid(), number))
    with pytest.raises(SystemExit, match=str(128 + number)):
        command(*two_epochs(labels, tmp_path))
    assert f"fastheads train --resume {tmp_path}" in capsys.readouterr().out
    assert step_of(tmp_path) == step
    assert_resumes_to(whole, tmp_path)


SIGNALS_ITS_GROUP = """
import os, signal, sys
from fastheads import cli
from fastheads.training import loop
forward = loop._Losses.forward
def signalling(*args):
    os.killpg(0, signal.SIGTERM)
    return forward(*args)
loop._Losses.forward = signalling
cli.main(sys.argv[1:])
"""


def test_a_signal_that_also_reaches_the_image_readers(labels, tmp_path):
    words = map(str, two_epochs(labels, tmp_path, "--workers", 2))
    ended = subprocess.run(
        [sys.executable, "-c", SIGNALS_ITS_GROUP, *words], start_new_session=True, timeout=300
    )
    assert ended.returncode == 143 and step_of(tmp_path) == 1


@pytest.mark.parametrize(
    ("owner", "name", "step"), [(loop, "detect_in", 2), (loop.schedule, "epoch_batches", 3)]
)
def test_work_is_saved_when_an_image_goes_bad(
    whole, labels, tmp_path, monkeypatch, owner, name, step
):
    data = shutil.copytree(labels.parent, tmp_path / "data")
    call = 1 if name == "detect_in" else 2
    before_call(monkeypatch, owner, name, call, lambda *_: (data / "3.png").write_text("?"))
    with pytest.raises(SystemExit, match=r"cannot read the image .*3\.png.* --resume"):
        command(*two_epochs(data / "x.json", tmp_path / "run"))
    assert step_of(tmp_path / "run") == step
    shutil.copy(labels.parent / "3.png", data)
    assert_resumes_to(whole, tmp_path / "run")


def test_non_finite_weights_after_the_last_step_fail_the_run(labels, tmp_path, capsys):
    with (
        pytest.raises(SystemExit, match="weights are not finite after step 1"),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(loop.schedule, "rate_factor", lambda *_: float("inf"))
        command(*training(labels, tmp_path, "--batch-size", 5))
    assert "Done" not in capsys.readouterr().out and not list(tmp_path.glob("*.pt"))


def assert_refused(run, message, *words):
    before = contents_of(run)
    with pytest.raises(SystemExit, match=message):
        command("train", "--resume", run, "--epochs", 3, *words)
    assert contents_of(run) == before


def test_a_run_without_its_last_checkpoint_is_left_alone(run):
    (run / "last.pt").unlink()
    assert_refused(run, r"last\.pt is gone.* --weights .*best\.pt")
    shutil.copy(run / "best.pt", run / "last.pt")
    assert_refused(run, "holds only a model.* --weights")


def test_another_batch_or_other_data_is_refused(run, labels, tmp_path):
    assert_refused(run, "the batch was 3 and would now be 4", "--batch-size", 4)
    other = write_set(tmp_path / "other/x.json", NAMES, [[9, 8, 30, 30]])
    assert_refused(run, "the training labels are not", "--train", other)
    assert_refused(run, "the validation labels are not", "--val", other)
    assert_refused(run, "the training images are not", "--images", other.parent)


def test_data_may_move_and_done_names_the_best_model(run, labels, tmp_path, capsys):
    moved = shutil.copytree(labels.parent, tmp_path / "moved")
    write_image(moved / "0.png")  # as when a damaged one is replaced
    command("train", "--resume", run, "--epochs", 3, "--train", moved, "--val", moved)
    assert step_of(run) == 6
    assert f"Done. The best model is {run / 'best.pt'}, with AP" in capsys.readouterr().out


def test_a_second_run_in_one_folder_is_refused(run, monkeypatch):
    refusals = []

    def start_another(*_):
        refusals.append(assert_refused(run, "another run is training in"))

    before_call(monkeypatch, record, "write_options", 1, start_another)
    command("train", "--resume", run, "--epochs", 3)
    assert len(refusals) == 1 and step_of(run) == 6


def test_a_failed_write_is_named_and_keeps_the_earlier_checkpoint(run):
    before, limits = (run / "last.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    script = "import sys; from fastheads import cli; cli.main(sys.argv[1:])"
    ended = subprocess.run(
        [sys.executable, "-c", script, "train", "--resume", run, "--epochs", "3"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1])),
        capture_output=True,
        text=True,
    )
    assert f"cannot write {run / 'last.pt'}: File too large" in ended.stderr
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert (run / "last.pt").read_bytes() == before and not list(run.glob(".*"))


def test_a_stored_run_predicts_as_it_did_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "run"))
    assert models.load("last.pt").backbone.frozen
    images = sorted(Path("shapes/images").glob("val*"))
    command("predict", *images, "--checkpoint", "last.pt", "--out", "found", "--device", "cpu")
    for ours, stored in zip(detections(Path("found")), detections(STORED), strict=True):
        numbers = {key: pytest.approx(stored[key], rel=1e-4, abs=1e-5) for key in ("bbox", "score")}
        assert ours == stored | numbers

    data = "--train", "shapes/train.json", "--val", "shapes/val.json"
    assert_refused(Path(), "the batch was 2 on each device", *data, "--batch-size", 3)
    command("train", "--resume", ".", *data)
    rows = list(csv.DictReader(Path("metrics.csv").read_text().splitlines()))
    # The loss is that of the release's own run, within what another choice of RoIs would change.
    assert len(rows) == 20 and float(rows[-1]["loss"]) == pytest.approx(1.8215, rel=0.03)
    assert step_of(Path()) == 60
