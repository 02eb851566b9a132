"""Reading batches of samples, in worker processes that last from one pass to the next."""

from collections.abc import Iterator, Sequence

from torch.utils.data import DataLoader

from fastheads.data.dataset import DetectionSet, Request, Sample
from fastheads.data.interruption import leave_signals_to_parent
from fastheads.inputs.errors import InputError


class Loader:
    """The workers start with the first pass, and end with the loader. `pin` is for a GPU."""

    def __init__(self, dataset: DetectionSet, workers: int = 0, pin: bool = False) -> None:
        self.dataset = dataset
        self._batches: list[list[Request]] = []  # torch's loader reads this anew for each pass
        self._loader = DataLoader(
            dataset,
            batch_sampler=self._batches,
            num_workers=workers,
            collate_fn=list,
            pin_memory=pin,
            worker_init_fn=leave_signals_to_parent,
            persistent_workers=workers > 0,
        )

    def read(self, batches: Sequence[list[Request]]) -> Iterator[list[Sample]]:
        """One pass. It ends any earlier one."""
        self._batches[:] = batches
        for samples in self._loader:
            if errors := [sample for sample in samples if isinstance(sample, InputError)]:
                raise errors[0]
            yield samples
