"""Arguments for each op, as float32 keyword arguments on the CPU."""

import random

import torch
from torch.nn.modules.utils import _pair


def deform_conv2d(
    batch=2,
    channels=6,
    outs=4,
    size=(6, 7),
    kernel=3,
    stride=1,
    padding=1,
    dilation=1,
    groups=1,
    offset_groups=1,
    mask=True,
    bias=True,
    spread=2.0,
):
    kernel = _pair(kernel)
    out_size = [
        (size[i] + 2 * _pair(padding)[i] - _pair(dilation)[i] * (kernel[i] - 1) - 1)
        // _pair(stride)[i]
        + 1
        for i in (0, 1)
    ]
    samples = offset_groups * kernel[0] * kernel[1]
    return {
        "input": torch.randn(batch, channels, *size),
        "offset": spread * torch.randn(batch, 2 * samples, *out_size),
        "weight": torch.randn(outs, channels // groups, *kernel) / 4,
        "bias": torch.randn(outs) if bias else None,
        "mask": torch.rand(batch, samples, *out_size) if mask else None,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
    }


def taconv2d(**options):
    arguments, other = deform_conv2d(**options), deform_conv2d(**options)
    arguments |= {"offset_cls": arguments.pop("offset"), "mask_cls": arguments.pop("mask")}
    return arguments | {"offset_reg": other["offset"], "mask_reg": other["mask"]}


def random_rois(count, batch, height, width):
    """From a fraction of a cell to larger than the image, some partly outside it."""
    extent = torch.tensor([width, height])
    centres = (1.2 * torch.rand(count, 2) - 0.1) * extent
    sides = extent * 2 ** (-4 * torch.rand(count, 1) + torch.rand(count, 2) - 0.5)
    images = torch.randint(max(batch, 1), (count, 1))
    return torch.cat([images, centres - sides / 2, centres + sides / 2], 1)


def roi_align(batch=2, channels=5, size=(13, 18), count=6, output_size=(3, 4), **pooling):
    return {
        "input": torch.randn(batch, channels, *size),
        "boxes": random_rois(count, batch, 2 * size[0], 2 * size[1]),
        "output_size": output_size,
        "spatial_scale": 0.5,
        **pooling,
    }


def pyramid_roi_align(
    batch=2, channels=8, image=(400, 560), strides=(32, 64, 128), count=7, gate=True, **pooling
):
    return {
        "features": [
            torch.randn(batch, channels, -(-image[0] // s), -(-image[1] // s)) for s in strides
        ],
        "rois": random_rois(count, batch, *image),
        "strides": strides,
        "gate": torch.rand(batch, channels) if gate else None,
        **pooling,
    }


def roi_align_sr(channels=8, outs=6, kernel=5, bias=True, **options):
    return pyramid_roi_align(channels=channels, **options) | {
        "weight": torch.randn(outs, channels, kernel) / 4,
        "bias": torch.randn(outs) if bias else None,
    }


def afe(rows=6, width=16, units=4, taps=3, bias=True):
    return {
        "x": torch.randn(rows, width),
        "w1": torch.randn(units),
        "b1": torch.randn(units) if bias else None,
        "eca": torch.randn(taps) if taps else None,
        "w2": torch.randn(units) / 2,
        "b2": torch.randn(1) if bias else None,
    }


def ccr(counts=(2, 0, 4), rows=6, **options):
    return afe(rows=rows if counts is None else sum(counts), **options) | {"counts": counts}


OPS = ["deform_conv2d", "taconv2d", "roi_align", "pyramid_roi_align", "roi_align_sr", "afe", "ccr"]


def of(name, **options):
    return globals()[name](**options)


def restride(tensor, rng):
    """The same values behind other strides: any order of dimensions, with gaps and an offset."""
    if not torch.is_tensor(tensor):
        return tensor
    style = rng.choice(["dense", "channels_last", "scrambled", "scrambled"])
    if style == "dense" or (style == "channels_last" and tensor.dim() != 4):
        return tensor
    if style == "channels_last":
        return tensor.contiguous(memory_format=torch.channels_last)
    order = rng.sample(range(tensor.dim()), tensor.dim())
    cuts = [slice(rng.randint(0, 1), None, rng.choice([1, 1, 2])) for _ in order]
    sizes = [cut.start + size * cut.step for cut, size in zip(cuts, tensor.shape, strict=True)]
    storage = torch.empty_permuted(sizes, order, dtype=tensor.dtype, device=tensor.device)
    return storage.fill_(torch.nan if tensor.is_floating_point() else 99)[tuple(cuts)].copy_(tensor)


def draw(name, seed, small=False):
    """Odd shapes and every option. `small` suits an interpreter."""
    rng = random.Random(f"{name} {seed}")
    torch.manual_seed(seed)
    pick = rng.choice

    def two(*values):
        return pick(values), pick(values)

    def maybe():
        return rng.random() < 0.7

    if name in ("deform_conv2d", "taconv2d"):
        groups, offset_groups = pick([(1, 1), (1, 1), (1, 1), (1, 2), (2, 3), (3, 1), (6, 2)])
        kernel, dilation = two(1, 2, 3) if small else two(1, 2, 3, 3, 5), two(1, 1, 2)
        stride = pick([1, 1, two(1, 2, 3)])
        unit = 6 if groups * offset_groups > 1 else 1
        options = {
            "batch": pick([1, 2, 3]),
            "channels": unit * pick([1, 3, 8] if small else [1, 3, 8, 17, 32, 75]),
            "outs": groups * pick([1, 5, 16, 19] if small else [1, 5, 16, 19, 70]),
            "size": [
                d * (k - 1) + rng.randint(1, 5 if small else 14)
                for k, d in zip(kernel, dilation, strict=True)
            ],
            "kernel": kernel,
            "stride": stride,
            "padding": two(0, 1, 2),
            "dilation": dilation,
            "groups": groups,
            "offset_groups": offset_groups,
            "mask": maybe(),
            "bias": maybe(),
            "spread": pick([0.3, 2, 10]),
        }
    elif name in ("afe", "ccr"):
        options = {
            "rows": pick([1, 3, 17] if small else [1, 3, 17, 150]),
            "width": pick([1, 9, 37] if small else [1, 9, 37, 64, 300]),
            "units": pick([1, 3, 5] if small else [1, 3, 16, 21]),
            "taps": pick([0, 1, 3, 5]),
            "bias": maybe(),
        }
        if name == "ccr":
            options["counts"] = pick([None, (0, 5, 1, 0, 9), (130, 2)])
    else:
        options = {
            "batch": pick([1, 3]),
            "channels": pick([1, 3, 8, 20] if small else [1, 3, 8, 20, 64, 77, 136]),
            "count": pick([1, 2, 5] if small else [1, 5, 30, 61]),
            "output_size": pick([7, 7, (1, 1), (2, 5), (8, 8) if small else (9, 14)]),
            "sampling_ratio": pick([0, 0, -1, 1, 2, 3]),
            "aligned": maybe(),
        }
        if name == "roi_align":
            options["size"] = two(1, 2, 7, 16, 41)
        else:
            options |= {"gate": maybe(), "strides": pick([(32,), (16, 48), (24, 32, 64, 256)])}
            if not maybe():
                options["levels"] = torch.randint(len(options["strides"]), (options["count"],))
        if name == "roi_align_sr":
            kernel, stride, padding = pick(
                [(5, 2, 2), (5, 2, 2), (5, 2, 3), (5, 3, 2), (3, 1, 1), (1, 12, 0)]
            )
            options |= {"outs": pick([1, 7, 16, 35]), "bias": maybe()}
            options |= {"kernel": kernel, "stride": stride, "padding": padding}
    return of(name, **options), rng
