"""Two NIXL agents, in two processes, write and read each other's host memory through the LIBFABRIC back-end."""

import multiprocessing
import time

import numpy as np
from nixl_cu12._api import nixl_agent, nixl_agent_config

PAGES, PAGE = 64, 64 << 10


def pattern(seed):
    return np.random.default_rng(seed).integers(0, 256, PAGES * PAGE, dtype=np.uint8)


def wait_until(is_done):
    deadline = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < deadline


def meet(name, memory, pipe):
    agent = nixl_agent(name, nixl_agent_config(backends=["LIBFABRIC"]))
    agent.register_memory([(memory.ctypes.data, memory.nbytes, 0, "")], "DRAM")
    pipe.send((agent.get_agent_metadata(), memory.ctypes.data))
    metadata, address = pipe.recv()
    agent.add_remote_agent(metadata)
    return agent, address


def target(pipe):
    memory = pattern(1)
    agent, _ = meet("target", memory, pipe)
    wait_until(lambda: agent.check_remote_xfer_done("initiator", b"WRITE"))
    pipe.send(bool((memory == pattern(2)).all()))
    pipe.recv()


def initiator(pipe):
    memory = pattern(0)
    agent, address = meet("initiator", memory, pipe)

    def pages(start):
        return agent.get_xfer_descs([(start + index * PAGE, PAGE, 0) for index in range(PAGES)], "DRAM")

    def transfer(kind):
        handle = agent.initialize_xfer(kind, pages(memory.ctypes.data), pages(address), "target", kind.encode())
        assert agent.transfer(handle) != "ERR"
        wait_until(lambda: agent.check_xfer_state(handle) == "DONE")
        agent.release_xfer_handle(handle)

    transfer("READ")
    assert (memory == pattern(1)).all()
    memory[:] = pattern(2)
    transfer("WRITE")
    assert pipe.recv()
    pipe.send(None)


if __name__ == "__main__":
    near, far = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=target, args=(far,), daemon=True)
    child.start()
    initiator(near)
    child.join()
    assert child.exitcode == 0
    print("read and written")
