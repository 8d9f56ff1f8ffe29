//! Who holds an object open, so that a refused close can say so.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use rustix_futex_sync::Mutex;
use slab::Slab;

use crate::{Error, ErrorKind, Fault, Result, fork, tolerance};

/// How many holders a refusal lists by name.
const LISTED_HOLDERS: usize = 8;

/// What a tolerant process may close while it is held, as upstream's sockets lets it. It lasts as long as its holders.
const CLOSE_EARLY: [&str; 3] = ["fabric", "event queue", "shared transmit context"];
/// What it may leave open. Upstream's tcp has none of these, so programs have never had to close them.
const CLOSE_LATE: [&str; 5] =
    ["scalable endpoint", "transmit context", "receive context", "shared transmit context", "shared receive context"];

/// The serial numbers of the objects that only their holders keep. They are in nobody's way.
static CLOSED: fork::Mutex<BTreeSet<u64>> = fork::Mutex::new(BTreeSet::new());

/// Tells one object from the others of its kind.
#[derive(Clone, Copy)]
struct Label {
    kind: &'static str,
    serial: u64,
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} #{}", self.kind, self.serial)
    }
}

/// An object's identity, and the list of what holds it.
pub(crate) struct Node {
    provider: Arc<str>,
    label: Label,
    holders: Mutex<Slab<Label>>,
    is_closed: AtomicBool,
}

impl Node {
    pub(crate) fn new(provider: Arc<str>, kind: &'static str) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let label = Label { kind, serial: SERIAL.fetch_add(1, Ordering::Relaxed) };
        Self { provider, label, holders: Mutex::default(), is_closed: false.into() }
    }

    /// The node of an object that is opened from this one.
    pub(crate) fn child(&self, kind: &'static str) -> Self {
        Self::new(self.provider.clone(), kind)
    }

    /// The kind and serial number, as a list of holders shows them.
    pub(crate) fn label(&self) -> impl fmt::Display + use<> {
        self.label
    }

    /// Unlike any other object's, and not zero.
    pub(crate) fn serial(&self) -> u64 {
        self.label.serial
    }

    /// Names the failed `call` on this object.
    #[inline(always)]
    pub(crate) fn in_call(&self, call: &'static str) -> impl Fn(Error) -> Error {
        #[inline(always)]
        move |error| if error.is_bare() { error } else { self.name_call(error, call) }
    }

    #[cold]
    fn name_call(&self, error: Error, call: &'static str) -> Error {
        error.during(call, self)
    }

    pub(crate) fn check_close(&self) -> Result<()> {
        let holders = self.holders.lock();
        if holders.is_empty() {
            return Ok(());
        }
        let mut names: Vec<_> = holders.iter().take(LISTED_HOLDERS).map(|(_, label)| label.to_string()).collect();
        if holders.len() > LISTED_HOLDERS {
            names.push(format!("and {} more", holders.len() - LISTED_HOLDERS));
        }
        let fault = Fault::new(ErrorKind::Busy, format!("{} is held by {}", self.label, names.join(", ")));
        let fault = fault.remedy("close what holds it first");
        let mut closed = CLOSED.lock();
        let may_stay = |holder: &Label| {
            closed.contains(&holder.serial)
                || CLOSE_LATE.contains(&holder.kind) && self.label.kind != "scalable endpoint"
        };
        let is_harmless = CLOSE_EARLY.contains(&self.label.kind) || holders.iter().all(|(_, holder)| may_stay(holder));
        if !(is_harmless && tolerance::is_granted()) {
            return Err(Error::from(fault).during("fi_close", self));
        }
        closed.insert(self.label.serial);
        self.is_closed.store(true, Ordering::Relaxed);
        drop((closed, holders));
        tolerance::check("fi_close", fault, "it closes after them")
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if *self.is_closed.get_mut() {
            CLOSED.lock().remove(&self.label.serial);
        }
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.provider, self.label.kind)
    }
}

/// A handle to an object that others can hold.
pub(crate) trait Object: Clone {
    fn node(&self) -> &Node;

    fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self.node(), other.node())
    }
}

/// Keeps an object alive, and on its list of holders.
pub(crate) struct Hold<T: Object> {
    object: T,
    ticket: usize,
}

impl<T: Object> Hold<T> {
    pub(crate) fn new(object: &T, holder: &Node) -> Self {
        Self { object: object.clone(), ticket: object.node().holders.lock().insert(holder.label) }
    }
}

impl<T: Object> Clone for Hold<T> {
    fn clone(&self) -> Self {
        let mut holders = self.object.node().holders.lock();
        let holder = holders[self.ticket];
        Self { object: self.object.clone(), ticket: holders.insert(holder) }
    }
}

impl<T: Object> Deref for Hold<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.object
    }
}

impl<T: Object> Drop for Hold<T> {
    fn drop(&mut self) {
        self.object.node().holders.lock().remove(self.ticket);
    }
}

/// Gives a handle of the form `Handle(Arc<Shared>)`, whose `Shared` has a `node`, its lifecycle.
macro_rules! object {
    ($handle:ident) => {
        impl $crate::lifecycle::Object for $handle {
            fn node(&self) -> &$crate::lifecycle::Node {
                &self.0.node
            }
        }

        impl $handle {
            /// Fails, naming what holds the object, if dropping its handles would not close it.
            pub fn check_close(&self) -> $crate::Result<()> {
                self.0.node.check_close()
            }
        }

        impl std::fmt::Display for $handle {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.node.fmt(f)
            }
        }

        impl std::fmt::Debug for $handle {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(&self.0.node.label(), f)
            }
        }
    };
}

pub(crate) use object;
