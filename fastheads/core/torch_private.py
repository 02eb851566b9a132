"""Every use of torch's private names. Each only saves time, and is tried out on import.

Where a release of torch has moved one, the public way that stands beside it takes over.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_C: Any = torch._C

may_autocast: Callable[[], bool] = getattr(_C, "_is_any_autocast_enabled", lambda: True)

# The handle of a GPU's current stream, by the GPU's index.
current_stream: Callable[[int], int] = getattr(
    _C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


class Dispatch:
    """What ops/fast_path.py needs. Making one raises if torch lacks any of it."""

    def __init__(self) -> None:
        keys = _C.DispatchKey
        # The keys of a call that no mode, subclass or transform has to see.
        self.plain_keys = {
            _C.DispatchKeySet(device).add(autograd).raw_repr()
            for device, autograd in ((keys.CPU, keys.AutogradCPU), (keys.CUDA, keys.AutogradCUDA))
        }
        self.any_requires_grad: Callable[..., bool] = _C._any_requires_grad
        self._below_autograd, self._later_keys = (
            _C._AutoDispatchBelowAutograd,
            _C._after_autograd_keyset,
        )
        self._keys_of, self._thread_keys = _C._dispatch_keys, _C._dispatch_tls_local_include_set
        self._is_profiling = _C._autograd._profiler_enabled
        always = _C.DispatchKeySet(keys.BackendSelect)  # inference mode has no other
        self._usual_thread_keys = {always.raw_repr(), always.add(keys.ADInplaceOrView).raw_repr()}
        self._plain_tensor_keys = {
            _C.DispatchKeySet(device)
            .add(autograd)
            .add(autocast)
            .add(keys.ADInplaceOrView)
            .raw_repr()
            for device, autograd, autocast in (
                (keys.CPU, keys.AutogradCPU, keys.AutocastCPU),
                (keys.CUDA, keys.AutogradCUDA, keys.AutocastCUDA),
            )
        }
        one = torch.ones((), device="cpu")
        self.redispatch(torch.ops.aten.neg.default, _C.DispatchKeySet(keys.CPU), [one])
        self.any_requires_grad([one], None)
        self.is_unwatched()
        self.in_forward_mode()
        self.are_plain([one])
        self.bare_apply(torch.autograd.Function)

    def is_plain(self, keys: Any) -> bool:
        return keys.raw_repr() in self.plain_keys

    def are_plain(self, tensors: Sequence[torch.Tensor]) -> bool:
        return {self._keys_of(tensor).raw_repr() for tensor in tensors} <= self._plain_tensor_keys

    def is_unwatched(self) -> bool:
        """No dispatch mode, transform, tracer, profiler or forward-mode pass is on in this thread."""
        return (
            self._thread_keys().raw_repr() in self._usual_thread_keys
            and not self._is_profiling()
            and torch.autograd.forward_ad._current_level < 0
        )

    def redispatch(self, op: Any, keys: Any, args: Any) -> Any:
        with self._below_autograd():
            return op.redispatch(keys & self._later_keys, *args)

    @staticmethod
    def in_forward_mode() -> bool:
        return torch.autograd.forward_ad._current_level >= 0

    @staticmethod
    def bare_apply(function: Any) -> Callable[..., Any]:
        """`function.apply`, without what it adds for `torch.func`."""
        base: Any = super(torch.autograd.Function, function)
        return base.apply


def _probe() -> Dispatch | None:
    try:
        return Dispatch()
    except (AttributeError, TypeError, RuntimeError):
        return None


dispatch = _probe()
