//! The part of a NIC that works by itself: a thread that reads every socket. It accepts connections,
//! answers transactions, and reports the rest to the NIC's owner.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use fabric_core::sync::{Bell, Deadline, detach_quietly, wait_readable};
use fabric_core::{Fault, Result};
use rustix_futex_sync::{Mutex, MutexGuard};

use super::connections::{Connections, Report};
use super::greeting::Greeting;

pub(super) struct Responder {
    shared: Arc<Shared>,
    /// Disconnects when the thread has let go of `shared`.
    thread: mpsc::Receiver<()>,
}

struct Shared {
    connections: Mutex<Connections>,
    is_stopping: AtomicBool,
    /// Has the thread look at its deadline and at `is_stopping`.
    nudge: Bell,
    /// Rings for a report. The flag spares a poll the system call.
    interrupt: Bell,
    has_reports: AtomicBool,
    on_change: Box<dyn Fn() + Send + Sync>,
}

impl Responder {
    pub fn start(own: Greeting, on_change: Box<dyn Fn() + Send + Sync>) -> Result<Self> {
        let (nudge, interrupt) = (Bell::new()?, Bell::new()?);
        let connections = Connections::new(own, nudge.as_fd())
            .map_err(|error| Fault::system("cannot create an epoll descriptor", error))?;
        let epoll = connections.epoll();
        let (connections, is_stopping, has_reports) = (Mutex::new(connections), false.into(), false.into());
        let shared = Arc::new(Shared { connections, is_stopping, nudge, interrupt, has_reports, on_change });
        let (theirs, (alive, thread)) = (shared.clone(), mpsc::channel());
        let work = move || {
            theirs.run(epoll.as_fd());
            drop((theirs, epoll, alive));
        };
        detach_quietly(c"gni-sim nic", work).map_err(|error| Fault::system("cannot start the NIC", error))?;
        Ok(Self { shared, thread })
    }

    /// Readable while there are reports.
    pub fn interrupt(&self) -> BorrowedFd<'_> {
        self.shared.interrupt.as_fd()
    }

    /// Works on the connections, without waiting for the thread.
    pub fn with<T>(&self, work: impl FnOnce(&mut Connections) -> T) -> T {
        let mut connections = self.shared.connections.lock();
        let retry_at = connections.retry_at();
        let outcome = work(&mut connections);
        if connections.retry_at() != retry_at {
            self.shared.nudge.ring();
        }
        self.shared.publish(connections);
        outcome
    }

    pub fn take_reports(&self) -> Vec<Report> {
        if !self.shared.has_reports.load(Ordering::Acquire) {
            return Vec::new();
        }
        let mut connections = self.shared.connections.lock();
        self.shared.has_reports.store(false, Ordering::Release);
        self.shared.interrupt.clear();
        connections.take_reports()
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, Ordering::SeqCst);
        self.shared.nudge.ring();
        _ = self.thread.recv();
    }
}

impl Shared {
    fn run(&self, epoll: BorrowedFd<'_>) {
        let mut retry_at: Option<Instant> = None;
        while !self.is_stopping.load(Ordering::SeqCst) {
            wait_readable(epoll, Deadline::after(retry_at.map(|due| due.saturating_duration_since(Instant::now()))));
            let mut connections = self.connections.lock();
            connections.serve_ready(|| self.nudge.clear());
            retry_at = connections.retry_at();
            self.publish(connections);
        }
    }

    /// Tells the owner of new reports, and unlocks.
    fn publish(&self, mut connections: MutexGuard<'_, Connections>) {
        if connections.has_reports() && !self.has_reports.load(Ordering::Acquire) {
            self.interrupt.ring();
            self.has_reports.store(true, Ordering::Release);
        }
        let has_changed = connections.take_change();
        drop(connections);
        if has_changed {
            (self.on_change)();
        }
    }
}
