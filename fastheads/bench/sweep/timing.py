"""Checks and times the sweep's cases, and reports the worst first."""

import statistics
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fastheads.bench import measure, suite, suppression
from fastheads.bench.report import number
from fastheads.bench.sweep import contests
from fastheads.bench.sweep.shapes import Case
from fastheads.bench.workload import Runner, incoming_gradient

Row = dict[str, Any]

SHORT_CALL_MS, SHORT_CALL_ALLOWANCE_MS = 0.1, 0.02
ROUND_SECONDS = 0.01
# By the least ratio so far: the closer the contest, the more rounds it takes to call it.
ROUNDS = ((3.0, 2), (1.5, 5), (0.0, 15))


def time_case(case: Case, device: torch.device) -> Row:
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if case.one_thread else threads)
    try:
        with torch.set_grad_enabled(case.backward):
            ours, peer = _time_contest(case, contests.build(case, device), device)
    finally:
        torch.set_num_threads(threads)
        if case.compiled:
            torch.compiler.reset()
    return case._asdict() | {"ms": round(1e3 * ours, 4), "peer_ms": round(1e3 * peer, 4)}


def _time_contest(
    case: Case, contest: contests.Contest, device: torch.device
) -> tuple[float, float]:
    leaves = contest.leaves if case.backward else []
    ours, *peers = (_runner(call, leaves) for call in (contest.ours, *contest.peers))
    comparable = suppression.survivors if case.op == "nms" else list
    with contest.around_ours():
        results = comparable(ours())
    error = suite.relative_error(
        results, [result.detach().float() for result in comparable(peers[0]())]
    )
    del results
    if not error <= suite.TOLERANCES[getattr(torch, case.dtype)]:
        raise suite.WrongResult(f"fastheads differs by {error:.1e} in {describe(case._asdict())}")
    for peer in peers[1:]:
        peer()
    estimates: dict[Runner, float] = {}
    times: dict[Runner, list[float]] = {runner: [] for runner in (ours, *peers)}
    while True:
        for runner, taken in times.items():
            with contest.around_ours() if runner is ours else nullcontext():
                estimate = estimates.get(runner) or measure.seconds(runner, device)
                estimates[runner] = measure.burst(runner, device, estimate, ROUND_SECONDS)
            taken.append(estimates[runner])
        own, *others = map(statistics.median, times.values())
        if len(times[ours]) >= next(count for ratio, count in ROUNDS if min(others) / own > ratio):
            return own, min(others)


def _runner(call: contests.Call, leaves: list[Tensor]) -> Runner:
    incoming: list[Tensor] = []

    def run() -> Sequence[Tensor]:
        result = call()
        outputs = result if type(result) is tuple else (result,)
        if not leaves:
            return outputs
        if not incoming:
            incoming.extend(map(incoming_gradient, outputs))
        return outputs + torch.autograd.grad(outputs, leaves, incoming)

    return run


def ratio(row: Row) -> float:
    return row["peer_ms"] / row["ms"]


def is_slower(row: Row) -> bool:
    allowance = SHORT_CALL_ALLOWANCE_MS if row["peer_ms"] < SHORT_CALL_MS else 0
    return row["ms"] > row["peer_ms"] + allowance


def describe(row: Row) -> str:
    flags = [flag for flag in ("backward", "compiled", "channels_last", "one_thread") if row[flag]]
    shape = (
        f"{name}={'x'.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in row["shape"].items()
    )
    title = f"case {row['number']}: {row['op']} through {row['interface']}"
    return f"{', '.join([title, row['dtype'], *flags])}; {' '.join(shape)}"


def summary(rows: Sequence[Row]) -> list[list[str]]:
    """A header, a line for each op, and one for all."""
    groups = {row["op"]: [other for other in rows if other["op"] == row["op"]] for row in rows}
    return [["Op", "Cases", "Geometric mean", "Worst", "Slower"]] + [
        [
            name,
            str(len(group)),
            number(statistics.geometric_mean(map(ratio, group))) + "x",
            number(min(map(ratio, group))) + "x",
            str(sum(map(is_slower, group))),
        ]
        for name, group in (groups | {"all": list(rows)}).items()
    ]


def as_text(rows: Sequence[Row]) -> str:
    lines = [f"{'ratio':>8}{'ms':>10}{'peer ms':>10}"]
    for row in sorted(rows, key=ratio):
        times = f"{number(ratio(row)):>7}x{number(row['ms']):>10}{number(row['peer_ms']):>10}"
        lines.append(f"{times}  {'SLOWER ' * is_slower(row)}{describe(row)}")
    lines += ["", *("{:<20}{:>6}{:>16}{:>8}{:>8}".format(*cells) for cells in summary(rows))]
    return "\n".join(lines)
