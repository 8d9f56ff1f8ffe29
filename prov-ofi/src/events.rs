//! The library's event queues. Each has a thread that passes its events on, because rfabric's fill
//! with no reading.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use fabric_abi::{
    FI_CONNECTED, FI_CONNREQ, FI_GETWAIT, FI_SHUTDOWN, fi_eq_attr, fi_eq_cm_entry, fi_eq_err_entry, fid, fid_eq,
};
use fabric_core::provider::Reporter;
use fabric_core::sync::{Bell, BiasedLock, spawn_quietly};
use fabric_core::{ErrorKind, Fault, Result, WaitObject};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix_futex_sync::Mutex;

use crate::api;
use crate::connection::{self, Passive};
use crate::domain::OpenFabric;
use crate::object::Fid;

/// The most connection data that is read.
const MAX_DATA_LEN: usize = 4096;
/// The rest between two looks. Transfers can keep the descriptor readable.
const REST: Duration = Duration::from_micros(500);
/// Some providers start to connect only once their queue is read, and give no sign of that.
const LONGEST_SLEEP: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

pub struct Events {
    reader: Arc<Reader>,
    thread: Option<JoinHandle<()>>,
}

/// Who hears of one object's events, and for a passive endpoint the object.
pub type Audience = (Reporter, Option<Arc<Passive>>);

struct Reader {
    fid: Fid<fid_eq>,
    fabric: Arc<OpenFabric>,
    /// Reading moves the endpoints of a domain along, so it counts among that domain's calls.
    lock: Option<Arc<BiasedLock<()>>>,
    /// By the address of each `fid`. It stays locked from a read to the report.
    audiences: Mutex<HashMap<usize, Audience>>,
    is_closing: AtomicBool,
    bell: Bell,
}

#[repr(C)]
struct Entry {
    head: fi_eq_cm_entry,
    data: [u8; MAX_DATA_LEN],
}

impl Events {
    pub fn open(fabric: &Arc<OpenFabric>, lock: Option<Arc<BiasedLock<()>>>) -> Result<Self> {
        let open = |wait: WaitObject| {
            let (mut attr, of) = (fi_eq_attr { wait_obj: wait.0, ..fi_eq_attr::default() }, fabric.fid.as_ptr());
            let _control = fabric.control.lock();
            // SAFETY: the fabric is open, and the attributes outlive the call.
            Fid::open(fabric.api, "fi_eq_open", |out| unsafe {
                call!((*of).ops, eq_open(of, &mut attr, out, null_mut()))
            })
        };
        let bell = Bell::new()?;
        let (fid, can_sleep) =
            open(WaitObject::FD).map(|fid| (fid, true)).or_else(|_| open(WaitObject::NONE).map(|fid| (fid, false)))?;
        let (fabric, audiences) = (fabric.clone(), Mutex::default());
        let reader = Arc::new(Reader { fid, fabric, lock, audiences, is_closing: false.into(), bell });
        let running = reader.clone();
        let thread = spawn_quietly("rfabric-events", move || running.run(can_sleep));
        let thread = thread.map_err(|error| Fault::system("cannot start the thread that reads events", error))?;
        Ok(Self { reader, thread: Some(thread) })
    }

    pub fn as_fid(&self) -> *mut fid {
        self.reader.fid.as_ptr().cast()
    }

    /// Reports the events of `object` from now on, or with `None` stops.
    pub fn set_audience(&self, object: *mut fid, audience: Option<Audience>) {
        let mut audiences = self.reader.audiences.lock();
        let former = match audience {
            Some(audience) => audiences.insert(object.addr(), audience),
            None => audiences.remove(&object.addr()),
        };
        drop((audiences, former));
    }

    /// Has the queue read soon.
    pub fn prompt(&self) {
        self.reader.bell.ring();
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.reader.is_closing.store(true, Ordering::Release);
        self.prompt();
        // A panic there has been printed.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Reader {
    fn run(&self, can_sleep: bool) {
        let (mut object, mut descriptor): (_, RawFd) = (self.fid.as_ptr().cast::<fid>(), -1);
        // SAFETY: the queue is open, and for `FI_WAIT_FD` this command writes one `int`.
        let can_sleep = can_sleep
            && self
                .apart(|| unsafe { call!((*object).ops, control(object, FI_GETWAIT, (&raw mut descriptor).cast())) })
                == 0;
        let fabric = self.fabric.fid.as_ptr();
        while !self.is_closing.load(Ordering::Acquire) {
            while self.pass_one_on() {}
            if can_sleep
                && descriptor >= 0
            // SAFETY: the queue and its fabric are open, and the list has one member.
                && self.apart(|| unsafe { call!((*fabric).ops, trywait(fabric, &mut object, 1)) }) == 0
            {
                // SAFETY: the descriptor lasts as long as the queue.
                let sources = [unsafe { BorrowedFd::borrow_raw(descriptor) }, self.bell.as_fd()];
                let _ = poll(
                    &mut sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)),
                    Some(&LONGEST_SLEEP),
                );
                self.bell.clear();
            }
            if !self.pass_one_on() {
                std::thread::sleep(REST);
            }
        }
    }

    /// Runs `work` apart from the calls on the objects that report here.
    fn apart<R>(&self, work: impl FnOnce() -> R) -> R {
        let _inside = self.lock.as_deref().map(BiasedLock::lock_unbiased);
        let _control = self.fabric.control.lock();
        work()
    }

    /// Returns whether there was an event.
    fn pass_one_on(&self) -> bool {
        let (audiences, queue) = (self.audiences.lock(), self.fid.as_ptr());
        let (mut code, mut entry) = (0, Entry { head: fi_eq_cm_entry::default(), data: [0; _] });
        // SAFETY: the queue is open, and the entry has the stated size.
        let status = self.apart(|| unsafe {
            call!((*queue).ops, read(queue, &mut code, (&raw mut entry).cast(), size_of::<Entry>(), 0))
        });
        if api::is(status, ErrorKind::FailureAvailable) {
            return self.pass_failure_on(&audiences);
        }
        let Ok(len) = usize::try_from(status) else { return false };
        let data = entry.data[..len.saturating_sub(size_of::<fi_eq_cm_entry>()).min(MAX_DATA_LEN)].to_vec();
        // SAFETY: a request comes with an entry for the application to free.
        let described = (code == FI_CONNREQ).then(|| unsafe { self.fabric.api.adopt(entry.head.info) });
        match (code, audiences.get(&entry.head.fid.addr()), described) {
            (_, Some((events, Some(passive))), Some((list, info))) => {
                connection::announce(passive, events, list, info, data)
            }
            (FI_CONNECTED, Some((events, _)), _) => events.connected(data),
            (FI_SHUTDOWN, Some((events, _)), _) => events.shut_down(),
            _ => {}
        }
        true
    }

    fn pass_failure_on(&self, audiences: &HashMap<usize, Audience>) -> bool {
        let (queue, mut data) = (self.fid.as_ptr(), vec![0u8; MAX_DATA_LEN]);
        let mut entry = fi_eq_err_entry {
            err_data: data.as_mut_ptr().cast(),
            err_data_size: data.len(),
            ..fi_eq_err_entry::default()
        };
        // SAFETY: the queue is open, and the buffer has the stated size.
        if self.apart(|| unsafe { call!((*queue).ops, readerr(queue, &mut entry, 0)) }) <= 0 {
            return false;
        }
        data.truncate(if entry.err_data.addr() == data.as_ptr().addr() { entry.err_data_size } else { 0 });
        if let Some((events, _)) = audiences.get(&entry.fid.addr()) {
            let happened =
                format!("the connection failed with error {} (provider's error {})", entry.err, entry.prov_errno);
            events.failed(self.fabric.api.fault(entry.err.saturating_abs(), happened).into(), data);
        }
        true
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // SAFETY: the thread has ended, and whatever was bound to the queue held it.
        self.apart(|| unsafe { self.fid.close(self.fabric.api) });
    }
}
