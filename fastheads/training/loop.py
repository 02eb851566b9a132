"""The training loop.

A step's images, flips, sampling and rate depend only on the seed and the step's number, so a
resumed run does exactly what an uninterrupted one would.
"""

import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed
from lightning.fabric import Fabric
from torch import Tensor, nn

from fastheads.data import evaluation
from fastheads.data.dataset import Sample
from fastheads.errors import InputError
from fastheads.models import checkpoint
from fastheads.models.detectors import Detector
from fastheads.models.zoo import base_of
from fastheads.training import cluster, record, schedule, setup
from fastheads.training.inference import detect_in
from fastheads.training.options import Options
from fastheads.training.progress import progress_bar

logger = logging.getLogger("fastheads")


def train(options: Options, resume: bool) -> None:
    """With `resume`, `options.out` is the folder of the run to continue."""
    fabric = cluster.launch(options)
    leader, folder = fabric.is_global_zero, options.out
    generated = options.train is None
    if generated:
        folder = cluster.on_rank_zero(fabric, lambda: setup.claim_folder(options))
        options = cluster.on_rank_zero(fabric, lambda: setup.with_generated_data(options, folder))  # type: ignore[arg-type]
    splits = setup.read_splits(options, warn=leader)
    saved = (
        checkpoint.read(folder / record.LAST)
        if resume and folder and (folder / record.LAST).exists()
        else None
    )
    model = (
        checkpoint.build(saved)
        if saved
        else setup.make_model(options, splits.train.annotations.categories)
    )
    if model.categories != splits.train.annotations.categories:
        raise InputError(f"the classes of {options.train} have changed since the run began")
    if not (
        resume or generated
    ):  # only now, so that a mistake in the options leaves no folder behind
        folder = cluster.on_rank_zero(fabric, lambda: setup.claim_folder(options))
    assert folder is not None
    run = Run(fabric, options, folder, model, splits)
    if saved:
        run.restore(saved)
    if leader:
        record.write_options(folder, options)
        print(f"Training {options.model} on {len(splits.train)} images, into {folder}", flush=True)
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
    def __init__(
        self, fabric: Fabric, options: Options, folder: Path, model: Detector, splits: setup.Splits
    ) -> None:
        self.fabric, self.options, self.folder, self.model, self.splits = (
            fabric,
            options,
            folder,
            model,
            splits,
        )
        self.leader, self.on_gpu = fabric.is_global_zero, fabric.device.type == "cuda"
        self.workers = 4 * self.on_gpu if options.workers is None else options.workers
        self.total_batch = options.batch_size * fabric.world_size
        self.epoch_steps = -(-len(splits.train) // self.total_batch)
        self.rate = (
            schedule.default_rate(options.model, self.total_batch, options.optimizer)
            if options.lr is None
            else options.lr
        )
        # On a GPU, Fabric could not clip the scaled float16 gradients of a fused optimizer.
        optimizer = schedule.make_optimizer(
            model, options.model, options.optimizer, not self.on_gpu
        )
        self.losses, self.optimizer = fabric.setup(_Losses(model), optimizer)
        if splits.val is not None:
            self.val_labels = evaluation.label_map(
                model.categories, splits.val.annotations, self.leader
            )
        self.step, self.saved_at = 0, time.monotonic()
        self.history: record.History = []
        self.sums: dict[str, float] = {}  # over this epoch's steps so far

    def restore(self, saved: checkpoint.Checkpoint) -> None:
        state = saved["training"]
        if state["epoch_steps"] != self.epoch_steps:
            raise InputError(
                f"the run had {state['epoch_steps']} steps in an epoch and would now have "
                f"{self.epoch_steps}: keep its data and its total batch size"
            )
        self.step, self.history, self.sums = state["step"], state["history"], state["sums"]
        self.optimizer.load_state_dict(state["optimizer"])
        if state["precision"]:
            self.fabric.strategy.precision.load_state_dict(state["precision"])

    def finish(self) -> None:
        while self.step < self.options.epochs * self.epoch_steps:
            self._train_epoch()
            self._end_epoch()
        if self.leader:
            record.write_metrics(self.folder, self.history)
            print(f"Done. The model is {self.folder / record.LAST}")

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
            began = time.monotonic()
            for samples in dataset.load(own, self.workers, self.on_gpu):
                values = self._train_step(samples)
                values["seconds"], began = time.monotonic() - began, time.monotonic()
                self.sums = {name: self.sums.get(name, 0) + value for name, value in values.items()}
                bar.set_postfix(loss=f"{values['loss']:.3f}", refresh=False)
                bar.update()
                due = time.monotonic() - self.saved_at >= 60 * options.checkpoint_minutes
                if due and self.step % self.epoch_steps:  # an epoch's end saves after it is scored
                    self._save()

    def _train_step(self, samples: list[Sample]) -> dict[str, float]:
        fabric = self.fabric
        torch.manual_seed(hash((self.options.seed, self.step, fabric.global_rank)) % 2**32)
        factor = schedule.rate_factor(self.step, self.options.epochs * self.epoch_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate * factor * group["share"]
        losses = self.losses(_Batch(samples))
        parts = torch.stack(list(losses.values()))
        fabric.backward(parts.sum())
        means: Any = fabric.all_reduce(parts.detach().clone())
        values = dict(zip(losses, means.tolist(), strict=True))
        if not all(map(math.isfinite, values.values())):
            self._stop(samples if not parts.isfinite().all() else [], "the loss is not finite")
        if base_of(self.options.model) == "fcos":
            limit = schedule.FCOS_GRADIENT_NORM
            fabric.clip_gradients(
                self.losses, self.optimizer, max_norm=limit, error_if_nonfinite=False
            )
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        return {"loss": sum(values.values()), **values}

    def _stop(self, samples: Sequence[Sample], why: str) -> None:
        ranks = cluster.gather(
            self.fabric, [str(self.splits.train.paths[sample.index]) for sample in samples]
        )
        images = ", ".join(name for names in ranks for name in names)
        last = self.folder / record.LAST
        kept = (
            f"The last good checkpoint is {last}" if last.exists() else "No checkpoint was due yet"
        )
        raise InputError(
            f"{why} at step {self.step + 1}, on {images}. {kept}. A lower --lr may help"
        )

    def _end_epoch(self) -> None:
        seconds = self.sums.pop("seconds")
        row = {"epoch": self.step // self.epoch_steps, "seconds": seconds}
        row |= {name: total / self.epoch_steps for name, total in self.sums.items()}
        row |= self._validate()
        self.sums = {}
        if not self.leader:
            return
        is_best = row.get("AP") is not None and all(
            row["AP"] > (past.get("AP") or 0) for past in self.history
        )
        self.history.append(row)
        if is_best and self._is_finite():
            checkpoint.save(self.model, self.folder / record.BEST)
        self._save()
        record.write_metrics(self.folder, self.history)
        shown = (
            f"{key} {row[key]:.3f}" for key in ("loss", "AP", "AP50") if row.get(key) is not None
        )
        print(
            f"epoch {row['epoch']}/{self.options.epochs}: {', '.join(shown)}, {seconds:.0f} s",
            flush=True,
        )

    def _validate(self) -> dict[str, Any]:
        dataset, fabric = self.splits.val, self.fabric
        if dataset is None:
            return {}
        for buffer in self.model.buffers() if fabric.world_size > 1 else ():
            torch.distributed.broadcast(buffer, 0)  # live batch norms differ by the last step
        own = range(fabric.global_rank, len(dataset), fabric.world_size)
        with fabric.autocast():
            results = detect_in(
                self.model.eval(), dataset, own, self.val_labels, self.workers, self.leader
            )
        parts = cluster.gather(fabric, results)
        if not self.leader:
            return {}
        limit = max(100, self.model.selection.max_detections)
        scores = evaluation.score(dataset.annotations, evaluation.Results.joined(parts), limit)
        return {name: value for name, value in scores.items() if name != "per_class"}

    def _is_finite(self) -> bool:
        return bool(
            torch.stack(
                [value.isfinite().all() for value in self.model.state_dict().values()]
            ).all()
        )

    def _save(self) -> None:
        self.saved_at = time.monotonic()
        if not self.leader:
            return
        if not self._is_finite():
            logger.warning(
                "the weights are not finite after step %d, and were not saved", self.step
            )
            return
        state = {
            "step": self.step,
            "epoch_steps": self.epoch_steps,
            "history": self.history,
            "sums": self.sums,
            "optimizer": self.optimizer.state_dict(),
            "precision": self.fabric.strategy.precision.state_dict(),
        }
        contents = checkpoint.describe(self.model) | {
            "state_dict": self.model.state_dict(),
            "training": state,
        }
        checkpoint.write(contents, self.folder / record.LAST)
