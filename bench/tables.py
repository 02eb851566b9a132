"""Rewrites the tables in the README and docs from the files in bench/results."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fastheads.bench.report import hardware, number, ratio
from fastheads.bench.sweep import timing

ROOT = Path(__file__).resolve().parents[1]
Json = dict[str, Any]


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _ratio_of(case: Json, name: str) -> str:
    return next((number(ratio(case, row)) + "x" for row in case["rows"] if row["name"] == name), "")


def _fastest_peer(case: Json) -> str:
    row = min((row for row in case["rows"] if row["role"] == "peer"), key=lambda row: row["ms"])
    eagerly = ", timed eagerly" if row["variant"].endswith("timed eagerly") else ""
    return f"{number(ratio(case, row))}x {row['name']}{eagerly}"


def _both_passes(results: Json) -> Iterator[tuple[Json, Json | None]]:
    """Each workload's forward case, and its case with backward if it has one."""
    for _, cases in itertools.groupby(results["cases"], lambda case: (case["op"], case["shape"])):
        forward, *both = cases
        yield forward, both[0] if both else None


def headline(results: Json) -> str:
    def cells(case: Json | None) -> list[str]:
        if case is None:
            return ["", "", ""]
        usual = _ratio_of(case, "torchvision") or _ratio_of(case, "eager PyTorch")
        return [number(case["rows"][0]["ms"]), usual, _fastest_peer(case)]

    columns = ["vs torchvision or eager", "vs fastest peer"]
    return markdown(
        ["Op", "Shape", "Forward ms", *columns, "With backward, ms", *columns],
        (
            [f"`{forward['op']}`", forward["shape"], *cells(forward), *cells(both)]
            for forward, both in _both_passes(results)
        ),
    )


def details(results: Json) -> str:
    def cells(case: Json | None, name: str) -> list[str]:
        for row in case["rows"] if case else ():
            if case and row["name"] == name:
                memory = "" if row["workspace_mb"] is None else f"{row['workspace_mb']:,.1f}"
                return [number(row["ms"]), number(ratio(case, row)) + "x", memory]
        return ["", "", ""]

    parts = [f"{hardware(results)}. Features: {results['features']}."]
    header = ["", "Forward ms", "Ratio", "MB", "With backward, ms", "Ratio", "MB"]
    for forward, both in _both_passes(results):
        rows = [
            [
                row["name"] + " (floor)" * (row["role"] == "floor"),
                *cells(forward, row["name"]),
                *cells(both, row["name"]),
            ]
            for row in forward["rows"]
        ]
        parts += [f"### {forward['op']}, {forward['shape']}", markdown(header, rows)]
    return "\n\n".join(parts)


def bfloat16(results: Json, in_float32: Json) -> str:
    def key(case: Json) -> tuple[str, str, str]:
        return case["op"], case["shape"], case["mode"]

    wide = {key(case): case["rows"][0]["ms"] for case in in_float32["cases"]}
    rows = (
        [
            f"`{case['op']}`",
            case["shape"],
            case["mode"],
            number(case["rows"][0]["ms"]),
            number(wide[key(case)] / case["rows"][0]["ms"]) + "x",
            _fastest_peer(case) if any(row["role"] == "peer" for row in case["rows"]) else "",
        ]
        for case in results["cases"]
    )
    return markdown(["Op", "Shape", "Pass", "ms", "vs float32", "vs fastest peer"], rows)


def gpu_table(report: Json) -> str:
    names = ["torchvision", "torch.compile", "fastheads, NCHW"]
    unwell = [
        f"{stage['name']}: {stage['status']}"
        for stage in report["stages"]
        if stage["status"] != "passed"
    ]
    parts = [", ".join(unwell or ["Every stage passed"]) + "."]
    by_setting: dict[str, list[Json]] = {}
    for results in report["benchmarks"]:
        by_setting.setdefault(hardware(results), []).extend(results["cases"])
    for setting, cases in by_setting.items():
        rows = (
            [
                f"`{case['op']}`",
                case["shape"],
                case["mode"],
                number(case["rows"][0]["ms"]),
                _fastest_peer(case),
                *(_ratio_of(case, name) for name in names),
            ]
            for case in cases
        )
        parts += [
            setting + ".",
            markdown(["Op", "Shape", "Pass", "ms", "Fastest peer", *names], rows),
        ]
    return "\n\n".join([*parts, *map(sweep, report["sweeps"])])


def models(*runs: Json) -> str:
    rows = (
        [
            case["op"],
            case["shape"],
            "training" if "backward" in case["mode"] else "inference",
            number(case["rows"][0]["ms"]),
            row["name"],
            number(row["ms"]),
            number(ratio(case, row)) + "x",
        ]
        for results in runs
        for case in results["cases"]
        for row in case["rows"][1:]
    )
    return markdown(["Model", "Input", "Pass", "fastheads ms", "Peer", "Peer ms", "Ratio"], rows)


def sweep(results: Json) -> str:
    header, *rows = timing.summary(results["cases"])
    command = f"fastheads bench --sweep --seed {results['seed']} --cases {len(results['cases'])}"
    return f"From `{command}`:\n\n{markdown(header, rows)}"


def tables() -> dict[str, str]:
    results = {
        path.stem: json.loads(path.read_text()) for path in (ROOT / "bench/results").glob("*.json")
    }
    gpu = results.get("gpu-check", {"rehearsal": True})
    return {
        "headline": headline(results["cpu-ops"]),
        "cpu": details(results["cpu-ops"]),
        "bfloat16": bfloat16(results["cpu-bfloat16"], results["cpu-ops"]),
        "sweep": sweep(results["cpu-sweep"]),
        "drop-in": models(results["cpu-drop-in"], results["cpu-mmdet"]),
        "papers": models(results["cpu-papers"]),
        "gpu": "There are none: this code has been run only in emulation."
        if gpu["rehearsal"]
        else gpu_table(gpu),
    }


def rewritten(text: str) -> str:
    """Tables stand between `<!-- table NAME -->` and `<!-- end -->`."""
    made = tables()
    pattern = re.compile(r"(<!-- table (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return pattern.sub(lambda match: f"{match[1]}{made[match[2]]}\n{match[3]}", text)


if __name__ == "__main__":
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        page.write_text(rewritten(page.read_text()))
