//! Exposing memory that the program already has.

use std::fmt;
use std::ops::{Deref, RangeBounds};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use fabric_core::sync::Deadline;
use fabric_core::{Error, ErrorKind, Fault, Result};
use futures_channel::oneshot;

use crate::blocking::sleep_on;
use crate::memory::{Loan, Memory};
use crate::region::Exposure;
use crate::wording::Called;
use crate::{Endpoint, Region, RemoteKey, Rights, View};

/// A [`Region`] in memory of the program's, which it owns until that is [taken back](Self::revoke).
pub struct OwnedRegion<M> {
    region: Region,
    memory: Revoked<M>,
}

/// Memory that no peer can reach any more. Wait for it or await it: it comes back once the region's last
/// [`View`] has been dropped, and the last transfer that had one has finished.
#[must_use = "dropping it drops the memory"]
pub struct Revoked<M>(oneshot::Receiver<Box<M>>);

/// Why memory could not be exposed, and the memory. `?` turns it into its [`Error`].
#[non_exhaustive]
pub struct NotExposed<M> {
    /// What went wrong.
    pub error: Error,
    /// What was to be exposed, unchanged.
    pub memory: M,
}

/// [Shared bytes](crate::Domain::share) that peers can read. Nothing can change them, so they are a `[u8]` too.
///
/// Dropping it revokes its key at once.
pub struct SharedRegion(Exposure);

impl Endpoint {
    /// As [`expose`](Self::expose), with no copy, for a `Vec`, a `Box`, a writable mapping or anything else that has bytes.
    ///
    /// The region owns `memory`, so the program has no reference to it while a peer may write.
    pub fn expose_owned<M: AsMut<[u8]> + Send + 'static>(
        &self,
        memory: M,
        rights: Rights,
    ) -> Result<OwnedRegion<M>, NotExposed<M>> {
        let (loan, bytes, mut homecoming) = Loan::new(memory);
        // SAFETY: the loan has the only, mutable, borrow of the bytes.
        let memory = unsafe { Memory::new(&self.domain().pool, bytes, true, Box::new(loan)) };
        match memory.and_then(|memory| Exposure::new(self, View::new(memory), rights)).called("expose_owned") {
            Ok(exposure) => Ok(OwnedRegion { region: Region(exposure), memory: Revoked(homecoming) }),
            Err(error) => {
                let memory = homecoming.try_recv().ok().flatten().expect("the refusal has ended the loan");
                Err(NotExposed { error, memory: *memory })
            }
        }
    }

    /// Lets peers read a view of [shared bytes](Self::share), with no copy.
    pub fn expose_shared(&self, bytes: &View) -> Result<SharedRegion> {
        let expose = || {
            if bytes.memory.is_writable {
                let fault = Fault::new(ErrorKind::Invalid, "the view is of a region, whose bytes can change");
                return Err(fault.remedy("give peers a slice of that region's key").into());
            }
            Exposure::new(self, bytes.clone(), Rights::Read).map(SharedRegion)
        };
        expose().called("expose_shared")
    }
}

impl<M> OwnedRegion<M> {
    /// Revokes its key at once, and gives the memory back.
    pub fn revoke(self) -> Revoked<M> {
        drop(self.region);
        self.memory
    }
}

impl<M> Deref for OwnedRegion<M> {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.region
    }
}

impl<M> Revoked<M> {
    /// Waits for the memory; `None` waits for ever. At the timeout it can be waited for again.
    pub fn wait(mut self, timeout: impl Into<Option<Duration>>) -> Result<M, Self> {
        let poll = |waker: &_| Pin::new(&mut self).poll(&mut Context::from_waker(waker));
        sleep_on(Deadline::after(timeout.into()), poll).ok_or(self)
    }
}

impl<M> Future for Revoked<M> {
    type Output = M;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<M> {
        Pin::new(&mut self.0).poll(context).map(|memory| *memory.expect("a loan ends by sending its value home"))
    }
}

impl SharedRegion {
    /// What peers need in order to read it.
    pub fn key(&self) -> RemoteKey {
        self.0.key()
    }

    /// A part of it, as the source of this side's own transfers.
    ///
    /// # Panics
    ///
    /// If `range` reaches beyond the region.
    pub fn view(&self, range: impl RangeBounds<usize>) -> View {
        self.0.view.slice(range)
    }
}

impl Deref for SharedRegion {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the view keeps the bytes, and is not writable.
        unsafe { std::slice::from_raw_parts(self.0.view.bytes.base, self.0.view.len()) }
    }
}

impl<M> From<NotExposed<M>> for Error {
    fn from(refusal: NotExposed<M>) -> Self {
        refusal.error
    }
}

impl<M> fmt::Display for NotExposed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<M> fmt::Debug for NotExposed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<M> std::error::Error for NotExposed<M> {}

impl<M> fmt::Debug for OwnedRegion<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.region.fmt(f)
    }
}

impl<M> fmt::Debug for Revoked<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Revoked").finish_non_exhaustive()
    }
}

impl fmt::Debug for SharedRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedRegion").field("len", &self.len()).finish_non_exhaustive()
    }
}
