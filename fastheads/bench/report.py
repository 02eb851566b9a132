"""Benchmark results as a table or a chart. A ratio is a row's time over that of fastheads."""

from pathlib import Path
from typing import Any

Results = dict[str, Any]
COLOURS = {"ours": "#1b6ca8", "peer": "#9aa0a6", "floor": "#e0a030"}


def number(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.001 else f"{value:.4f}"


def ratio(case: dict[str, Any], row: dict[str, Any]) -> float:
    return row["ms"] / case["rows"][0]["ms"]


def hardware(results: Results) -> str:
    installation = results["installation"]
    machine = installation["GPUs" if results["device"] == "cuda" else "processor"]
    peers = "".join(f", {name} {version}" for name, version in results["peers"].items())
    graph = " in a CUDA graph" if results["graph"] else ""
    return f"{machine}; {results['dtype']}{graph}; torch {installation['torch']}{peers}"


def as_text(results: Results) -> str:
    lines = ["", hardware(results), f"Features: {results['features']}."]
    line = "  {:<28}{:>10}{:>9}{:>14}{:>10}  {}"
    for case in results["cases"]:
        lines += ["", f"{case['op']} {case['shape']}, {case['mode']}"]
        lines.append(line.format("", "ms", "ratio", "peak extra MB", "error", "").rstrip())
        for row in case["rows"]:
            memory = "-" if row["workspace_mb"] is None else f"{row['workspace_mb']:,.1f}"
            error = "-" if row["error"] is None else f"{row['error']:.0e}"
            note = (
                ("floor " if row["role"] == "floor" else "")
                + row["variant"]
                + (" (its result differs)" if row["agrees"] is False else "")
            )
            cells = (
                row["name"],
                number(row["ms"]),
                number(ratio(case, row)) + "x",
                memory,
                error,
                note,
            )
            lines.append(line.format(*cells).rstrip())
        lines += [f"  {name} did not run: {why}" for name, why in case["skipped"].items()]
    return "\n".join(lines)


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    cases = results["cases"]
    columns = len({case["mode"] for case in cases})
    rows = -(-len(cases) // columns)
    figure = Figure(figsize=(6.5 * columns, 2.1 * rows + 0.5), layout="constrained")
    figure.suptitle(hardware(results), fontsize=8, wrap=True)
    for axes, case in zip(figure.subplots(rows, columns, squeeze=False).flat, cases, strict=False):
        entries = case["rows"][::-1]
        times = [row["ms"] for row in entries]
        colours = [COLOURS[row["role"]] for row in entries]
        bars = axes.barh([row["name"] for row in entries], times, color=colours)
        labels = [f"{number(row['ms'])} ms, {number(ratio(case, row))}x" for row in entries]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
        axes.set_title(f"{case['op']} {case['shape']}, {case['mode']}", fontsize=9, loc="left")
        axes.set(xlim=(0, 1.3 * max(times)), xticks=[])
        axes.tick_params(labelsize=8, length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)
