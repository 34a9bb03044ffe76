"""Times symmcomm's CPU collectives against Gloo, Open MPI, Intel MPI, DeepSpeed, vLLM and a plain copy.

Every library gets the same pinning, buffers, inputs and timing loop, and its results are checked. The
libraries take turns at each size, round after round, so drift in the machine reaches all alike.
Peers are installed into .venv-peers/ on first use. It fails if a target is missed.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from cpu_peers import launch, report

SAMPLE_S = 0.02
MIN_CALLS = 3
COLD_CALLS = 9  # in a sample; the matmul before each takes milliseconds
SCALES = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def size_in_bytes(text: str) -> int:
    size = int(text[:-1]) * SCALES[text[-1]] if text[-1] in SCALES else int(text)
    if size <= 0 or size % 4:
        raise argparse.ArgumentTypeError(f"{text} is not a positive multiple of 4 bytes")
    return size


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    dtypes, libraries = ["float32", "bfloat16", "float16"], list(launch.RECIPES)
    collectives, loops = ["all_reduce", "all_gather", "reduce_scatter"], list(report.LOOPS)
    sizes = [64 << (4 * step) for step in range(6)]
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=size_in_bytes,
        default=sizes,
        help="of the larger buffer, such as 64 16K 4M",
    )
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument("--collectives", nargs="+", choices=collectives, default=collectives)
    parser.add_argument(
        "--loops",
        nargs="+",
        choices=loops,
        default=loops,
        help="cold: after a matmul that empties the caches, on fresh input, with the ranks starting together;"
        " hot: back to back; rewritten: back to back, on fresh input",
    )
    parser.add_argument("--libraries", nargs="+", choices=libraries, default=libraries)
    parser.add_argument("--releases", nargs="+", default=[], help="commits of symmcomm to time as well")
    parser.add_argument(
        "--starts", type=int, default=3, help="of each library, whose memory then lies elsewhere"
    )
    parser.add_argument("--rounds", type=int, default=3, help="in each start")
    parser.add_argument("--plot", type=Path, help="draw the first table to this file; needs matplotlib")
    options = parser.parse_args()
    if options.collectives != ["all_reduce"] and any(size % (4 * options.ranks) for size in options.sizes):
        parser.error(f"to gather and scatter, each size must be a multiple of {4 * options.ranks} bytes")
    return options


def sample(group: launch.Group, case: report.Case, size: int, calls: int) -> float:
    """Seconds per call on the slowest rank."""
    answers = group.ask("measure", size, *case, calls)
    if not all(right for _, right in answers):
        raise launch.UnavailableError(f"gave a wrong {case.collective} of {size} bytes of {case.dtype}")
    return max(seconds for seconds, _ in answers)


def compare(
    groups: dict[str, launch.Group], options: argparse.Namespace, remarks: list[str]
) -> report.Results:
    """Removes from `groups` each library that fails."""
    samples: dict[tuple[str, report.Case, int], list[float]] = defaultdict(list)
    cases = [*map(report.Case._make, itertools.product(options.collectives, options.loops, options.dtypes))]

    def turns() -> Iterator[tuple[str, report.Case]]:
        """Draws a new order, since a library that always came first would pay for the case before."""
        for case in cases:
            for name, group in random.sample(list(groups.items()), len(groups)):
                if case.dtype in group.dtypes and case.collective in group.collectives:
                    yield name, case

    # Two rounds that are not counted find how many calls fill a sample.
    sizes = options.sizes * (2 + options.rounds)
    for size, (name, case) in ((size, turn) for size in sizes for turn in turns()):
        earlier = samples[name, case, size]
        calls = max(MIN_CALLS, int(SAMPLE_S / statistics.median_low(earlier or [SAMPLE_S])))
        calls = min(calls, COLD_CALLS) if case.loop == "cold" else calls
        try:
            earlier.append(sample(groups[name], case, size, calls))
        except launch.UnavailableError as error:
            remarks.append(f"{launch.RECIPES[name].title} {error}.")
            del groups[name]
    counted = {
        (name, case): [[each * 1e6 for each in samples[name, case, size][2:]] for size in options.sizes]
        for case, name in itertools.product(cases, groups)
        if (name, case, options.sizes[0]) in samples
    }
    loads = {
        name: max(group.ask("wait", 1.0)) for name, group in groups.items() if name not in ("copy", "heap")
    }
    versions = {name: group.version for name, group in groups.items()}
    return report.Results(options.ranks, options.sizes, versions, counted, loads, remarks)


def start_and_compare(options: argparse.Namespace) -> report.Results:
    groups, remarks = {}, []
    with contextlib.ExitStack() as stack:
        for name in options.libraries + options.releases:
            title = launch.RECIPES[name].title
            try:
                groups[name] = stack.enter_context(launch.start(name, options.ranks))
            except launch.UnavailableError as error:
                remarks.append(f"{title} {error}.")
                continue
            lacking = [dtype for dtype in options.dtypes if dtype not in groups[name].dtypes]
            lacking += [each for each in options.collectives if each not in groups[name].collectives]
            if lacking and name != "copy":
                remarks.append(f"{title} was not run on {' or '.join(lacking)}.")
        return compare(groups, options, remarks)


def main() -> int:
    options = parse_arguments()
    for revision in options.releases:
        launch.add_release(revision)
    results = report.merge([start_and_compare(options) for _ in range(options.starts)])
    print(report.markdown(results))
    if options.plot and results.microseconds:
        report.plot(results, options.plot)
    has_failed = "symmcomm" in options.libraries and "symmcomm" not in results.versions
    return int(has_failed or not all(report.verdicts(results).values()))


if __name__ == "__main__":
    sys.exit(main())
