//! Tries the cache on real memory, for `rfabric doctor`.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use super::obstacle::Obstacle;
use super::process::Cache;
use super::scratch::Scratch;
use super::{Device, ProtectionDomain, Refusal, whole_pages};
use crate::{Access, ErrorKind, Fault, Result};

/// It is not zero, so it lies in the program's file.
static DATA: AtomicU8 = AtomicU8::new(1);

/// A device that pins nothing.
struct Dummy;

impl Device for Dummy {
    type Registration = ();

    fn describe(&self) -> String {
        "the cache's trial".to_owned()
    }

    unsafe fn register(&self, _pages: Range<usize>, _access: Access) -> Result<(), Refusal> {
        Ok(())
    }
}

/// What limits a cache that works, or why it does not.
pub(super) fn run(cache: &'static Cache) -> Result<Vec<Fault>> {
    let domain = ProtectionDomain::shared("trial", || Ok(Dummy))?;
    // SAFETY: the device touches no memory.
    let acquire = |pages: &Range<usize>| unsafe { domain.acquire(pages.clone(), Access::SEND) };
    let cached = |pages: &Range<usize>| {
        cache.watch(pages).map_err(Obstacle::fault)?;
        // A fault between two uses may cost a registration, and the first uses take some.
        let mut last = acquire(pages)?;
        for _ in 0..10 {
            let earlier = std::mem::replace(&mut last, acquire(pages)?);
            if Arc::ptr_eq(&earlier.0, &last.0) {
                return Ok(last);
            }
        }
        Err(broken("a buffer that was used again was registered again"))
    };

    let scratch = Scratch::new().map_err(|error| Fault::system("cannot map a page to try the cache on", error))?;
    let before = cached(&scratch.pages())?;
    scratch.advise(libc::MADV_DONTNEED).map_err(|error| Fault::system("cannot discard a page", error))?;
    if Arc::ptr_eq(&before.0, &acquire(&scratch.pages())?.0) {
        return Err(broken("a page was discarded, and its registration was used again"));
    }

    let data = DATA.as_ptr().addr();
    let mut limits = Vec::from_iter(cached(&whole_pages(data..data + 1)?).err().map(crate::Error::into_fault));
    if cache.guards().is_some_and(|guards| !guards.are_marked()) {
        limits.push(Obstacle::Guards.fault());
    }
    Ok(limits)
}

fn broken(what: &str) -> crate::Error {
    Fault::new(ErrorKind::Unsupported, format!("the registration cache does not work: {what}"))
        .remedy("set FI_MR_CACHE_MONITOR=disabled")
        .into()
}
