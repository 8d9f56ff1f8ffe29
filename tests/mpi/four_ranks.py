"""Every rank trades checked messages with every other, and works on their memory."""

import os

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size

for count in (1, 1000, 300_000):
    outgoing = np.concatenate([np.arange(count) + 10 * rank + peer for peer in range(size)])
    incoming = np.empty_like(outgoing)
    world.Alltoall(outgoing, incoming)
    assert (incoming == np.concatenate([np.arange(count) + 10 * peer + rank for peer in range(size)])).all()

memory = np.zeros(size + 1, dtype=np.int64)
window = MPI.Win.Create(memory, memory.itemsize, comm=world)
values = np.array([rank + 1], dtype=np.int64)
window.Fence()
for peer in range(size):
    window.Put(values, peer, target=rank)
    window.Accumulate(values, peer, target=size)
window.Fence()
window.Free()
assert list(memory) == [*range(1, size + 1), size * (size + 1) // 2]

namespaces = set(world.allgather(os.readlink("/proc/self/ns/net")))
if rank == 0:
    print(f"{size} ranks in {len(namespaces)} namespaces agree")
