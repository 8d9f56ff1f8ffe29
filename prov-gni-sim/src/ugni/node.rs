//! The budgets of a node, and the ledger in which its processes record what they hold.
//!
//! A holding is a record lock, as long as the amount held, on the inode of the network namespace.
//! So there is no file to leave behind, and the kernel takes back the share of a killed process.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::{fmt, io};

use fabric_core::system::nonce;
use fabric_core::{ErrorKind, Fault};
use hashbrown::HashMap;

use super::Refusal;
use super::process::Process;

const LEDGER: &str = "/proc/self/ns/net";

/// An offset in the ledger holds, from the top: node, resource, seat, amount.
const AMOUNT_BITS: u32 = 21;
const SEAT_BITS: u32 = 22;
const RESOURCE_BITS: u32 = 2;

/// The column in which a process marks its seat as taken.
const SEATS: i64 = 3;

/// Something that a node has only so many of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    /// One for each registration.
    MemoryDescriptors,
    /// Two for each NIC.
    CompletionQueues,
    /// What Cray's registration cache claims when it is created.
    UdregEntries,
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::MemoryDescriptors => "memory descriptors",
            Self::CompletionQueues => "hardware completion queues",
            Self::UdregEntries => "udreg entries",
        })
    }
}

/// Who shares a budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// All processes on the node.
    Node,
    /// Each process has its own.
    Process,
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Node { "node" } else { "process" })
    }
}

/// The size of each budget. The defaults are those of a job on a Cray XC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Memory descriptors on the node.
    pub memory_descriptors: u32,
    /// Hardware completion queues on the node.
    pub completion_queues: u32,
    /// udreg entries.
    pub udreg_entries: u32,
    /// Who shares the udreg entries. The sources disagree.
    pub udreg_scope: Scope,
}

impl Limits {
    /// The memory descriptors of the whole device.
    pub const MAX_MEMORY_DESCRIPTORS: u32 = 4095;
    /// The completion queues of the whole device.
    pub const MAX_COMPLETION_QUEUES: u32 = 2047;
    /// The most that the ledger can record.
    pub const MAX_UDREG_ENTRIES: u32 = 1 << (AMOUNT_BITS - 1);

    fn of(&self, resource: Resource) -> (u32, Scope) {
        match resource {
            Resource::MemoryDescriptors => (self.memory_descriptors.min(Self::MAX_MEMORY_DESCRIPTORS), Scope::Node),
            Resource::CompletionQueues => (self.completion_queues.min(Self::MAX_COMPLETION_QUEUES), Scope::Node),
            Resource::UdregEntries => (self.udreg_entries.min(Self::MAX_UDREG_ENTRIES), self.udreg_scope),
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self { memory_descriptors: 3686, completion_queues: 2037, udreg_entries: 4096, udreg_scope: Scope::Node }
    }
}

/// A simulated node. Processes in one network namespace that use the same number share it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// Its number, which is also its device's address.
    pub id: u16,
    /// What this process holds the node to.
    pub limits: Limits,
}

/// A claim that did not fit its budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortage {
    /// The node's number.
    pub node: u16,
    /// What ran out.
    pub resource: Resource,
    /// How many there are.
    pub limit: u32,
    /// Who shares them.
    pub scope: Scope,
    /// How many were asked for.
    pub wanted: u32,
    /// How many this process holds.
    pub held: u32,
    /// How many the other processes in the scope hold.
    pub held_by_others: u32,
}

impl From<Shortage> for Fault {
    fn from(Shortage { node, resource, limit, scope, wanted, held, held_by_others }: Shortage) -> Self {
        let others = if scope == Scope::Node { format!(" and others hold {held_by_others}") } else { String::new() };
        let reason = format!(
            "simulated node {node} is out of {resource}: {wanted} more are needed, the limit is {limit} per {scope}, \
             this process holds {held}{others}"
        );
        let kind = if resource == Resource::CompletionQueues { ErrorKind::Busy } else { ErrorKind::NoSpace };
        Self::new(kind, reason)
    }
}

/// A share of a budget, which goes back when this is dropped.
pub struct Claim {
    process: &'static Process,
    node: u16,
    resource: Resource,
    amount: u32,
}

impl Node {
    /// Takes `wanted` of a resource, or none.
    pub fn claim(&self, resource: Resource, wanted: u32) -> Result<Claim, Refusal> {
        let process = Process::current();
        let mut ledger = process.ledger.lock();
        let seat = ledger.seat(self.id)?;
        let (limit, scope) = self.limits.of(resource);
        let held = seat.held[resource as usize];
        let excess = |seat: &Seat| -> io::Result<Option<Shortage>> {
            let held_by_others = if scope == Scope::Node { seat.held_by_others(resource)? } else { 0 };
            let fits = held.saturating_add(held_by_others).saturating_add(wanted) <= limit;
            Ok((!fits).then_some(Shortage { node: self.id, resource, limit, scope, wanted, held, held_by_others }))
        };
        // Each claimant records first and counts afterwards, so of two that race at least one sees both.
        loop {
            if let Some(shortage) = excess(seat).map_err(unusable)? {
                return Err(Refusal::Short(shortage));
            }
            seat.hold(resource, held + wanted).map_err(unusable)?;
            if matches!(excess(seat), Ok(None)) {
                return Ok(Claim { process, node: self.id, resource, amount: wanted });
            }
            seat.hold(resource, held).map_err(unusable)?;
            std::thread::sleep(std::time::Duration::from_micros(nonce() % 200));
        }
    }

    /// How many of a resource all processes on the node hold.
    pub fn in_use(&self, resource: Resource) -> Result<u32, Refusal> {
        let mut ledger = Process::current().ledger.lock();
        let seat = ledger.seat(self.id)?;
        Ok(seat.held[resource as usize].saturating_add(seat.held_by_others(resource).map_err(unusable)?))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.process.is_current()
            && let Ok(seat) = self.process.ledger.lock().seat(self.node)
        {
            // Shortening a lock needs nothing that can run out.
            _ = seat.hold(self.resource, seat.held[self.resource as usize] - self.amount);
        }
    }
}

fn unusable(error: io::Error) -> Refusal {
    Fault::system(format_args!("cannot keep the simulated node's ledger, as locks on {LEDGER}"), error).into()
}

#[derive(Default)]
pub(super) struct Ledger {
    /// Closing any descriptor of it drops every lock of the process, so there is only one.
    file: Option<Arc<File>>,
    seats: HashMap<u16, Seat>,
}

impl Ledger {
    pub fn close_if_idle(&mut self) {
        if self.seats.values().all(|seat| seat.held == [0; 3]) {
            *self = Self::default();
        }
    }

    pub fn is_open(&self) -> bool {
        self.file.is_some()
    }

    fn seat(&mut self, node: u16) -> Result<&mut Seat, Refusal> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(Arc::new(
                fabric_core::system::above_stdio(File::open(LEDGER).map_err(unusable)?.into()).into(),
            )),
        };
        Ok(match self.seats.entry(node) {
            hashbrown::hash_map::Entry::Occupied(taken) => taken.into_mut(),
            hashbrown::hash_map::Entry::Vacant(free) => free.insert(Seat::take(file, node).map_err(unusable)?),
        })
    }
}

/// One process's place in each column of one node.
struct Seat {
    file: Arc<File>,
    node: u16,
    number: i64,
    held: [u32; 3],
}

impl Seat {
    fn take(file: &Arc<File>, node: u16) -> io::Result<Self> {
        for _ in 0..100 {
            let seat = Self { file: file.clone(), node, number: (nonce() % (1 << SEAT_BITS)) as i64, held: [0; 3] };
            let mark = seat.place(SEATS);
            seat.lock(libc::F_SETLK, libc::F_RDLCK, mark, 1)?;
            if seat.other_lock(mark, mark + 1)?.is_none() {
                return Ok(seat);
            }
            seat.lock(libc::F_SETLK, libc::F_UNLCK, mark, 1)?;
        }
        Err(io::Error::other("another program has locked all of it"))
    }

    fn column(&self, column: i64) -> i64 {
        (i64::from(self.node) << RESOURCE_BITS | column) << (SEAT_BITS + AMOUNT_BITS)
    }

    fn place(&self, column: i64) -> i64 {
        self.column(column) | self.number << AMOUNT_BITS
    }

    fn hold(&mut self, resource: Resource, amount: u32) -> io::Result<()> {
        let (start, old, new) = (self.place(resource as i64), self.held[resource as usize].into(), amount.into());
        if new > old {
            self.lock(libc::F_SETLK, libc::F_RDLCK, start, new)?;
        } else if new < old {
            self.lock(libc::F_SETLK, libc::F_UNLCK, start + new, old - new)?;
        }
        self.held[resource as usize] = amount;
        Ok(())
    }

    fn held_by_others(&self, resource: Resource) -> io::Result<u32> {
        let mut sum = 0;
        let mut unsearched = vec![(self.column(resource as i64), self.column(resource as i64) + self.column_len())];
        while let Some((from, to)) = unsearched.pop() {
            if let Some((start, end)) = self.other_lock(from, to)? {
                sum += end - start;
                unsearched.extend([(from, start), (end, to)].into_iter().filter(|(from, to)| from < to));
            }
        }
        Ok(u32::try_from(sum).unwrap_or(u32::MAX))
    }

    fn column_len(&self) -> i64 {
        1 << (SEAT_BITS + AMOUNT_BITS)
    }

    /// Some stretch between `from` and `to` that another process has locked.
    fn other_lock(&self, from: i64, to: i64) -> io::Result<Option<(i64, i64)>> {
        let found = self.lock(libc::F_GETLK, libc::F_WRLCK, from, to - from)?;
        let end = if found.l_len == 0 { to } else { found.l_start.saturating_add(found.l_len).min(to) };
        Ok((i32::from(found.l_type) != libc::F_UNLCK).then_some((found.l_start.max(from), end)))
    }

    fn lock(&self, command: i32, kind: i32, l_start: i64, l_len: i64) -> io::Result<libc::flock> {
        let mut lock = libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start, l_len, l_pid: 0 };
        // SAFETY: both commands take a pointer to this struct.
        let status = unsafe { libc::fcntl(self.file.as_raw_fd(), command, &raw mut lock) };
        if status == 0 { Ok(lock) } else { Err(io::Error::last_os_error()) }
    }
}
