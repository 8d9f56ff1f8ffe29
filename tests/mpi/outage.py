"""Sends three messages to the other namespace of two-namespaces, the second while every packet is dropped.

usage: outage.py SECONDS
"""

import os
import subprocess
import sys
import time

import numpy
from mpi4py import MPI

DROP = "table ip outage { chain input { type filter hook input priority 0; iifname != lo drop; }; }"
HEAL = "delete table ip outage"

world = MPI.COMM_WORLD
processes = world.allgather(os.getpid())
sender, receiver = 0, world.size - 1


def filter_both(rules):
    for rank in sender, receiver:
        subprocess.run(["nsenter", "--net", "--target", str(processes[rank]), "nft", rules], check=True)


def wait(request):
    while not request.Test():
        time.sleep(0.01)


if world.rank == sender:
    world.Ssend(numpy.array([1]), receiver)
    filter_both(DROP)
    world.Send(numpy.array([2]), receiver)
    end = time.monotonic() + float(sys.argv[1])
    while time.monotonic() < end:
        world.Iprobe()
        time.sleep(0.01)
    filter_both(HEAL)
    world.Send(numpy.array([3]), receiver)
    # No other rank has anything under way during the outage.
    for rank in range(1, receiver):
        world.Send(numpy.array([0]), rank)
elif world.rank == receiver:
    for number in 1, 2, 3:
        message = numpy.array([0])
        wait(world.Irecv(message, sender))
        assert message[0] == number, f"receive {number} got message {message[0]}"
    print("1, 2 and 3 have arrived")
else:
    wait(world.Irecv(numpy.array([0]), sender))
