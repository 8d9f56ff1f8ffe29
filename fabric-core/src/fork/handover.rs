//! Deciding whether the parent or the child goes on with the endpoints that were open at a fork.
//!
//! A daemon needs its parent's sockets, and any other child must not keep them open. So the child gets none,
//! and they travel in a Unix socket that both can read. The first to use an endpoint takes them out.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use rustix::process::{Pid, getpid, getppid};

use super::Mutex;
use crate::sync::{detach_quietly, unshared};
use crate::system::above_stdio;

/// For how long after a fork the parent's threads in the background leave its endpoints alone.
pub const GRACE: Duration = Duration::from_millis(100);
/// How long a child waits for its parent either to go or to go on.
const PATIENCE: Duration = Duration::from_secs(1);
/// For how long a child that is no daemon can keep connections open. Their peers must notice a death within a second.
const LEASE: Duration = Duration::from_millis(800);
/// How many descriptors go in one message. The kernel takes 253.
const BATCH: usize = 64;

static MEMBERS: Mutex<Vec<Weak<dyn Heritable>>> = Mutex::new(Vec::new());
static LAST_OFFERED: Mutex<Weak<Handover>> = Mutex::new(Weak::new());
static INHERITED: Mutex<Vec<Weak<Handover>>> = Mutex::new(Vec::new());

/// What a child can take over.
pub trait Heritable: Send + Sync {
    /// Has its next use [claim](Handover::claim) it, which waits for the fork. Gives whether it has peers, whose
    /// job a child could disturb. `None` says that no child can have it.
    fn freeze(&self, handover: &Arc<Handover>) -> Option<bool>;

    /// Forgets a thread that was on its way to a claim when the process forked.
    ///
    /// # Safety
    ///
    /// The caller is the only thread of a new child, and is not inside the member.
    unsafe fn thaw(&self);

    /// What has become of the handover in this process.
    fn settle(self: Arc<Self>, outcome: Outcome);
}

/// Who has the members of a [`Handover`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// This process, which had them before.
    Kept,
    /// This process, which is a child. It has their sockets again.
    Inherited,
    /// Another process.
    Lost,
}

/// Offers `member` to the children that are forked from now on.
pub fn enrol(member: Weak<dyn Heritable>) {
    let mut members = MEMBERS.lock();
    if members.len() == members.capacity() {
        members.retain(|member| member.strong_count() > 0);
    }
    members.push(member);
}

/// The choice that one fork has left open.
pub struct Handover {
    parent: Pid,
    session: libc::pid_t,
    since: Instant,
    /// The process that reads it has won.
    token: OwnedFd,
    sockets: OwnedFd,
    /// The inode of `sockets`.
    inode: u64,
    /// The inode of its other end, which stands in for each socket in a child.
    stand_in: u64,
    contents: OnceLock<Contents>,
    is_settled: rustix_futex_sync::Mutex<bool>,
}

struct Contents {
    members: Vec<Weak<dyn Heritable>>,
    has_peers: bool,
    /// The numbers of the sockets, unless they could not all be sent.
    numbers: Option<Vec<RawFd>>,
}

/// A handover while its fork is under way.
pub(super) struct Offer {
    handover: Arc<Handover>,
    stand_in: OwnedFd,
    members: Vec<Arc<dyn Heritable>>,
}

impl Offer {
    pub(super) fn make() -> Option<Self> {
        let candidates: Vec<_> = MEMBERS.lock().iter().filter_map(Weak::upgrade).collect();
        candidates.first()?;
        // What an earlier child has not taken is offered to this one.
        let earlier = LAST_OFFERED.lock().upgrade().filter(|earlier| earlier.parent == getpid());
        earlier.iter().for_each(|earlier| earlier.claim());
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (stand_in, sockets) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None).ok()?;
        let handover = Arc::new(Handover {
            parent: getpid(),
            session: session(),
            since: Instant::now(),
            token: above_stdio(eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?),
            inode: inode(&sockets)?,
            sockets: above_stdio(sockets),
            stand_in: inode(&stand_in)?,
            contents: OnceLock::new(),
            is_settled: false.into(),
        });
        let freeze = |member: Arc<dyn Heritable>| member.freeze(&handover).map(|has_peers| (member, has_peers));
        let (members, have_peers): (Vec<_>, Vec<_>) = candidates.into_iter().filter_map(freeze).unzip();
        members.first()?;
        let numbers = Some(unshared::numbers().collect::<Vec<_>>())
            .filter(|numbers| numbers.chunks(BATCH).all(|batch| send(&stand_in, batch)));
        let (weak, has_peers) = (members.iter().map(Arc::downgrade).collect(), have_peers.contains(&true));
        handover.contents.get_or_init(|| Contents { members: weak, has_peers, numbers });
        *LAST_OFFERED.lock() = Arc::downgrade(&handover);
        Some(Self { handover, stand_in, members })
    }

    /// In the child. With `is_in_use`, a thread of the parent's has not waited for the fork.
    pub(super) fn receive(self, is_in_use: bool) {
        // SAFETY: the child has one thread, and a member that it was inside has not been frozen.
        self.members.iter().for_each(|member| unsafe { member.thaw() });
        if is_in_use {
            self.members.into_iter().for_each(|member| member.settle(Outcome::Lost));
            return unshared::replace_all(None);
        }
        unshared::replace_all(Some(self.stand_in.as_fd()));
        INHERITED.lock().push(Arc::downgrade(&self.handover));
    }
}

fn send(socket: &OwnedFd, numbers: &[RawFd]) -> bool {
    // SAFETY: the descriptors are only named to the kernel, which refuses one that has just been closed.
    let files: Vec<_> = numbers.iter().map(|&number| unsafe { BorrowedFd::borrow_raw(number) }).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files))
        && net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL).is_ok()
}

/// It is 0 in a container whose session began outside, which no [`Pid`] can hold.
fn session() -> libc::pid_t {
    // SAFETY: it takes no pointer.
    unsafe { libc::getsid(0) }
}

fn inode(descriptor: &OwnedFd) -> Option<u64> {
    rustix::fs::fstat(descriptor).ok().map(|status| status.st_ino)
}

fn has_event(descriptor: &OwnedFd, event: PollFlags) -> bool {
    let mut watched = [PollFd::new(descriptor, event)];
    poll(&mut watched, Some(&Timespec::default())).is_ok() && watched[0].revents().intersects(event)
}

pub(super) fn claim_inherited() {
    let inherited = std::mem::take(&mut *INHERITED.lock());
    for handover in inherited.iter().filter_map(Weak::upgrade) {
        handover.claim();
    }
}

/// In a new child: sees to it that connections end with a parent that dies before anyone has claimed them.
///
/// That takes a thread, because the child may never call the library, and the kernel has no timer that closes a file.
pub(super) fn start_leases() {
    let inherited: Vec<_> = INHERITED.lock().iter().filter_map(Weak::upgrade).collect();
    for handover in inherited.into_iter().filter(|handover| handover.is_leased()) {
        let held = handover.clone();
        if detach_quietly(c"rfabric-fork", move || held.serve_lease()).is_err() {
            handover.discard();
        }
    }
}

impl Handover {
    /// Takes the members unless another process has, and settles them all. No member's lock may be held.
    pub fn claim(&self) {
        let _no_fork = super::defer();
        let mut is_settled = self.is_settled.lock();
        let Some(contents) = self.contents.get().filter(|_| !std::mem::replace(&mut *is_settled, true)) else { return };
        let outcome = match &contents.numbers {
            _ if getpid() == self.parent && self.take_token() => {
                self.discard();

                Outcome::Kept
            }
            Some(numbers)
                if self.may_inherit(contents) && self.holds(numbers) && self.take_token() && self.restore(numbers) =>
            {
                Outcome::Inherited
            }
            _ => Outcome::Lost,
        };
        for member in contents.members.iter().filter_map(Weak::upgrade) {
            member.settle(outcome);
        }
    }

    /// How much is left of the [`GRACE`].
    pub fn grace_left(&self) -> Duration {
        GRACE.saturating_sub(self.since.elapsed())
    }

    /// Whether a child lives that has not started another program.
    pub fn has_heir(&self) -> bool {
        !has_event(&self.sockets, PollFlags::RDHUP)
    }

    /// Whether this child keeps connections open that nobody has claimed, and has not become a daemon.
    fn is_leased(&self) -> bool {
        self.contents.get().is_some_and(|contents| contents.has_peers)
            // A child may close every descriptor, and use the numbers again.
            && inode(&self.sockets) == Some(self.inode)
            && has_event(&self.token, PollFlags::IN)
            && session() == self.session
    }

    fn serve_lease(&self) {
        while self.is_leased() {
            if self.since.elapsed() > LEASE {
                let (_no_fork, _no_claim) = (super::defer(), self.is_settled.lock());
                return self.discard();
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Leaves the sockets to the parent alone. A message that is read without its descriptors closes them.
    fn discard(&self) {
        while net::recv(&self.sockets, &mut [0], RecvFlags::empty()).is_ok_and(|(len, _)| len > 0) {}
    }

    /// Whether these sockets are still there. Once a lease has ended, the token is the parent's alone.
    fn holds(&self, numbers: &[RawFd]) -> bool {
        numbers.is_empty() || rustix::io::ioctl_fionread(&self.sockets).is_ok_and(|len| len > 0)
    }

    fn take_token(&self) -> bool {
        rustix::io::read(&self.token, &mut [0; 8]).is_ok()
    }

    /// Endpoints that have peers go only to a daemon: a child that has left its parent, or has been left.
    fn may_inherit(&self, contents: &Contents) -> bool {
        let (is_daemon, asked_at) = (|| getppid() != Some(self.parent) || session() != self.session, Instant::now());
        while contents.has_peers && !is_daemon() {
            if !has_event(&self.token, PollFlags::IN) || asked_at.elapsed() > PATIENCE {
                return false;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        true
    }

    fn restore(&self, numbers: &[RawFd]) -> bool {
        numbers.chunks(BATCH).all(|batch| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            _ = net::recvmsg(&self.sockets, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC);
            let Some(RecvAncillaryMessage::ScmRights(files)) = control.drain().next() else { return false };
            batch.iter().zip(files).map(|(&number, file)| unshared::restore(number, self.stand_in, file)).count()
                == batch.len()
        })
    }
}
