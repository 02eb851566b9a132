"""`fastheads.patch_torchvision`.

It replaces the CPU and CUDA kernels that torch's dispatcher holds for torchvision's ops. So every
caller is reached, and torchvision's autograd, autocast, fakes and ONNX export stay as they are.
"""

import importlib
import math
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from fastheads.compat import shared
from fastheads.core.layout import memory_format_of
from fastheads.ops import direct, passes


class Patch:
    """The handle of `patch_torchvision`, and a context manager that removes it on leaving.

    Attributes:
        served: by op, such as `"nms"` or `"roi_align_backward"`, the calls that the fused kernels
            have run while this handle was in force.
        declined: the calls on a CPU or a CUDA device that were left to torchvision's kernels.
    """

    def __init__(self) -> None:
        self.served: Counter[str] = Counter()
        self.declined: Counter[str] = Counter()

    def remove(self) -> None:
        """Puts torchvision's kernels back, unless another handle is still in force."""
        global _handles, _library
        with _lock:
            _handles = tuple(handle for handle in _handles if handle is not self)
            if not _handles:
                _library = None  # dropping a library undoes its registrations

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


_lock = threading.Lock()
_handles: tuple[Patch, ...] = ()
_library: torch.library.Library | None = None


def patch_torchvision() -> Patch:
    """Routes torchvision's `deform_conv2d`, `roi_align` and `nms` to the fused kernels.

    It covers both passes and every thread, however the ops are called: by a name imported earlier,
    from a subclass, or from a scripted or compiled model. Devices that have no fused kernels, and
    calls that are beyond their limits, stay with torchvision.

    Returns:
        A handle. The patch lasts until its `remove()`, or to the end of a `with` block on it.
    """
    global _handles, _library
    importlib.import_module("torchvision")
    handle = Patch()
    with _lock:
        if _library is None:
            _library = _replace_kernels()
        _handles = (*_handles, handle)
    return handle


def _replace_kernels() -> torch.library.Library:
    library = torch.library.Library("torchvision", "IMPL")
    for op, fused in _KERNELS.items():
        for key in ("CPU", "CUDA"):
            try:
                original = torch.library.get_kernel(f"torchvision::{op}", key)
            except RuntimeError:
                if key == "CPU":
                    raise
                continue  # this torchvision was built without CUDA
            kernel = _or_original(op.lstrip("_"), fused, original)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                library.impl(op, kernel, key, with_keyset=True, allow_override=True)
    return library


def _or_original(name: str, fused: Callable[..., Any], original: Any) -> Callable[..., Any]:
    def kernel(keys: Any, *args: Any) -> Any:
        result = fused(*args) if direct.is_served(args[0]) else None
        for handle in _handles:
            (handle.declined if result is None else handle.served)[name] += 1
        return original.call_boxed(keys, *args) if result is None else result

    return kernel


# Each of these has the schema of torchvision's op, and returns None to decline a call. Results are
# contiguous, as torchvision's fakes promise to the compiler.


def _deform_args(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: int
) -> tuple[Any, ...]:
    """Ours, from torchvision's. Its two counts of groups follow from the shapes."""
    stride, padding, dilation, has_mask = settings[0:2], settings[2:4], settings[4:6], settings[8]
    return input, offset, mask if has_mask else None, weight, bias, stride, padding, dilation


def _deform_conv2d(input: Tensor, weight: Tensor, *rest: Any) -> Tensor | None:
    input = direct.cheapest_for_contiguous_output(input, weight)
    output = passes.forward("deform_conv2d", _deform_args(input, weight, *rest))
    return None if output is None else output.contiguous()


def _deform_conv2d_backward(grad: Tensor, *theirs: Any) -> tuple[Tensor, ...] | None:
    input, weight, offset, mask, bias = theirs[:5]
    has_mask = theirs[-1]
    grad_input = torch.empty_like(input, memory_format=memory_format_of(input))
    grad_weight, grad_offset, grad_bias = (t.new_empty(t.shape) for t in (weight, offset, bias))
    grad_mask = mask.new_empty(mask.shape) if has_mask else mask.new_zeros(mask.shape)
    grads = grad_input, grad_offset, grad_mask if has_mask else None, grad_weight, grad_bias
    if not passes.backward("deform_conv2d", _deform_args(*theirs), grad, grads):
        return None
    return grad_input.contiguous(), grad_weight, grad_offset, grad_mask, grad_bias


def _roi_align(
    input: Tensor, rois: Tensor, scale: float, height: int, width: int, *sampling: Any
) -> Tensor | None:
    return passes.forward("roi_align", (input, rois, scale, (height, width), *sampling))


def _roi_align_backward(
    grad: Tensor, rois: Tensor, scale: float, height: int, width: int, *rest: Any
) -> Tensor | None:
    *input_shape, sampling_ratio, aligned = rest
    grad_input = grad.new_empty(input_shape)
    # The input's values are not read, so its gradient can stand in for it.
    args = grad_input, rois, scale, (height, width), sampling_ratio, aligned
    return grad_input if passes.backward("roi_align", args, grad, (grad_input, None)) else None


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor | None:
    if math.isnan(iou_threshold) or not shared.is_scored_list(boxes, scores):
        return None
    return direct.nms(boxes, scores, iou_threshold)


_KERNELS: dict[str, Callable[..., Any]] = {
    "deform_conv2d": _deform_conv2d,
    "_deform_conv2d_backward": _deform_conv2d_backward,
    "roi_align": _roi_align,
    "_roi_align_backward": _roi_align_backward,
    "nms": _nms,
}
