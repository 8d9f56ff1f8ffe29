"""Computes a known answer while a parent suspends and resumes the ranks from outside, at seeded moments.

usage: suspended.py RFABRIC SEED COUNT, which starts the job itself.
"""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

RANKS = 3


def rank_main():
    import numpy
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if os.environ["FI_PROVIDER"] == "gni-sim":
        # There a first message to a suspended process fails.
        for step in range(1, RANKS):
            world.sendrecv(step, (world.rank + step) % RANKS)
        world.Barrier()
    Path(f"draft.{world.rank}").write_text(str(os.getpid()))
    Path(f"draft.{world.rank}").rename(f"pid.{world.rank}")
    counter = numpy.zeros(1, "i8")
    window = MPI.Win.Create(counter, comm=world)
    after, before = (world.rank + 1) % RANKS, (world.rank - 1) % RANKS
    rounds = 0
    while not world.bcast(Path("stop").exists()):
        mine = numpy.arange([1, 100, 3000, 40_000, 200_000][rounds % 5], dtype="i8") + rounds
        theirs, total = numpy.empty_like(mine), numpy.empty_like(mine)
        world.Sendrecv(mine * world.rank, after, recvbuf=theirs, source=before)
        world.Allreduce(mine * world.rank, total)
        assert (theirs == mine * before).all() and (total == mine * sum(range(RANKS))).all()
        window.Lock(after)
        window.Accumulate(numpy.ones(1, "i8"), after)
        window.Unlock(after)
        rounds += 1
    window.Free()
    assert counter[0] == rounds > 0
    if world.rank == 0:
        print("the answer is right")


def operator_main(rfabric, seed, count):
    job = subprocess.Popen(["mpiexec", "-n", str(RANKS), sys.executable, __file__])
    files = [Path(f"pid.{rank}") for rank in range(RANKS)]
    while job.poll() is None and not all(file.exists() for file in files):
        time.sleep(0.001)
    pids, chance = [file.read_text() for file in files], random.Random(seed)
    for _ in range(int(count)):
        time.sleep(chance.uniform(0, 0.03))
        chosen = chance.sample(pids, chance.randint(1, RANKS))
        subprocess.run([rfabric, "suspend", *chosen], check=True)
        time.sleep(chance.uniform(0, 0.005))
        subprocess.run([rfabric, "resume", *chosen], check=True)
    Path("stop").touch()
    sys.exit(job.wait())


if sys.argv[1:]:
    operator_main(*sys.argv[1:])
else:
    rank_main()
