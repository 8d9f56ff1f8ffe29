//! The sockets of a part that are not rfabric's.

use std::collections::{HashMap, HashSet};
use std::os::fd::AsRawFd;

use procfs::net::{TcpNetEntry, TcpState};
use procfs::process::FDTarget;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, netlink};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::tree::{self, Process};
use crate::Result;

/// The inodes of the Unix sockets whose other end is outside the tree.
pub fn leading_out(tree: &[Process]) -> Result<Vec<u64>> {
    let (held, peers): (HashSet<_>, _) = (tree.iter().flat_map(tree::sockets).collect(), unix_peers()?);
    Ok(held.iter().copied().filter(|inode| peers.get(inode).is_some_and(|peer| !held.contains(peer))).collect())
}

/// Each connected Unix socket's other end, as sock_diag(7) gives them.
fn unix_peers() -> Result<HashMap<u64, u64>> {
    const BY_FAMILY: u32 = 20;
    const SHOW_PEER: u32 = 4;
    let word = |bytes: &[u8], index: usize| Some(u32::from_ne_bytes(*bytes.get(4 * index..)?.first_chunk()?));
    let socket = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, Some(netlink::SOCK_DIAG))?;
    let kind = BY_FAMILY | ((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u32) << 16;
    let request = [40, kind, 0, 0, libc::AF_UNIX as u32, u32::MAX, 0, SHOW_PEER, 0, 0];
    rustix::net::send(&socket, request.map(u32::to_le_bytes).as_flattened(), SendFlags::empty())?;
    let (mut peers, mut bytes) = (HashMap::new(), vec![0; 1 << 16]);
    loop {
        let (len, _) = rustix::io::retry_on_intr(|| rustix::net::recv(&socket, &mut bytes[..], RecvFlags::empty()))?;
        let mut rest = &bytes[..len];
        while let Some((message, more)) = word(rest, 0).and_then(|len| rest.split_at_checked(len.max(16) as usize)) {
            if word(message, 1).is_none_or(|kind| kind & 0xffff != BY_FAMILY) {
                return Ok(peers);
            }
            // The first attribute, if it is UNIX_DIAG_PEER.
            let peer = word(message, 9).filter(|&peer| peer != 0 && word(message, 8) == Some(8 | 2 << 16));
            peers.extend(word(message, 5).map(u64::from).zip(peer.map(u64::from)));
            rest = more;
        }
    }
}

fn connections() -> Vec<TcpNetEntry> {
    let all = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
    all.filter(|entry| entry.state != TcpState::Listen).collect()
}

/// The processes that have a TCP connection.
pub fn connected(tree: &[Process]) -> Vec<i32> {
    let inodes: HashSet<_> = connections().iter().map(|entry| entry.inode).collect();
    tree.iter().filter(|process| !tree::sockets(process).is_disjoint(&inodes)).map(|process| process.pid).collect()
}

/// A CRIU that is killed leaves TCP connections in repair mode, in which they carry nothing.
pub fn end_repair(tree: &[Process]) {
    let inodes: HashSet<_> = connections().iter().map(|entry| entry.inode).collect();
    for process in tree {
        let Some(Ok(pidfd)) = Pid::from_raw(process.pid).map(|pid| pidfd_open(pid, PidfdFlags::empty())) else {
            continue;
        };
        let held = tree::descriptors(process)
            .filter(|it| matches!(it.target, FDTarget::Socket(inode) if inodes.contains(&inode)));
        for socket in held.filter_map(|it| pidfd_getfd(&pidfd, it.fd, PidfdGetfdFlags::empty()).ok()) {
            let off: libc::c_int = 0;
            // SAFETY: the kernel reads one integer.
            unsafe {
                libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_REPAIR, (&raw const off).cast(), 4)
            };
        }
    }
}
