"""The contenders: how each is built, installed and run."""
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

HERE = Path(__file__).resolve().parent
SCRIPTS = HERE.parent.parent / "scripts"
MIB = 1 << 20
OURS, UPSTREAM, UCX, BARE, MPICH = "rfabric", "libfabric 2.6", "UCX 1.22", "Bare", "MPICH's own"
ONE_THREAD, SHALLOW, PLAIN = "rfabric, FI_THREAD_DOMAIN", "rfabric, 1,000 deep", "rfabric, not encrypted"
C_API, NIXL_UPSTREAM, NIXL_UCX = "rfabric, from C", "NIXL on libfabric 2.6", "NIXL on UCX"
ON_SHM, ALONE = "rfabric, shm", "rfabric, one thread"
# NIXL's program has its memory from numpy, which asks for huge pages. This has malloc ask too.
HUGE_PAGES = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"
UCX_TRANSPORTS = {"tcp": "tcp,self", "shm": "sm,self"}

Command = list[object]


@dataclass
class Rig:
    work: Path
    peers: Path
    ours: Path

    def build(self) -> None:
        found = [f"-I{self.peers}/include", f"-L{self.peers}/lib", f"-Wl,-rpath,{self.peers}/lib"]
        programs = {"fabric": ["-O2", "-lfabric"], "floor": ["-O2"], "ucx": ["-O2", *found, "-lucp", "-lucs"],
                    "mpi": ["-O3", *found, "-lmpi"], "depth": ["-O2", "-lfabric"],
                    "threads": ["-O2", "-pthread", "-lfabric"]}
        for name, flags in programs.items():
            subprocess.run(["cc", "-o", str(self.work / name), str(HERE / f"{name}.c"), *flags], check=True)
        (self.work / "libfabric.so.1").symlink_to(self.ours)

    def nixl_on(self, library: Path, *sizes: int) -> Command:
        """Its libfabric back-end cannot use upstream's shm, so tcp is the best that it has on one host too."""
        settings = [f"LD_LIBRARY_PATH={self.work}/cuda", f"LD_PRELOAD={library}/libfabric.so.1", "FI_PROVIDER=tcp"]
        # It cannot listen where there is only loopback. Traffic to this address stays on loopback all the same.
        interface = ("ip link add name near type veth peer name far && ip addr add 192.0.2.1/24 dev near"
                     ' && ip link set near up && ip link set far up && exec env "$@"')
        return ["sh", "-c", interface, "sh", *settings, *self.nixl_program("LIBFABRIC", *sizes)]

    def nixl(self, provider: str, size: int) -> dict[str, Command]:
        # Its UCX back-end does not start on shared memory alone.
        transports = {"tcp": "tcp,self", "shm": "sm,tcp,self"}[provider]
        return {NIXL_UPSTREAM: self.nixl_on(self.peers / "lib", size),
                NIXL_UCX: [f"UCX_TLS={transports}", *self.nixl_program("UCX", size)]}

    def nixl_program(self, *arguments: object) -> Command:
        return [self.work / "nixl/bin/python", HERE / "nixl_pages.py", *arguments]

    def install(self, peer: str) -> None:
        prefix = subprocess.run([SCRIPTS / "peer", peer], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
        (self.work / peer).symlink_to(prefix)

    def install_nixl(self) -> None:
        self.install("nixl")
        (self.work / "cuda").mkdir()
        for name in ("libcuda.so.1", "libcudart.so.12"):
            subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{name},--default-symver", "-o", self.work / "cuda" / name,
                            HERE.parent.parent / "tests/clients/no_cuda.c"], check=True)

    def fabric(self, *arguments: object) -> dict[str, Command]:
        # Upstream's shm refuses the deep queue's receives otherwise.
        deep = ["FI_SHM_RX_SIZE=4096"] * ("deep" in arguments)
        return {OURS: [f"LD_LIBRARY_PATH={self.work}", self.work / "fabric", *arguments],
                UPSTREAM: [f"LD_LIBRARY_PATH={self.peers}/lib", *deep, self.work / "fabric", *arguments]}

    def pinned_pair(self) -> Command:
        return [self.peers / "bin/mpiexec", "-bind-to", "hwthread", "-n", 2]

    def mpi(self, provider: str, test: str, launch: Command) -> dict[str, Command]:
        return self.mpich(provider, [*launch, self.work / "mpi", test])

    def mpich(self, provider: str, job: Command) -> dict[str, Command]:
        ofi = ["MPIR_CVAR_NOLOCAL=1", "MPIR_CVAR_CH4_NETMOD=ofi", f"FI_PROVIDER={provider}", *job]
        ucx = ["MPIR_CVAR_CH4_NETMOD=ucx", f"UCX_TLS={UCX_TRANSPORTS[provider]}", *job]
        return {OURS: [f"LD_PRELOAD={self.work}/libfabric.so.1", *ofi], UPSTREAM: ofi,
                UCX: ["MPIR_CVAR_NOLOCAL=1", *ucx], **({MPICH: ucx} if provider == "shm" else {})}


def sized(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size >> 10} KiB" if size >= 1024 else f"{size} B"


def output_of(who: str, command: Command, seconds: int = 30) -> Optional[str]:
    """A failure of ours ends the comparison. A rival's is told, and gives no output."""
    words = [str(word) for word in [SCRIPTS / "isolated", seconds, "env", *command]]
    done = subprocess.run(words, capture_output=True, text=True)
    if not done.returncode:
        return done.stdout
    print(f"{who} failed with status {done.returncode}: {' '.join(words)}\n{done.stderr}", file=sys.stderr)
    if who.startswith(OURS):
        sys.exit(2)
    return None
