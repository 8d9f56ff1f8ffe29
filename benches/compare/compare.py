#!/usr/bin/env python3
"""Times a libfabric.so beside libfabric 2.6, UCX and MPICH's own paths, and prints Markdown tables.

The contenders of a row take turns, so that a change in the machine's load meets them all.
The exit status is 1 if --check is given and a row misses its target.
"""
import argparse
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Optional

import plot
import sweeps
from rig import (ALONE, BARE, C_API, HUGE_PAGES, MIB, MPICH, NIXL_UCX, NIXL_UPSTREAM, ON_SHM, ONE_THREAD, OURS, PLAIN,
                 SCRIPTS, SHALLOW, UCX, UCX_TRANSPORTS, UPSTREAM, Command, Rig, output_of, sized)

WORKLOADS = {"lat": "latency", "rate": "stream", "deep": "deep queue", "tail": "end of a burst",
             "brief": "brief burst", "fresh": "latency of fresh data", "write": "write", "read": "read",
             "start": "start-up"}
MPI_WORKLOADS = {"pingpong": "ping-pong", "rate": "message rate", "both": "both directions", "fresh": "fresh 1 MiB",
                 "allreduce": "allreduce", "put": "put and flush", "bulk": "put and flush, 8 KiB",
                 "halo": "halo exchange"}

# The least speed-up that each row aims for.
TARGETS = {
    "tcp": [("lat", 8, 1.05), ("lat", 65536, 1), ("rate", 8, 18), ("rate", 4096, 4.5), ("rate", 65536, 1),
            ("rate", MIB, 1.1), ("deep", 8, 25), ("tail", 8, 5), ("brief", 8, 1), ("write", 8, 10), ("write", 4096, 4),
            ("write", 65536, 1.1), ("read", 8, 1), ("start", 8, 2.5)],
    "shm": [("lat", 8, 1.15), ("lat", 4096, 1.15), ("lat", 65536, 1), ("fresh", 65536, 1.5), ("rate", 8, 1.5),
            ("rate", 4096, 1.15), ("rate", MIB, 1.3), ("deep", 8, 1.5), ("tail", 8, 1.3), ("write", 8, 6),
            ("write", 4096, 2), ("write", 65536, 1.15), ("read", 8, 1.5), ("start", 8, 5)],
}
MPI_RATE_TARGETS = {"tcp": 5, "shm": 1.3}


@dataclass
class Row:
    name: str
    commands: dict[str, Command]
    rivals: tuple[str, ...]  # The speed-up is over the fastest of these.
    target: float


def fabric_rows(rig: Rig) -> Iterator[Row]:
    for provider, targets in TARGETS.items():
        for test, size, target in targets:
            commands = rig.fabric(provider, test, size)
            if test not in ("read", "start"):
                commands[UCX] = [f"UCX_TLS={UCX_TRANSPORTS[provider]}", rig.work / "ucx", test, size]
            if (test, size) in (("lat", 8), ("rate", MIB)) or provider == "tcp" and test in ("lat", "rate"):
                commands[BARE] = [rig.work / "floor", provider, test, size]
            name = f"{provider} {WORKLOADS[test]}" + f", {sized(size)}" * (test != "start")
            yield Row(name, commands, (UPSTREAM, UCX), target)


def mpi_rows(rig: Rig) -> Iterator[Row]:
    for provider in TARGETS:
        for test, name in MPI_WORKLOADS.items():
            commands = rig.mpi(provider, test, rig.pinned_pair())
            yield Row(f"MPI {provider} {name}", commands, (UPSTREAM,), MPI_RATE_TARGETS[provider] if test == "rate" else 1)


def hidden_rows(rig: Rig) -> Iterator[Row]:
    two_cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    for provider in TARGETS:
        for test in ("lat", "rate"):
            commands = {OURS: rig.fabric(provider, test, 8, "safe")[OURS], ONE_THREAD: rig.fabric(provider, test, 8)[OURS]}
            yield Row(f"{provider} {WORKLOADS[test]}, FI_THREAD_SAFE", commands, (ONE_THREAD,), 1 / 1.15)
        yield Row(f"{provider} latency in fi_cq_sread", rig.fabric(provider, "lat", 8, "sleep"), (UPSTREAM,), 1)
        for test in ("allreduce", "halo"):
            commands = rig.mpi(provider, test, ["taskset", "-c", two_cores, rig.peers / "bin/mpiexec", "-n", 8])
            commands = {who: commands[who] for who in (OURS, UPSTREAM, UCX)}
            yield Row(f"{provider} {MPI_WORKLOADS[test]}, 8 ranks on 2 cores", commands, (UPSTREAM,), 1)
        commands = rig.mpi(provider, "put", ["taskset", "-c", min(os.sched_getaffinity(0)), rig.peers / "bin/mpiexec", "-n", 2])
        commands = {who: commands[who] for who in (OURS, UPSTREAM, UCX)}
        yield Row(f"{provider} put and flush, 2 ranks on 1 core", commands, (UCX,), 1)
    for test in ("lat", "rate"):
        commands = {OURS: rig.fabric("auto", test, 8)[OURS], ON_SHM: rig.fabric("shm", test, 8)[OURS]}
        yield Row(f"auto {WORKLOADS[test]} within a host", commands, (ON_SHM,), 1 / 1.05)
    for test, name in (("cancel", "cancelling the newest receive"), ("masks", "matching among 17 masks")):
        command: Command = [f"LD_LIBRARY_PATH={rig.work}", rig.work / "depth", "shm", test]
        yield Row(f"{name}, 10,000 deep", {OURS: [*command, 10000], SHALLOW: [*command, 1000]}, (SHALLOW,), 1 / 1.5)


def thread_rows(rig: Rig) -> Iterator[Row]:
    for provider in TARGETS:
        for kind in ("contexts", "connections"):
            command: Command = [f"LD_LIBRARY_PATH={rig.work}", rig.work / "threads", provider, kind]
            yield Row(f"{provider} stream, two threads on {kind}", {OURS: [*command, 2], ALONE: [*command, 1]}, (ALONE,), 1.7)


def encrypted_rows(rig: Rig) -> Iterator[Row]:
    for test, size, target in (("lat", 8, 1 / 1.15), ("rate", MIB, 0.5)):
        plain = rig.fabric("tcp", test, size)[OURS]
        commands = {OURS: ["FI_RFABRIC_ENCRYPT=1", *plain], PLAIN: plain}
        yield Row(f"encrypted tcp {WORKLOADS[test]}, {sized(size)}", commands, (PLAIN,), target)


def passed_through_rows(rig: Rig) -> Iterator[Row]:
    for provider in TARGETS:
        for test in ("lat", "rate"):
            commands = rig.fabric(provider, test, 8)
            commands[OURS] = [f"FI_RFABRIC_UPSTREAM={rig.peers}", *rig.fabric(f"upstream:{provider}", test, 8)[OURS]]
            yield Row(f"passed-through {provider} {WORKLOADS[test]}, 8 B", commands, (UPSTREAM,), 0.98)


def page_rows(rig: Rig) -> Iterator[Row]:
    for provider in TARGETS:
        for size in (4096, 65536):
            name = f"{provider} pages of {sized(size)}"
            ours: dict[str, Command] = {OURS: [HUGE_PAGES, rig.ours.parent / "examples/pages", provider, size]}
            from_c = [HUGE_PAGES, *rig.fabric(provider, "pages", size)[OURS]]
            yield Row(f"{name}, beside C", {**ours, C_API: from_c}, (C_API,), 1 / 1.1)
            yield Row(f"{name}, beside NIXL", {**ours, **rig.nixl(provider, size)}, (NIXL_UPSTREAM, NIXL_UCX), 1)


def time_once(who: str, command: Command) -> float:
    output = output_of(who, command)
    return math.inf if output is None else float(output.split()[-1])


def shown(figure: float, style: str, instead: str) -> str:
    return format(figure, style) if math.isfinite(figure) else instead


def run_table(rows: list[Row], runs: int) -> Iterator[tuple[Row, float]]:
    """Prints the rows as they are timed, and gives the speed-ups of those that a rival could run."""
    everyone = (OURS, UPSTREAM, UCX, BARE, MPICH, ONE_THREAD, ON_SHM, SHALLOW, ALONE, PLAIN, C_API, NIXL_UPSTREAM, NIXL_UCX)
    columns = [who for who in everyone if any(who in row.commands for row in rows)]
    print(f"| Workload | {' | '.join(columns)} | Speed-up | Target |\n|---|{'--:|' * (len(columns) + 2)}")
    for row in rows:
        times = [{who: time_once(who, command) for who, command in row.commands.items()} for _ in range(runs)]
        medians = {who: statistics.median(run[who] for run in times) for who in row.commands}
        best = min((who for who in row.rivals if who in medians), key=medians.__getitem__)
        speedup = statistics.median(run[best] / run[OURS] for run in times)
        cells = " | ".join(shown(medians[who], ",.0f", "fails") if who in medians else "" for who in columns)
        stress = "**" * (speedup < row.target)
        print(f"| {row.name} | {cells} | {stress}{shown(speedup, '.2f', '')}{stress} | {row.target:.3g} |", flush=True)
        if math.isfinite(speedup):
            yield row, speedup
    print()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("pattern", nargs="?", default="", help='a regular expression that picks rows, such as "^shm"')
    parser.add_argument("--runs", type=int, default=5, choices=range(1, 1000), metavar="N")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="the sweeps go beside it, in FILE-sizes.svg")
    arguments = parser.parse_args()
    plot_path: Optional[Path] = arguments.plot
    if not arguments.library.is_file():
        parser.error(f"there is no library at {arguments.library}")
    try:
        pattern = re.compile(arguments.pattern, re.IGNORECASE)
    except re.error as error:
        parser.error(f"{arguments.pattern!r} is no regular expression: {error}")
    peers = subprocess.run([SCRIPTS / "peer", "mpich"], stdout=subprocess.PIPE, text=True)
    if peers.returncode:
        return peers.returncode

    with tempfile.TemporaryDirectory() as work:
        rig = Rig(Path(work), Path(peers.stdout.strip()), arguments.library.resolve())
        kinds = (fabric_rows, mpi_rows, hidden_rows, thread_rows, encrypted_rows, passed_through_rows, page_rows)
        tables = [[row for row in rows(rig) if pattern.search(row.name)] for rows in kinds]
        chosen = [sweep for sweep in sweeps.every(rig) if pattern.search(sweep.name)]
        if not any(tables) and not chosen:
            parser.error(f"no row matches {arguments.pattern!r}")
        rig.build()
        names = [row.name for rows in tables for row in rows] + [sweep.name for sweep in chosen]
        if any("NIXL" in name for name in names):
            rig.install_nixl()
        if any("IMB" in name for name in names):
            rig.install("intel-mpi")
        results = [result for rows in tables if rows for result in run_table(rows, arguments.runs)]
        curves = sweeps.run_table(chosen, arguments.runs) if chosen else {}
    verdicts = [speedup >= row.target for row, speedup in results]
    verdicts += [min(curve.values()) >= sweeps.TARGET for curve in curves.values()]
    print(f"{sum(verdicts)} of {len(verdicts)} targets met. Times are in nanoseconds.")
    if plot_path and results:
        plot_path.write_text(plot.bars("Speed-up of rfabric", [(row.name, speedup) for row, speedup in results]))
    if plot_path and curves:
        plot_path.with_stem(f"{plot_path.stem}-sizes").write_text(plot.curves(f"Speed-up over {UPSTREAM}", curves))
    return int(arguments.check and not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
