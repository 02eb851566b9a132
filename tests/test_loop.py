"""The loop as it runs on a GPU: it reads its losses late, compiles, and keeps its workers."""

import itertools
import os
import signal

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from tiny_runs import command, detections, training, write_set

from fastheads.data.dataset import DetectionSet
from fastheads.models.detectors import Detector
from fastheads.training import loop, schedule, tally


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    names = [f"{number}.png" for number in range(7)]
    return write_set(tmp_path_factory.mktemp("data") / "x.json", names)


@pytest.fixture
def late_reads(monkeypatch):
    monkeypatch.setitem(loop.STEPS_PER_READ, "cpu", 3)


def at_step(monkeypatch, number, change):
    """`change` takes that step's batch and losses, and may give other losses."""
    forward, steps = loop._Losses.forward, itertools.count(1)

    def replacement(self, batch):
        losses = forward(self, batch)
        return (change(batch, losses) if next(steps) == number else None) or losses

    monkeypatch.setattr(loop._Losses, "forward", replacement)


def assert_same_run(*folders):
    ours, theirs = (torch.load(folder / "last.pt") for folder in folders)
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
    histories = (
        [row | {"seconds": 0} for row in run["training"]["history"]] for run in (ours, theirs)
    )
    assert next(histories) == next(histories)


def interrupt_and_resume(monkeypatch, words, folder):
    at_step(monkeypatch, 2, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        command(*words)
    assert torch.load(folder / "last.pt")["training"]["step"] == 2
    command("train", "--resume", folder)


def test_late_reads_change_nothing(labels, tmp_path, monkeypatch):
    command(*training(labels, tmp_path / "prompt", "--batch-size", 1))
    monkeypatch.setitem(loop.STEPS_PER_READ, "cpu", 3)
    read, lengths = tally.Tally.read, []
    monkeypatch.setattr(tally.Tally, "read", lambda self: lengths.append(len(self)) or read(self))
    words = training(labels, tmp_path / "late", "--batch-size", 1)
    interrupt_and_resume(monkeypatch, words, tmp_path / "late")
    assert lengths == [2, 3, 2]
    assert_same_run(tmp_path / "prompt", tmp_path / "late")


@pytest.mark.parametrize("poison", [lambda loss: loss * torch.nan, lambda loss: loss + torch.inf])
def test_a_loss_read_late_still_names_its_image_and_is_never_saved(
    labels, tmp_path, monkeypatch, late_reads, poison
):
    """The second kind leaves the weights finite."""
    culprits = []

    def spoil(batch, losses):
        culprits.append(batch.samples[0].index)
        return {name: poison(loss) for name, loss in losses.items()}

    at_step(monkeypatch, 5, spoil)
    with pytest.raises(SystemExit) as stopped:
        command(*training(labels, tmp_path, "--batch-size", 1, "--checkpoint-minutes", 0))
    assert f"not finite at step 5, on {labels.parent / str(culprits[0])}.png. " in str(
        stopped.value
    )
    assert torch.load(tmp_path / "last.pt")["training"]["step"] == 3


def test_workers_last_the_whole_run(labels, tmp_path, monkeypatch):
    read = DetectionSet.__getitem__

    def noting(self, request):
        (tmp_path / f"{os.getpid()}.reader").touch()
        return read(self, request)

    monkeypatch.setattr(DetectionSet, "__getitem__", noting)
    more = "--epochs", 2, "--val", labels
    command(*training(labels, tmp_path / "workers", *more, "--workers", 1))
    assert len(list(tmp_path.glob("*.reader"))) == 2  # one for each split
    command(*training(labels, tmp_path / "none", *more))
    assert_same_run(tmp_path / "workers", tmp_path / "none")


def test_an_overflow_in_the_first_step_leaves_the_momentum_at_zero():
    model, scaler = torch.nn.Linear(64, 64), torch.amp.GradScaler("cpu")
    optimizer = schedule.make_optimizer(model, "retinanet", "sgd")
    scaler.scale(model(torch.full((64,), torch.inf)).sum()).backward()
    scaler.step(optimizer)
    assert not any(optimizer.state[p]["momentum_buffer"].any() for p in model.parameters())


def test_scaled_gradients_are_unscaled_before_they_are_clipped(labels, tmp_path, monkeypatch):
    clip, norms = torch.nn.utils.clip_grad_norm_, []
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *args: norms.append(clip(*args)))
    command(*training(labels, tmp_path / "plain", "--batch-size", 7, model="fcos"))
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=16))
    monkeypatch.setattr(loop.cluster, "launch", lambda _: Fabric(accelerator="cpu", plugins=scaled))
    command(*training(labels, tmp_path / "scaled", "--batch-size", 7, model="fcos"))
    assert norms[1].item() == pytest.approx(norms[0].item(), rel=0.2)


def test_a_run_saved_with_a_plain_optimizer_resumes_with_a_fused_one():
    model = torch.nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    plain = torch.optim.SGD(model.parameters(), momentum=0.9)
    plain.step()
    optimizer = schedule.make_optimizer(model, "retinanet", "sgd")
    schedule.restore_optimizer(optimizer, plain.state_dict())
    assert optimizer.param_groups[0]["fused"]
    torch.testing.assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])


def test_the_commands_compile_and_a_compiled_run_resumes(labels, tmp_path, monkeypatch, capsys):
    compile, calls = Detector.compile, []

    def without_inductor(model, mode):
        calls.append(mode)
        compile(model, backend="eager")

    monkeypatch.setattr(Detector, "compile", without_inductor)
    more = "--compile", "--precision", "bf16-mixed"
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    command(*training(labels, whole, *more, score_threshold=0))
    interrupt_and_resume(monkeypatch, training(labels, parts, *more, score_threshold=0), parts)
    assert_same_run(whole, parts)

    def outputs(out, *flags):
        model = "--checkpoint", whole / "last.pt", "--device", "cpu", *flags
        command("predict", labels.parent / "0.png", "--out", tmp_path / out, *model)
        capsys.readouterr()
        command("eval", "--annotations", labels, *model)
        return detections(tmp_path / out), capsys.readouterr().out

    assert outputs("compiled", "--compile") == outputs("eager")
    assert calls == [None] * 5
    torch.compiler.reset()
