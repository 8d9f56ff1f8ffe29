"""Probes and then receives from any source, as MPICH's MPI_Dist_graph_create does.

MPICH keeps a rank's messages to itself apart from the fabric, and moves them only after a probe has
looked. So the probe sees the peer's message, and the receive takes the rank's own.
"""

from mpi4py import MPI

world = MPI.COMM_WORLD
if world.rank == 1:
    world.Send(b"peer", dest=0)
else:
    world.Probe(source=1)
    own = world.Isend(b"self", dest=0)
    probed, received = MPI.Status(), MPI.Status()
    world.Probe(status=probed)
    world.Recv(bytearray(4), status=received)
    world.Recv(bytearray(4))
    own.Wait()
    print(f"the probe saw rank {probed.source}, and the receive took rank {received.source}")
