//! Closing an endpoint, which may have to wait for its peers, without blocking an executor.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use fabric_core::sync::Deadline;
use fabric_core::{Error, ErrorKind, Fault, Result};
use futures_channel::oneshot;

use crate::background::{self, ExitDelay};
use crate::endpoint::Parts;
use crate::wording::Called;
use crate::{Endpoint, yielding};

/// What an endpoint's handles share. Dropping it closes the endpoint.
pub(crate) struct Handle(ManuallyDrop<Parts>);

impl Handle {
    pub(crate) fn new(parts: Parts) -> Self {
        Self(ManuallyDrop::new(parts))
    }

    fn into_parts(self) -> Parts {
        // SAFETY: the handle is not dropped, so nothing takes them again.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }
}

impl Deref for Handle {
    type Target = Parts;

    #[inline(always)]
    fn deref(&self) -> &Parts {
        &self.0
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle after this.
        let parts = unsafe { ManuallyDrop::take(&mut self.0) };
        let may_block = !yielding::is_executor() && !parts.shared.was_awaited.load(Relaxed);
        parts.close(may_block);
    }
}

impl Parts {
    /// Gives what tells the end, if that is yet to come.
    fn close(self, may_block: bool) -> Option<oneshot::Receiver<()>> {
        self.shared.abandon_batches(self.member);
        // Another libfabric is not known to wait, and may be unloaded next.
        let is_quick = |half: &fabric_core::Endpoint| half.service().is_none_or(|service| service.closes_at_once());
        if may_block || is_quick(&self.raw) && is_quick(&self.receiver) {
            self.close_here();
            return None;
        }
        let exit = ExitDelay::new()?;
        let close = move || {
            self.close_here();
            drop(exit);
        };
        Some(background::spawn(c"rfabric-close", close))
    }

    /// Lets a reactor that is in the middle of its turn finish, so that the operations' memory is free afterwards.
    fn close_here(self) {
        const PATIENCE: Duration = Duration::from_secs(1);
        let Self { raw, receiver, mut shared, .. } = self;
        drop((raw, receiver));
        let waits = shared.open_members.fetch_sub(1, SeqCst) == 1 && !yielding::is_executor();
        let deadline = Deadline::after(Some(if waits { PATIENCE } else { Duration::ZERO }));
        while let Err(still) = Arc::try_unwrap(shared)
            && !deadline.has_passed()
        {
            shared = still;
            std::thread::sleep(Duration::from_micros(50));
        }
    }
}

impl Endpoint {
    /// Closes it, and is ready once what it has reported as sent has left, or has been given up.
    ///
    /// The error is [`ErrorKind::Busy`] if it has other handles, operations or regions. It then closes with the
    /// last of those.
    pub async fn close(self) -> Result<()> {
        let Some(handle) = Arc::into_inner(self.0) else {
            let fault = Fault::new(ErrorKind::Busy, "the endpoint has other handles, operations or regions");
            return Err(Error::from(fault.remedy("drop them first")).called("close"));
        };
        if let Some(closed) = handle.into_parts().close(false) {
            // Without a thread it has closed on this one.
            _ = closed.await;
        }
        Ok(())
    }
}
