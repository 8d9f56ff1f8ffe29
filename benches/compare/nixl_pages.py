"""The `pages` test of fabric.c through NIXL. `nixl_pages.py BACKEND SIZE...` prints each size, and nanoseconds for a page.

Each transfer is prepared once, outside the time.
"""
import importlib
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

PAGES, WARM_ROUNDS, LEAST_ROUNDS, LEAST_SECONDS = 4096, 2, 3, 0.3
# Larger pages are fewer.
MOST_BYTES = 256 << 20


def extent(size: int) -> int:
    return min(PAGES * size, MOST_BYTES)


class Side:
    def __init__(self, rank: int, backend: str, sizes: list[int], pipe: Connection) -> None:
        # They are only in the environment that scripts/peer makes.
        nixl, numpy = importlib.import_module("nixl_cu12._api"), importlib.import_module("numpy")
        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=[backend])
        self.agent, self.other = nixl.nixl_agent(str(rank), config), str(1 - rank)
        self.pool = numpy.ones(extent(max(sizes)) // 8, dtype=numpy.uint64)
        self.agent.register_memory([(self.pool.ctypes.data, self.pool.nbytes, 0, "")], "DRAM")
        pipe.send((self.agent.get_agent_metadata(), self.pool.ctypes.data))
        metadata, self.remote = pipe.recv()
        self.agent.add_remote_agent(metadata)
        cpus = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cpus[rank % len(cpus)]])

    def first_words(self, size: int) -> Any:
        return self.pool[:extent(size) // 8:size // 8]

    def receive(self) -> int:
        while not (notifications := self.agent.get_new_notifs()):
            pass
        return int(notifications[self.other][0])


def take_pages(backend: str, sizes: list[int], pipe: Connection) -> None:
    side = Side(1, backend, sizes, pipe)
    for size in sizes:
        side.pool[:] = 1
        pipe.send(None)
        while number := side.receive():
            if not (side.first_words(size) == number).all():
                sys.exit("a page has not landed")
            side.agent.send_notif(side.other, b"%d" % number)
    pipe.send(None)
    os._exit(0)


def await_target(side: Side, pipe: Connection) -> None:
    while not pipe.poll():
        side.agent.get_new_notifs()
    pipe.recv()


def write_pages(side: Side, size: int) -> float:
    agent, pages = side.agent, extent(size) // size
    local, remote = (agent.get_xfer_descs([(start + index * step % pages * size, size, 0) for index in range(pages)], "DRAM")
                     for start, step in ((side.pool.ctypes.data, 1237), (side.remote, 2741)))
    transfer = agent.initialize_xfer("WRITE", local, remote, side.other)
    number, began = 0, time.perf_counter()
    while number < WARM_ROUNDS + LEAST_ROUNDS or time.perf_counter() - began < LEAST_SECONDS:
        if number == WARM_ROUNDS:
            began = time.perf_counter()
        number += 1
        side.first_words(size)[:] = number + 1
        state = agent.transfer(transfer, b"%d" % (number + 1))
        while state == "PROC":
            state = agent.check_xfer_state(transfer)
        if state != "DONE":
            sys.exit("the transfer has failed")
        side.receive()
    each = (time.perf_counter() - began) * 1e9 / ((number - WARM_ROUNDS) * pages)
    agent.send_notif(side.other, b"0")
    return each


def main() -> None:
    backend, sizes, (near, far) = sys.argv[1], list(map(int, sys.argv[2:])), multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=take_pages, args=(backend, sizes, far), daemon=True).start()
    side = Side(0, backend, sizes, near)
    for size in sizes:
        await_target(side, near)
        print(f"{size} {write_pages(side, size):.1f}", flush=True)
    await_target(side, near)
    # With no CUDA, its UCX back-end crashes at exit.
    os._exit(0)


if __name__ == "__main__":
    main()
