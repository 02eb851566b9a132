"""The training loop.

A step's images, flips, sampling and rate depend only on the seed and the step's number, so a
resumed run does exactly what an uninterrupted one would.
"""

import contextlib
import functools
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed
from lightning.fabric import Fabric
from torch import Tensor, nn

from fastheads.data import evaluation
from fastheads.data.dataset import Request, Sample
from fastheads.data.interruption import Interruption, exit_status
from fastheads.data.loading import Loader
from fastheads.data.progress import progress_bar
from fastheads.inputs.errors import InputError
from fastheads.models import checkpoint
from fastheads.models.detectors import Detector
from fastheads.models.zoo import base_of
from fastheads.training import cluster, record, resuming, schedule, setup
from fastheads.training.inference import GPU_WORKERS, compile_for, detect_in
from fastheads.training.options import Options
from fastheads.training.tally import Step, Tally

# How many steps' losses are read at a time. Only a GPU has a queue of work that a read would empty.
STEPS_PER_READ = {"cuda": 16, "cpu": 1}


def train(options: Options, resume: bool) -> None:
    """With `resume`, `options.out` is the folder of the run to continue."""
    fabric = cluster.launch(options)
    leader, folder, saved = fabric.is_global_zero, options.out, None
    with contextlib.ExitStack() as held:

        def claim() -> Path:
            claimed = folder if resume and folder else setup.claim_folder(options)
            held.enter_context(record.locked(claimed))
            return claimed

        # Any other run claims its folder last, so that a mistake in the options leaves none behind.
        if claimed_early := resume or options.train is None:
            folder = cluster.on_rank_zero(fabric, claim)
            saved = resuming.read_last(folder) if resume else None
            if options.train is None:
                generate = functools.partial(setup.with_generated_data, options, folder)
                options = cluster.on_rank_zero(fabric, generate)
        splits = setup.read_splits(
            options, leader, functools.partial(cluster.survey_together, fabric)
        )
        if saved:
            model = checkpoint.build(saved)
            setup.use_pixel_range(splits, model.pixel_range)
        else:
            model, options = setup.make_model(options, splits, leader)
        if model.categories != splits.train.annotations.categories:
            raise InputError(f"the classes of {options.train} have changed since the run began")
        run = Run(fabric, options, model, splits)
        run.folder = folder if claimed_early and folder else cluster.on_rank_zero(fabric, claim)
        if saved:
            run.restore(saved)
        cluster.on_rank_zero(fabric, lambda: record.write_options(run.folder, options))
        if leader:
            since = f", from step {run.step}" if resume else ""
            print(
                f"Training {options.model} on {len(splits.train)} images, into {run.folder}{since}",
                flush=True,
            )
        run.finish()


class _Batch:
    """Not a tuple or a dataclass: in those, Fabric would narrow the boxes to half precision."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = samples


class _Losses(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: _Batch) -> dict[str, Tensor]:
        device = self.model.backbone.mean.device
        images = [sample.pixels.to(device, non_blocking=True) / 255 for sample in batch.samples]
        return self.model(
            images, [{"boxes": sample.boxes, "labels": sample.labels} for sample in batch.samples]
        )


class Run:
    folder: Path

    def __init__(
        self, fabric: Fabric, options: Options, model: Detector, splits: setup.Splits
    ) -> None:
        self.fabric, self.options, self.model, self.splits = fabric, options, model, splits
        self.leader, self.on_gpu = fabric.is_global_zero, fabric.device.type == "cuda"
        usual_workers = GPU_WORKERS if self.on_gpu else 0
        workers = usual_workers if options.workers is None else options.workers
        self.loader = Loader(splits.train, workers, self.on_gpu)
        self.val_loader = None if splits.val is None else Loader(splits.val, workers, self.on_gpu)
        self.total_batch = options.batch_size * fabric.world_size
        self.epoch_steps = -(-len(splits.train) // self.total_batch)
        self.rate = (
            schedule.default_rate(options.model, self.total_batch, options.optimizer)
            if options.lr is None
            else options.lr
        )
        if options.compile:
            compile_for(model, fabric.device)
        optimizer = schedule.make_optimizer(
            model.to(fabric.device), options.model, options.optimizer
        )
        self.losses, self.optimizer = fabric.setup(_Losses(model), optimizer)
        if splits.val is not None:
            self.val_labels = evaluation.label_map(
                model.categories, splits.val.annotations, self.leader
            )
        self.step, self.saved_at = 0, time.monotonic()
        self.history: record.History = []
        self.sums: dict[str, float] = {}  # over this epoch's steps so far, until it is scored
        self.tally, self.tallied_at = Tally(), time.monotonic()
        self.identity = resuming.identity(splits, self.total_batch)
        self.interruption = Interruption()

    def restore(self, saved: checkpoint.Checkpoint) -> None:
        state = saved["training"]
        resuming.check_unchanged(state, self.identity, self.epoch_steps, self.folder)
        self.step, self.history, self.sums = state["step"], state["history"], state["sums"]
        schedule.restore_optimizer(self.optimizer, state["optimizer"])
        if state["precision"]:
            self.fabric.strategy.precision.load_state_dict(state["precision"])

    def finish(self) -> None:
        # Autograd's own thread for a GPU would double the host's time in the backward pass.
        with self.interruption, torch.autograd.set_multithreading_enabled(False):
            if self.sums and self.step % self.epoch_steps == 0:  # it stopped while scoring
                self._end_epoch()
            while self.step < self.options.epochs * self.epoch_steps:
                self._train_epoch()
                self._end_epoch()
        if self.leader:
            record.write_metrics(self.folder, self.history)
            last, best = self.folder / record.LAST, self.folder / record.BEST
            if (row := record.best_epoch(self.history)) and best.exists():
                print(
                    f"Done. The best model is {best}, with AP {row['AP']:.3f} after epoch "
                    f"{row['epoch']}. The last is {last}"
                )
            else:
                print(f"Done. The model is {last}")

    def _train_epoch(self) -> None:
        epoch, done = divmod(self.step, self.epoch_steps)
        options, dataset, fabric = self.options, self.splits.train, self.fabric
        batches = schedule.epoch_batches(
            dataset.annotations.sizes, self.total_batch, options.seed, epoch, options.flip
        )
        own = [batch[fabric.global_rank :: fabric.world_size] for batch in batches[done:]]
        self.losses.train()
        title = f"epoch {epoch + 1}/{options.epochs}"
        with progress_bar(
            None, title, total=self.epoch_steps, initial=done, disable=not self.leader
        ) as bar:
            self.tallied_at = time.monotonic()
            for samples in self._load(own):
                self._train_step(samples)
                bar.update()
                if not self._is_time_to_read():
                    continue
                steps = self._read_tally()
                if failed := next((step for step in steps if not step.is_finite), None):
                    self._stop(failed)
                latest = steps[-1]
                bar.set_postfix(loss=f"{sum(latest.losses.values()):.3f}", refresh=False)
                # An epoch's end saves anyway.
                if latest.is_signalled or (
                    latest.is_checkpoint_due and self.step % self.epoch_steps
                ):
                    self._save()
                if latest.is_signalled:
                    bar.close()
                    self._leave(self._agreed_signal())

    def _load(self, batches: list[list[Request]]) -> Iterator[list[Sample]]:
        try:
            yield from self.loader.read(batches)
        except InputError as error:  # a file has changed since it was checked
            if self.leader and self.step and all(step.is_finite for step in self._read_tally()):
                self._write_last()
            raise InputError(f"{error}. {self._how_to_resume()}") from error

    def _train_step(self, samples: list[Sample]) -> None:
        """Only queues work for the device."""
        fabric = self.fabric
        seed = hash((self.options.seed, self.step, fabric.global_rank)) % 2**32
        # Not torch.manual_seed, which takes long to seed every kind of device.
        torch.default_generator.manual_seed(seed)
        if self.on_gpu:
            torch.cuda.manual_seed(seed)
        factor = schedule.rate_factor(self.step, self.options.epochs * self.epoch_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate * factor * group["share"]
        losses = self.losses(_Batch(samples))
        fabric.backward(torch.stack(list(losses.values())).sum())
        if base_of(self.options.model) == "fcos":
            self._clip_gradients(schedule.FCOS_GRADIENT_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        is_due = time.monotonic() - self.saved_at >= 60 * self.options.checkpoint_minutes
        images = [sample.index for sample in samples]
        self.tally.add(self.step, images, losses, self.interruption.signal, is_due)

    def _clip_gradients(self, norm: float) -> None:
        """Fabric refuses to, for the scaled float16 gradients of a fused optimizer."""
        if scaler := getattr(self.fabric.strategy.precision, "scaler", None):
            scaler.unscale_(self.optimizer.optimizer)
        trained = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        nn.utils.clip_grad_norm_(trained, norm)

    def _is_time_to_read(self) -> bool:
        """The same on all ranks. So only a rank that is alone can act on a signal at once."""
        return (
            len(self.tally) >= STEPS_PER_READ[self.fabric.device.type]
            or self.step % self.epoch_steps == 0
            or (self.fabric.world_size == 1 and self.interruption.signal > 0)
        )

    def _read_tally(self) -> list[Step]:
        """Adds the unread steps to the epoch's sums. Nothing is saved while there are any."""
        steps, now = self.tally.read(), time.monotonic()
        for step in steps:
            for name, value in {"loss": sum(step.losses.values()), **step.losses}.items():
                self.sums[name] = self.sums.get(name, 0) + value
        if steps:
            self.sums["seconds"] = self.sums.get("seconds", 0) + now - self.tallied_at
        self.tallied_at = now
        return steps

    def _agreed_signal(self) -> int:
        return max(cluster.gather(self.fabric, self.interruption.signal))

    def _how_to_resume(self) -> str:
        return f"To continue: fastheads train --resume {shlex.quote(str(self.folder))}"

    def _leave(self, signal: int) -> NoReturn:
        """The other ranks exit with 0, or Lightning would kill the first before it has spoken."""
        if self.leader:
            print(
                f"Interrupted, and saved at step {self.step}. {self._how_to_resume()}", flush=True
            )
        sys.exit(exit_status(signal) if self.leader else 0)

    def _after_divergence(self) -> str:
        last = self.folder / record.LAST
        kept = (
            f"The last good checkpoint is {last}" if last.exists() else "No checkpoint was due yet"
        )
        return f"{kept}. A lower --lr may help"

    def _stop(self, step: Step) -> NoReturn:
        own = [] if step.is_finite_here else [self.splits.train.paths[i] for i in step.images]
        images = ", ".join(
            str(path) for paths in cluster.gather(self.fabric, own) for path in paths
        )
        raise InputError(
            f"the loss is not finite at step {step.number}, on {images}. {self._after_divergence()}"
        )

    def _end_epoch(self) -> None:
        scores = {}
        if self.val_loader is not None:
            self._save()  # scoring can fail, be interrupted, or run out of memory
            scores = self._validate(self.val_loader)
        seconds = self.sums.pop("seconds")
        row = {"epoch": self.step // self.epoch_steps, "seconds": seconds}
        row |= {name: total / self.epoch_steps for name, total in self.sums.items()} | scores
        self.sums = {}
        self.history.append(row)
        self._save(as_best=record.best_epoch(self.history) is row)
        cluster.on_rank_zero(self.fabric, lambda: record.write_metrics(self.folder, self.history))
        if not self.leader:
            return
        shown = (
            f"{key} {row[key]:.3f}" for key in ("loss", "AP", "AP50") if row.get(key) is not None
        )
        print(
            f"epoch {row['epoch']}/{self.options.epochs}: {', '.join(shown)}, {seconds:.0f} s",
            flush=True,
        )

    def _validate(self, loader: Loader) -> dict[str, Any]:
        fabric, dataset = self.fabric, loader.dataset
        if fabric.world_size > 1:
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, 0)  # live batch norms differ by the last step
        own = range(fabric.global_rank, len(dataset), fabric.world_size)
        detect = functools.partial(
            detect_in, self.model.eval(), loader, own, self.val_labels, self.leader
        )
        try:
            with fabric.autocast():
                parts = cluster.on_every_rank(
                    fabric, lambda: detect(lambda: self.interruption.signal)
                )
        except InputError as error:
            raise InputError(f"{error}. The epoch is saved. {self._how_to_resume()}") from error
        if signal := self._agreed_signal():
            self._leave(signal)
        if not self.leader:
            return {}
        limit = max(100, self.model.selection.max_detections)
        scores = evaluation.score(dataset.annotations, evaluation.Results.joined(parts), limit)
        return {name: value for name, value in scores.items() if name != "per_class"}

    def _save(self, as_best: bool = False) -> None:
        """On all ranks together, so that all stop if it fails."""
        cluster.on_rank_zero(self.fabric, lambda: self._write_last(as_best))
        self.saved_at = time.monotonic()

    def _write_last(self, as_best: bool = False) -> None:
        weights = self.model.state_dict()
        if not torch.stack([value.isfinite().all() for value in weights.values()]).all():
            raise InputError(
                f"the weights are not finite after step {self.step}, and were not saved. "
                + self._after_divergence()
            )
        if as_best:
            checkpoint.save(self.model, self.folder / record.BEST)
        state = {
            "step": self.step,
            "epoch_steps": self.epoch_steps,
            "identity": self.identity,
            "history": self.history,
            "sums": self.sums,
            "optimizer": self.optimizer.state_dict(),
            "precision": self.fabric.strategy.precision.state_dict(),
        }
        contents = checkpoint.describe(self.model) | {"state_dict": weights, "training": state}
        checkpoint.write(contents, self.folder / record.LAST)
