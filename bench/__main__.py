"""The command line of `scripts/bench`."""

import argparse
import os
import sys
from pathlib import Path

from bench import chart, report
from bench.build import build_release
from bench.catalog import BENCHMARKS, SMALL
from bench.errors import BenchError
from bench.rig import ENGINES
from bench.runner import run_benchmark


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"takes a whole number above zero, not {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:<16}{entry.summary}" for name, entry in BENCHMARKS.items())
    listing += f"\n  {'small':<16}all of {', '.join(SMALL)}"
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Builds shutfast and measures it with every default layer on.\n"
        "A missed target is reported; only a run that goes wrong is a failure.",
        epilog=f"benchmarks:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--binary", type=Path, metavar="PATH", help="measure this binary and skip the build")
    add("--only", action="append", choices=[*BENCHMARKS, "small"], metavar="NAME", help="may be repeated")
    add("--user", type=positive, metavar="UID", help="when root: measure as this ordinary user")
    add("--rounds", type=positive, metavar="N", help="instead of each benchmark's own count")
    add("--chart", type=Path, metavar="FILE", help="also draw the figures, as SVG")
    add("--json", action="store_true", help="print one JSON document")
    arguments = parser.parse_args()
    if arguments.user is not None and os.geteuid() not in (0, arguments.user):
        parser.error("only root can use --user")
    if arguments.binary and not (arguments.binary.is_file() and os.access(arguments.binary, os.X_OK)):
        parser.error(f"--binary: {arguments.binary} is not an executable file")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    binary = arguments.binary or build_release()
    machine = report.describe_machine()
    if not arguments.json:
        print(report.machine_text(machine), flush=True)
    results = []
    usual = [name for name, benchmark in BENCHMARKS.items() if benchmark.backend not in ENGINES]
    usual = [name for name in usual if not BENCHMARKS[name].needs_podman]
    chosen = [name for word in arguments.only or usual for name in (SMALL if word == "small" else [word])]
    for name in chosen:
        result = run_benchmark(name, binary, arguments.user, arguments.rounds)
        results.append(result)
        if not arguments.json:
            print(f"\n{report.result_text(result)}", flush=True)
    if arguments.json:
        print(report.as_json(machine, results))
    if arguments.chart:
        arguments.chart.write_text(chart.svg(results))


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"bench: {error}")
