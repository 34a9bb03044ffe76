"""Times symmcomm's CPU all-reduce against Gloo, Open MPI, Intel MPI, DeepSpeed and a plain copy.

Every library gets the same pinning, buffers, inputs and timing loop, and its sums are checked. The
libraries take turns at each size, round after round, so drift in the machine reaches all alike.
Peers are installed into .venv-peers/ on first use.
"""

import argparse
import contextlib
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from cpu_peers import launch, report

SAMPLE_S = 0.02
MIN_CALLS = 3
SCALES = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def size_in_bytes(text: str) -> int:
    size = int(text[:-1]) * SCALES[text[-1]] if text[-1] in SCALES else int(text)
    if size <= 0 or size % 4:
        raise argparse.ArgumentTypeError(f"{text} is not a positive multiple of 4 bytes")
    return size


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    dtypes, libraries = ["float32", "bfloat16", "float16"], list(launch.RECIPES)
    sizes = [64 << (4 * step) for step in range(6)]
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--sizes", nargs="+", type=size_in_bytes, default=sizes, help="such as 64 16K 4M")
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument("--libraries", nargs="+", choices=libraries, default=libraries)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--plot", type=Path, help="draw the first dtype to this file; needs matplotlib")
    return parser.parse_args()


def sample(group: launch.Group, dtype: str, size: int, calls: int) -> float:
    """Seconds per call on the slowest rank."""
    answers = group.ask("measure", dtype, size, calls)
    if not all(right for _, right in answers):
        raise launch.UnavailableError(f"gave a wrong sum for {size} bytes of {dtype}")
    return max(seconds for seconds, _ in answers)


def compare(
    groups: dict[str, launch.Group], options: argparse.Namespace, remarks: list[str]
) -> report.Results:
    """Removes from `groups` each library that fails."""
    samples: dict[tuple[str, str, int], list[float]] = defaultdict(list)
    cases = [(name, dtype) for dtype in options.dtypes for name in groups if dtype in groups[name].dtypes]
    # Two rounds that are not counted find how many calls fill a sample.
    for _ in range(2 + options.rounds):
        for size in options.sizes:
            for name, dtype in cases:
                if name not in groups:
                    continue
                earlier = samples[name, dtype, size]
                calls = max(MIN_CALLS, int(SAMPLE_S / statistics.median_low(earlier or [SAMPLE_S])))
                try:
                    earlier.append(sample(groups[name], dtype, size, calls))
                except launch.UnavailableError as error:
                    remarks.append(f"{launch.RECIPES[name].title} {error}.")
                    del groups[name]
    medians = {
        (name, dtype): [statistics.median(samples[name, dtype, size][2:]) * 1e6 for size in options.sizes]
        for name, dtype in cases
        if name in groups
    }
    loads = {name: max(group.ask("wait", 1.0)) for name, group in groups.items() if name != "copy"}
    versions = {name: group.version for name, group in groups.items()}
    return report.Results(options.ranks, options.sizes, versions, medians, loads, remarks)


def main() -> int:
    options = parse_arguments()
    groups, remarks = {}, []
    with contextlib.ExitStack() as stack:
        for name in options.libraries:
            title = launch.RECIPES[name].title
            try:
                groups[name] = stack.enter_context(launch.start(name, options.ranks))
            except launch.UnavailableError as error:
                remarks.append(f"{title} {error}.")
                continue
            lacking = [dtype for dtype in options.dtypes if dtype not in groups[name].dtypes]
            if lacking and name != "copy":
                remarks.append(f"{title} was not run on {' or '.join(lacking)}.")
        results = compare(groups, options, remarks)
    print(report.markdown(results))
    if options.plot and results.microseconds:
        report.plot(results, options.plot)
    return int("symmcomm" in options.libraries and "symmcomm" not in groups)


if __name__ == "__main__":
    sys.exit(main())
