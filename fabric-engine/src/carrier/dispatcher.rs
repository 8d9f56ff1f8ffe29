//! How the workers that share one address pass things to each other.
//!
//! Only the first worker listens. A call names the worker that it is for, and its socket goes to that one's mailbox
//! before anything is read from it.

use std::sync::Arc;

use fabric_core::Address;
use fabric_core::sync::Unshared;
use rustix_futex_sync::Mutex;

use crate::progress::Watcher;

/// The most workers at one address.
pub const MAX_WORKERS: u8 = 64;

/// What one worker has for another.
pub(crate) enum Mail {
    /// A caller of this route.
    Socket(usize, Unshared),
    /// This worker of the endpoint at this address cannot get through, and wants a call.
    CallBack(Address, u8),
    /// The sibling that is named last cannot get through to this worker of the endpoint at this address.
    Enquiry(Address, u8, u8),
    /// That worker has been asked to call, and its endpoint's first has this identity.
    Introduction(Address, u8, u64),
}

struct Mailbox {
    mail: Vec<Mail>,
    watcher: Watcher,
    is_suspended: bool,
    expects_callers: bool,
}

/// One worker's way to the others, for one of its routes.
#[derive(Clone)]
pub struct Dispatcher {
    /// By worker. A number beyond these wraps around.
    mailboxes: Arc<Mutex<Vec<Option<Mailbox>>>>,
    worker: u8,
    route: usize,
}

impl Mailbox {
    fn new(watcher: Watcher) -> Self {
        Self { mail: Vec::new(), watcher, is_suspended: false, expects_callers: false }
    }
}

impl Dispatcher {
    /// That of the first of up to `workers`.
    pub(crate) fn new(workers: u8, watcher: Watcher) -> Self {
        let mailboxes = [Some(Mailbox::new(watcher))].into_iter().chain((1..workers).map(|_| None)).collect();
        Self { mailboxes: Arc::new(Mutex::new(mailboxes)), worker: 0, route: 0 }
    }

    /// That of a new worker, with the lowest number that is free.
    pub(crate) fn add_worker(&self, watcher: Watcher) -> Option<Self> {
        let mut mailboxes = self.mailboxes.lock();
        let worker = mailboxes.iter().position(Option::is_none)?;
        mailboxes[worker] = Some(Mailbox::new(watcher));
        Some(Self { worker: worker as u8, ..self.clone() })
    }

    /// Frees this worker's number, and drops its mail.
    pub(crate) fn remove_worker(&self) {
        self.mailboxes.lock()[usize::from(self.worker)] = None;
    }

    pub(crate) fn on_route(&self, route: usize) -> Self {
        Self { route, ..self.clone() }
    }

    pub(crate) fn worker(&self) -> u8 {
        self.worker
    }

    /// Whether a call to `worker` is for another than this one, and that can take it now.
    pub fn is_elsewhere(&self, worker: u8) -> bool {
        let mailboxes = self.mailboxes.lock();
        let index = usize::from(worker) % mailboxes.len();
        index != usize::from(self.worker) && mailboxes[index].as_ref().is_some_and(|it| !it.is_suspended)
    }

    /// Has that worker's carrier [adopt](super::Carrier::adopt) a caller. If it has gone, the caller tries again.
    pub fn pass(&self, worker: u8, socket: Unshared) {
        self.post(worker, Mail::Socket(self.route, socket));
    }

    pub(crate) fn post(&self, worker: u8, mail: Mail) {
        let mut mailboxes = self.mailboxes.lock();
        let index = usize::from(worker) % mailboxes.len();
        // A checkpointer would refuse a socket that waits here.
        if let Some(mailbox) = mailboxes[index].as_mut().filter(|it| !it.is_suspended) {
            mailbox.mail.push(mail);
            let watcher = mailbox.watcher.clone();
            drop(mailboxes);
            watcher.wake();
        }
    }

    pub(crate) fn post_to_others(&self, mail: impl Fn() -> Mail) {
        let workers = self.mailboxes.lock().len() as u8;
        (0..workers).filter(|&worker| worker != self.worker).for_each(|worker| self.post(worker, mail()));
    }

    pub(crate) fn take_mail(&self) -> Vec<Mail> {
        self.with_own(|mailbox| std::mem::take(&mut mailbox.mail))
    }

    pub(crate) fn set_suspended(&self, is_suspended: bool) {
        self.with_own(|mailbox| mailbox.is_suspended = is_suspended);
    }

    /// Says whether the first worker must listen for this one's sake.
    pub(crate) fn set_expects_callers(&self, expects: bool) {
        if self.with_own(|mailbox| std::mem::replace(&mut mailbox.expects_callers, expects)) != expects {
            let first = self.mailboxes.lock()[0].as_ref().map(|mailbox| mailbox.watcher.clone());
            if let Some(first) = first {
                first.wake();
            }
        }
    }

    pub(crate) fn are_callers_expected(&self) -> bool {
        self.mailboxes.lock().iter().flatten().any(|mailbox| mailbox.expects_callers)
    }

    fn with_own<R: Default>(&self, work: impl FnOnce(&mut Mailbox) -> R) -> R {
        self.mailboxes.lock()[usize::from(self.worker)].as_mut().map(work).unwrap_or_default()
    }
}
