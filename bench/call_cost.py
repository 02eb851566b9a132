"""What a call with no work costs on a CPU, with the fast path and with torch's public way alone."""

import subprocess
import sys
import timeit
from collections.abc import Callable

import torch


def microseconds() -> dict[str, float]:
    from fastheads import ops

    torch.set_num_threads(1)
    maps, offset, weight = torch.ones(1, 1, 1, 1), torch.zeros(1, 2, 1, 1), torch.ones(1, 1, 1, 1)
    box = torch.tensor([[0.0, 0, 0, 1, 1]])
    calls: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "deform_conv2d": lambda input: ops.deform_conv2d(input, offset, weight),
        "roi_align": lambda input: ops.roi_align(input, box, 1),
    }
    leaf = maps.clone().requires_grad_()

    def best(run: Callable[..., object], *args: object) -> float:
        return min(timeit.repeat(lambda: run(*args), number=1000, repeat=15)) * 1e3

    times = {}
    for name, call in calls.items():
        times[f"{name}, forward"] = best(call, maps)
        times[f"{name}, with backward"] = best(
            lambda f: torch.autograd.grad(f(leaf), leaf, maps), call
        )
    return times


if __name__ == "__main__":
    if sys.argv[1:] == ["public"]:
        keys = vars(torch._C).pop("_after_autograd_keyset")  # as if torch had moved it
        import fastheads  # noqa: F401

        vars(torch._C)["_after_autograd_keyset"] = keys
    print(sys.argv[1] if sys.argv[1:] else "fast path")
    for case, time in microseconds().items():
        print(f"  {case}: {time:.1f} us", flush=True)
    if not sys.argv[1:]:
        subprocess.run([sys.executable, __file__, "public"], check=True)
