"""Run rows of the benchmark and print their table in Markdown."""

import argparse
import sys
import time
from dataclasses import replace
from fnmatch import fnmatch

from benchmarks import (
    converting,
    engines,
    gpu,
    graphs,
    inference,
    preferences,
    report,
    rewards,
    rounding,
    serving,
    starting,
    tokenizing,
    training,
    tuning,
)
from benchmarks.harness import Row, make_inputs, measure_row
from gabctl.errors import GabError


def all_rows() -> list[Row]:
    areas = (
        engines,
        rounding,
        serving,
        tuning,
        preferences,
        rewards,
        training,
        inference,
        starting,
        gpu,
        graphs,
        tokenizing,
        converting,
    )
    return [row for area in areas for row in area.rows()]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="ROW", help="names or patterns such as 'q8-*'; run in this order; default: all"
    )
    parser.add_argument("--list", action="store_true", help="show the rows and their peers, and run nothing")
    parser.add_argument("--prepare", action="store_true", help="make the rows' input files, and measure nothing")
    parser.add_argument("--no-peers", action="store_true", help="run gabctl alone")
    parser.add_argument("--peer", action="append", metavar="PATTERN", help="run only the peers that match; repeatable")
    parser.add_argument("--rounds", type=int, metavar="N", help="rounds for every row, in place of its own number")
    options = parser.parse_args(arguments)

    rows = all_rows()
    for pattern in options.names:
        if not any(fnmatch(row.name, pattern) for row in rows):
            parser.error(f"no row is called {pattern}; see --list")
    chosen = {row.name: row for pattern in options.names or ["*"] for row in rows if fnmatch(row.name, pattern)}
    if options.list:
        for row in chosen.values():
            print(f"{row.name:<22}{'; '.join(peer.name for peer in row.peers)}")
        return 0
    if options.prepare:
        for row in chosen.values():
            make_inputs(row)
        return 0

    print(report.hardware(), report.HEADER, sep="\n\n", flush=True)
    wanted = [] if options.no_peers else options.peer or ["*"]
    failed, absences = False, set()
    for row in chosen.values():
        peers = [peer for peer in row.peers if any(fnmatch(peer.name, pattern) for pattern in wanted)]
        absences |= {peer.absent for peer in peers if peer.absent}
        present, began = [peer for peer in peers if not peer.absent], time.monotonic()
        try:
            make_inputs(row)
            results = measure_row(replace(row, peers=present, rounds=options.rounds or row.rounds))
        except (RuntimeError, GabError) as error:
            print(f"{row.name} failed: {error}", file=sys.stderr)
            failed = True
            continue
        for line, everyone in report.lines(row, results):
            print(f"{row.name} ({time.monotonic() - began:.0f} s): {everyone}", file=sys.stderr)
            print(line, flush=True)
    for absence in sorted(absences):
        print(f"\n{absence}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
