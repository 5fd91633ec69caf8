"""Run rows of the benchmark and print their table in Markdown."""

import argparse
import pkgutil
import sys
import time
from dataclasses import replace
from fnmatch import fnmatch
from importlib import import_module

import benchmarks
from benchmarks import report
from benchmarks.harness import Row, measure_row

# Modules whose `rows()` make up the table. Each imports its peers only inside a contender.
AREAS = ("training", "inference", "starting", "gpu", "tokenizing", "converting", "serving")


def all_rows() -> list[Row]:
    present = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)}
    return [row for area in AREAS if area in present for row in import_module(f"benchmarks.{area}").rows()]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ROW", help="names or patterns such as 'decode-*'; default: all")
    parser.add_argument("--list", action="store_true", help="show the rows and their peers, and run nothing")
    parser.add_argument("--no-peers", action="store_true", help="run gabctl alone")
    parser.add_argument("--peer", default="*", metavar="PATTERN", help="run only the peers whose names match")
    parser.add_argument("--rounds", type=int, metavar="N", help="rounds for every row, in place of its own number")
    options = parser.parse_args(arguments)

    rows = all_rows()
    for pattern in options.names:
        if not any(fnmatch(row.name, pattern) for row in rows):
            parser.error(f"no row is called {pattern}; see --list")
    rows = [row for row in rows if any(fnmatch(row.name, pattern) for pattern in options.names or ["*"])]
    if options.list:
        for row in rows:
            print(f"{row.name:<22}{'; '.join(peer.name for peer in row.peers)}")
        return 0

    print(report.hardware(), report.HEADER, sep="\n\n", flush=True)
    failed = False
    for row in rows:
        peers = [peer for peer in row.peers if not options.no_peers and fnmatch(peer.name, options.peer)]
        began = time.monotonic()
        try:
            samples = measure_row(replace(row, peers=peers, rounds=options.rounds or row.rounds))
        except RuntimeError as error:
            print(f"{row.name} failed: {error}", file=sys.stderr)
            failed = True
            continue
        for line, everyone in report.lines(row, samples):
            print(f"{row.name} ({time.monotonic() - began:.0f} s): {everyone}", file=sys.stderr)
            print(line, flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
