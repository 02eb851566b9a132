"""Check the fused ops, then time them beside every installed peer."""

import argparse
import json
import random
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

from fastheads.cli.options import add_device, device_of, positive_int
from fastheads.inputs.errors import InputError
from fastheads.ops import __all__ as OPS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--suite",
        choices=["ops", "papers", "drop-in", "detectors"],
        default="ops",
        help="the ops (default), the papers' modules, accelerate(), or whole detectors",
    )
    add("--ops", nargs="+", choices=OPS, default=OPS, metavar="OP", help=f"any of {', '.join(OPS)}")
    add("--quick", action="store_true", help="forward only, and fewer rounds")
    add(
        "--size",
        choices=["full", "headline", "tiny"],
        default="full",
        help="headline leaves out a GPU's larger shapes; tiny only checks that all runs",
    )
    add_device(parser)
    add(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        help="default: float32, on a GPU float16",
    )
    add("--graph", action="store_true", help="on a GPU, time replays of a CUDA graph")
    add("--threads", type=positive_int, help="for every library; default: torch's")
    add(
        "--skip", nargs="+", default=[], metavar="PEER", help="leave out peers whose names start so"
    )
    add(
        "--deformops",
        action="store_true",
        help="also time that package, which autotunes for minutes",
    )
    images = parser.add_mutually_exclusive_group().add_argument
    images("--image", type=Path, help="take the features from this photograph, through a ResNet")
    images("--sample-image", action="store_true", help="the same, with matplotlib's photograph")
    add("--json", type=Path, help="write the results to this file")
    add("--chart", type=Path, help="draw them in this .png, .svg or .pdf file")
    add = parser.add_argument_group("the sweep").add_argument
    add("--sweep", action="store_true", help="time random shapes, through every interface")
    add("--seed", type=int, help="default: a new one")
    add("--cases", type=positive_int, default=300, help="how many to draw; default: 300")
    add("--only", type=int, nargs="+", metavar="CASE", help="run just these cases of the seed")


def run(options: argparse.Namespace) -> None:
    _check_outputs(options)
    _check_sweep(options)
    device = device_of(options.device)
    if options.graph and (device.type != "cuda" or options.suite != "ops"):
        raise InputError("--graph needs a GPU, and the suite of ops")
    if options.threads:
        torch.set_num_threads(options.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Autograd's own thread for a GPU makes every library's Python about twice as slow.
    with torch.autograd.set_multithreading_enabled(False):
        (_run_sweep if options.sweep else _run_suite)(options, device)


def _run_sweep(options: argparse.Namespace, device: torch.device) -> None:
    from fastheads.backends import installation
    from fastheads.bench.sweep import shapes, timing

    seed = random.randrange(10**6) if options.seed is None else options.seed
    rows: list[timing.Row] = []
    results = {"installation": installation.describe(), "device": device.type, "seed": seed}
    print(
        f"Seed {seed}. A ratio is the time of torchvision or eager PyTorch over ours.", flush=True
    )
    for number in options.only or range(options.cases):
        case = shapes.draw(seed, number, options.ops, 1e-3 if options.size == "tiny" else 1)
        _progress(f"case {number}: {case.op}")
        torch.manual_seed(hash((seed, number)) % 2**32)
        rows.append(timing.time_case(case, device))
        if options.json:
            options.json.write_text(json.dumps(results | {"cases": rows}) + "\n")
    print(timing.as_text(rows))


def _run_suite(options: argparse.Namespace, device: torch.device) -> None:
    from fastheads.bench import features, report, suite
    from fastheads.bench.workload import Settings

    torch.manual_seed(0)
    source = features.choose(options.image, options.sample_image, _progress)
    settings = Settings(
        device,
        getattr(torch, options.dtype or ("float32" if device.type == "cpu" else "float16")),
        rounds=3 if options.quick or options.suite != "ops" else 7,
        backward=not options.quick,
        graph=options.graph,
        tiny=options.size == "tiny",
        skip=tuple(options.skip),
        headline=options.size == "headline",
        deformops=options.deformops,
    )
    results = suite.describe(settings, source)
    if options.suite == "ops":
        workloads = suite.op_workloads(options.ops, settings, source)
    elif options.suite == "detectors":
        from fastheads.bench import detectors

        workloads = detectors.workloads(settings, source)
    else:
        from fastheads.bench import modules

        make = modules.paper_workloads if options.suite == "papers" else modules.drop_in_workloads
        workloads = make(settings, source)
    for case in suite.run(workloads, settings, _progress):
        results["cases"].append(case)
        if options.json:  # after each case, so that an interrupted run keeps what it measured
            options.json.write_text(json.dumps(results, indent=1) + "\n")
    print(report.as_text(results))
    if options.chart:
        report.draw(results, options.chart)


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _check_sweep(options: argparse.Namespace) -> None:
    if not options.sweep and (options.seed is not None or options.only):
        raise InputError("--seed and --only need --sweep")
    if options.sweep and options.suite != "ops":
        raise InputError("--sweep does not take --suite")
    for name in ("quick", "dtype", "graph", "skip", "deformops", "image", "sample_image", "chart"):
        if options.sweep and getattr(options, name):
            raise InputError(f"--sweep does not take --{name.replace('_', '-')}")


def _check_outputs(options: argparse.Namespace) -> None:
    """Before the run, so that its results are not lost."""
    for path in filter(None, (options.json, options.chart)):
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"cannot write {path}: it is a folder, or its folder does not exist")
    if options.chart and options.chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--chart must end in .png, .svg or .pdf, got {options.chart}")
    if options.chart and find_spec("matplotlib") is None:
        raise ModuleNotFoundError(name="matplotlib")
