"""Other projects' benchmarks, at every size from 8 bytes to 4 MiB, on rfabric and on libfabric."""
import statistics
from dataclasses import dataclass
from typing import Iterator

from rig import OURS, UPSTREAM, Command, Rig, output_of, sized

# The least speed-up that any size may have.
TARGET = 0.95
POWERS = range(3, 23)

# A figure for each size.
Curve = dict[int, float]


@dataclass
class Sweep:
    name: str
    commands: dict[str, Command]
    column: int  # That of the time, in the lines that start with a size.

    def times(self, who: str) -> Curve:
        lines = [line.split() for line in (output_of(who, self.commands[who], 120) or "").splitlines()]
        return {int(words[0]): float(words[self.column]) for words in lines if words and words[0].isdigit() and int(words[0])}


def every(rig: Rig) -> Iterator[Sweep]:
    for provider in ("tcp", "shm"):
        # The time of the slower rank, where it gives several.
        for test, column in (("PingPong", 2), ("Exchange", 3), ("Allreduce", 3)):
            # Intel's program runs on MPICH, which has the same ABI.
            program = [rig.work / "intel-mpi/bin/IMB-MPI1", test, "-msglog", f"{POWERS[0]}:{POWERS[-1]}", "-iter", "5000,200"]
            commands = rig.mpich(provider, [*rig.pinned_pair(), "-genv", "LD_LIBRARY_PATH", rig.peers / "lib", *program])
            yield Sweep(f"IMB {test}, {provider}", commands, column)
    sizes = [1 << power for power in (*POWERS[::2], POWERS[-1])]
    yield Sweep("NIXL writes, tcp", {OURS: rig.nixl_on(rig.work, *sizes), UPSTREAM: rig.nixl_on(rig.peers / "lib", *sizes)}, 1)


def run_table(sweeps: list[Sweep], runs: int) -> dict[str, Curve]:
    """Prints the sweeps as they are timed, and gives the speed-ups of those that libfabric could run."""
    print(f"| Benchmark | Geometric mean | Most | Least | At | Target |\n|---|{'--:|' * 5}")
    curves = {}
    for sweep in sweeps:
        turns = [(sweep.times(OURS), sweep.times(UPSTREAM)) for _ in range(runs)]
        turns = [(ours, theirs) for ours, theirs in turns if theirs]
        if not turns:
            print(f"| {sweep.name} | {UPSTREAM} fails | | | | {TARGET} |", flush=True)
            continue
        curve = {size: statistics.median(theirs[size] / ours[size] for ours, theirs in turns) for size in turns[0][0]}
        worst = min(curve, key=curve.__getitem__)
        stress = "**" * (curve[worst] < TARGET)
        print(f"| {sweep.name} | {statistics.geometric_mean(curve.values()):.2f} | {max(curve.values()):.2f} "
              f"| {stress}{curve[worst]:.2f}{stress} | {sized(worst)} | {TARGET} |", flush=True)
        curves[sweep.name] = curve
    print()
    return curves
