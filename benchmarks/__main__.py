"""Runs the benchmarks, or those named, and prints one Markdown table."""

import argparse
import multiprocessing
import pkgutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.harness import Row, measure


def _line(row: Row) -> str:
    target = f"≤ {row.at_most:g}" if row.at_most else f"≥ {row.at_least:g}" if row.at_least else ""
    figures = [
        f"{value:,.{2 if value < 100 else 0}f} {row.unit}" for value in (row.ours, row.theirs)
    ]
    cells = [row.what, figures[0], row.baseline, figures[1], f"{row.ratio:.3f}", target]
    return f"| {' | '.join(cells)}{'' if row.met else ' **missed**'} |"


def main() -> None:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    names = [m.name.removeprefix("bench_") for m in modules if m.name.startswith("bench_")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(names)}")
    chosen = parser.parse_args().names or names
    if unknown := set(chosen) - set(names):
        parser.error(f"no benchmark {unknown.pop()}; there are {', '.join(names)}")
    print("| what | ours | baseline | its figure | ratio | target |\n|---|--:|---|--:|--:|---|")
    all_met = True
    for name in chosen:
        try:
            # Each in a new process: memory that an earlier one had freed would hide a leak.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rows = process.submit(measure, name).result()
            for row in rows:
                print(_line(row), flush=True)
                all_met &= row.met
        except FileNotFoundError as error:
            print(f"{name} did not run: {error}", file=sys.stderr)
            all_met = False
    sys.exit(not all_met)


if __name__ == "__main__":
    main()
