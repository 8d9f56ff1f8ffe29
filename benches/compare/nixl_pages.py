"""The `pages` test of fabric.c through NIXL. `nixl_pages.py BACKEND SIZE` prints nanoseconds for each page.

The transfer is prepared once, outside the time.
"""
import importlib
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection

PAGES, WARM_ROUNDS, LEAST_ROUNDS, LEAST_SECONDS = 4096, 2, 3, 0.3


class Side:
    def __init__(self, rank: int, backend: str, size: int, pipe: Connection) -> None:
        # They are only in the environment that scripts/peer makes.
        nixl, numpy = importlib.import_module("nixl_cu12._api"), importlib.import_module("numpy")
        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=[backend])
        self.agent, self.other = nixl.nixl_agent(str(rank), config), str(1 - rank)
        self.pool = numpy.ones((PAGES, size // 8), dtype=numpy.uint64)
        self.agent.register_memory([(self.pool.ctypes.data, self.pool.nbytes, 0, "")], "DRAM")
        pipe.send((self.agent.get_agent_metadata(), self.pool.ctypes.data))
        metadata, self.remote = pipe.recv()
        self.agent.add_remote_agent(metadata)
        cpus = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cpus[rank % len(cpus)]])

    def receive(self) -> int:
        while not (notifications := self.agent.get_new_notifs()):
            pass
        return int(notifications[self.other][0])


def take_pages(backend: str, size: int, pipe: Connection) -> None:
    side = Side(1, backend, size, pipe)
    while number := side.receive():
        if not (side.pool[:, 0] == number).all():
            sys.exit("a page has not landed")
        side.agent.send_notif(side.other, b"%d" % number)
    pipe.send(None)
    os._exit(0)


def write_pages(backend: str, size: int, pipe: Connection) -> float:
    side = Side(0, backend, size, pipe)
    agent = side.agent
    local, remote = (agent.get_xfer_descs([(start + index * step % PAGES * size, size, 0) for index in range(PAGES)], "DRAM")
                     for start, step in ((side.pool.ctypes.data, 1237), (side.remote, 2741)))
    transfer = agent.initialize_xfer("WRITE", local, remote, side.other)
    number, began = 0, time.perf_counter()
    while number < WARM_ROUNDS + LEAST_ROUNDS or time.perf_counter() - began < LEAST_SECONDS:
        if number == WARM_ROUNDS:
            began = time.perf_counter()
        number += 1
        side.pool[:, 0] = number + 1
        state = agent.transfer(transfer, b"%d" % (number + 1))
        while state == "PROC":
            state = agent.check_xfer_state(transfer)
        if state != "DONE":
            sys.exit("the transfer has failed")
        side.receive()
    each = (time.perf_counter() - began) * 1e9 / ((number - WARM_ROUNDS) * PAGES)
    agent.send_notif(side.other, b"0")
    while not pipe.poll():
        agent.get_new_notifs()
    return each


if __name__ == "__main__":
    near, far = multiprocessing.Pipe()
    arguments = sys.argv[1], int(sys.argv[2])
    multiprocessing.get_context("spawn").Process(target=take_pages, args=(*arguments, far), daemon=True).start()
    print(f"{write_pages(*arguments, near):.1f}", flush=True)
    # With no CUDA, its UCX back-end crashes at exit.
    os._exit(0)
