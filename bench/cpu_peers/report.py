"""Turns a comparison's samples into Markdown and a plot."""

import operator
import os
import platform
import re
import statistics
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from .launch import RECIPES

UNITS = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "B": 1}
LOOPS = {"cold": "as in a model", "hot": "in a hot loop", "rewritten": "in a hot loop, on fresh input"}
# The fastest peer's time over ours in a float32 all-reduce: in geometric mean, and at every size.
TARGETS = {"cold": (1.5, 1.2), "hot": (2.0, 1.5)}


class Case(NamedTuple):
    collective: str
    loop: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.collective}, {self.dtype}, {LOOPS[self.loop]}"


Samples = list[list[float]]  # microseconds, by size and then by round


@dataclass(frozen=True)
class Results:
    world: int
    sizes: list[int]
    versions: dict[str, str]
    microseconds: dict[tuple[str, Case], Samples]  # by library and case
    waiting_load: dict[str, float]
    remarks: list[str]


def merge(runs: list[Results]) -> Results:
    """Joins the runs' rounds, for the libraries that got through all of them."""
    last = runs[-1]
    versions = {
        name: each for name, each in last.versions.items() if all(name in run.versions for run in runs)
    }
    joined = {
        key: [[*chain(*rounds)] for rounds in zip(*(run.microseconds[key] for run in runs), strict=True)]
        for key in last.microseconds
        if key[0] in versions
    }
    remarks = list(dict.fromkeys(remark for run in runs for remark in run.remarks))
    return replace(last, versions=versions, microseconds=joined, remarks=remarks)


def size_name(size: int) -> str:
    return next(f"{size // scale} {unit}" for unit, scale in UNITS.items() if size % scale == 0)


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"


def row(label: str, cells: list[str]) -> str:
    return f"| {' | '.join([label, *cells])} |"


def medians(samples: Samples) -> list[float]:
    return list(map(statistics.median, samples))


def paired_ratios(above: Samples, below: Samples) -> list[float]:
    """Returns the median of the rounds' own ratios, for each size.

    A host that moves the cores about changes all times twofold. Two medians might then come from different
    places, while one round's samples are taken within moments.
    """
    return medians([list(map(operator.truediv, *rounds)) for rounds in zip(above, below, strict=True)])


def ratio_row(label: str, ratios: list[float]) -> str:
    label = f"**{label}** (geometric mean {statistics.geometric_mean(ratios):.2f})"
    return row(label, [f"{ratio:.2f}" for ratio in ratios])


def _is_peer(name: str) -> bool:
    return name not in ("symmcomm", "heap", "copy") and not RECIPES[name].revision


def _over_fastest_peer(times: dict[str, Samples], ours: str) -> list[float]:
    by_peer = (paired_ratios(times[name], times[ours]) for name in filter(_is_peer, times))
    return [min(column) for column in zip(*by_peer, strict=True)]


def _times(results: Results, case: Case) -> dict[str, Samples]:
    return {name: times for (name, kind), times in results.microseconds.items() if kind == case}


def verdicts(results: Results) -> dict[str, bool]:
    """Returns each target that this run can judge, in words, and whether it was met."""
    found = {}
    for loop, (on_average, everywhere) in TARGETS.items():
        times = _times(results, Case("all_reduce", loop, "float32"))
        if not (ours := times.get("symmcomm")):
            continue
        releases = (name for name in times if RECIPES[name].revision)
        rivals = {RECIPES[name].title: (paired_ratios(times[name], ours), 1.0, 1.0) for name in releases}
        if fastest := _over_fastest_peer(times, "symmcomm"):
            rivals["the fastest peer"] = fastest, on_average, everywhere
        for title, (ratios, mean_limit, limit) in rivals.items():
            mean, least = statistics.geometric_mean(ratios), min(ratios)
            words = f"{LOOPS[loop].capitalize()}, {title} takes {mean:.2f} times as long on average"
            words += f" (target {mean_limit}), and at least {least:.2f} times ({limit})"
            found[words] = mean >= mean_limit and least >= limit
    return found


def table(results: Results, case: Case) -> list[str]:
    times = _times(results, case)
    lines = [
        row(str(case), [size_name(size) for size in results.sizes]),
        "|---" + "|--:" * len(results.sizes) + "|",
    ]
    for name, values in times.items():
        cells = [f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}" for value in medians(values)]
        lines.append(row(f"{RECIPES[name].title} ({results.versions[name]})", cells))
    for name in ("symmcomm", "heap"):
        if name in times and (ratios := _over_fastest_peer(times, name)):
            lines.append(ratio_row(f"fastest peer / {RECIPES[name].title}", ratios))
    return lines


def markdown(results: Results) -> str:
    lines = [f"Microseconds per call, {results.world} ranks on {hardware()}.", ""]
    for case in dict.fromkeys(case for _, case in results.microseconds):
        lines += [*table(results, case), ""]
    loads = ", ".join(f"{RECIPES[name].title} {load:.1%}" for name, load in results.waiting_load.items())
    lines += [f"{words}: {'met' if met else 'MISSED'}." for words, met in verdicts(results).items()]
    return "\n".join([*lines, f"Share of a core used while waiting a second: {loads}.", *results.remarks])


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    styles = {"symmcomm": {"color": "black", "linewidth": 2.5}, "copy": {"color": "grey", "linestyle": ":"}}
    case = next(iter(results.microseconds))[1]
    for (name, kind), values in results.microseconds.items():
        if kind == case:
            style = styles.get(name, {})
            axes.loglog(results.sizes, medians(values), marker=".", label=RECIPES[name].title, **style)
    axes.set_xticks(results.sizes, [size_name(size) for size in results.sizes])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.set(xlabel="message size", ylabel="microseconds per call (lower is better)")
    axes.set_title(f"{case}, from Python\n{results.world} ranks on {hardware()}")
    axes.grid(alpha=0.3)
    figure.legend(frameon=False, loc="outside right center")
    figure.savefig(path, dpi=110)
