"""Takes two ranks through each way in which an MPI library uses a fabric, and checks the bytes."""

import os
from array import array

# Open MPI 4 has no windows over a tagged fabric for a program that may use several threads.
os.environ["MPI4PY_RC_THREAD_LEVEL"] = "single"
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, other = world.rank, 1 - world.rank


def pattern(size, seed):
    return (bytes(range(seed, 251)) * (size // 200 + 1))[:size]


for size in 0, 8, 5000, 300_000, 4 << 20:
    room = bytearray(size)
    world.Sendrecv(pattern(size, rank), other, size % 1000, room, other, size % 1000)
    assert room == pattern(size, other)

    room, status = bytearray(size), MPI.Status()
    sending = world.Issend(pattern(size, rank + 2), other, 1)
    world.Probe(MPI.ANY_SOURCE, MPI.ANY_TAG, status)
    world.Recv(room, status.source, status.tag)
    sending.Wait()
    assert (room, status.count) == (pattern(size, other + 2), size)

    sending = world.Isend(pattern(size, rank + 4), other, 2)
    world.Mprobe(other, 2).Recv(room)
    sending.Wait()
    assert room == pattern(size, other + 4)

assert world.allreduce(rank + 1) == 3 and world.allgather(rank) == [0, 1]

memory = array("q", [0, 0])
window = MPI.Win.Create(memory, memory.itemsize, comm=world)
window.Fence()
window.Put(array("q", [rank + 10]), other, 0)
for _ in range(50):
    window.Accumulate(array("q", [1]), 0, 1)
window.Fence()
assert list(memory) == [other + 10, 100 * other]
window.Free()
if rank == 0:
    print(MPI.get_vendor()[0], MPI.get_vendor()[1][0], "agrees")
