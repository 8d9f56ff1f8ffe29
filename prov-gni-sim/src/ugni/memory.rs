//! Memory descriptors: the only way in which the device reaches memory.

use std::ops::Range;
use std::sync::PoisonError;

use fabric_core::Fault;
use fabric_core::system::nonce;
use rustix::mm::{MsyncFlags, msync};

use super::dma::{Dma, SLOTS};
use super::process::Process;
use super::{Amo, Claim, Injector, Node, Refusal, Resource, Return};

/// Registrations are rounded out to pages of this size.
pub const PAGE_LEN: usize = 4096;

/// What a registration allows besides being the source of the process's own transactions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rights {
    /// The process's own transactions may write it.
    pub local_write: bool,
    /// Peers may read it.
    pub remote_read: bool,
    /// Peers may write it.
    pub remote_write: bool,
}

/// Names a registration: the descriptor's index in the low 12 bits, and above them 52 that are drawn at random.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryHandle(pub u64);

impl MemoryHandle {
    fn index(self) -> usize {
        self.0 as usize % SLOTS
    }
}

/// Registered pages. Once this is dropped, the device does not touch them.
pub struct Registration {
    process: &'static Process,
    handle: MemoryHandle,
    pinned: bool,
    _descriptor: Claim,
}

/// While this is held, the device does no atomic operation on the process's memory. Like those of
/// an Aries, its operations are otherwise atomic only among themselves.
pub fn atomic_unit() -> &'static std::sync::Mutex<()> {
    &Process::current().atomic_unit
}

/// How many of this process's registrations so far the host would not [pin](Registration::is_pinned).
pub fn unpinned_registrations() -> u64 {
    Process::current().memory.lock().unpinned
}

impl Registration {
    /// Registers the pages that hold `bytes` under the protection tag `ptag`: `GNI_MemRegister`.
    ///
    /// # Safety
    ///
    /// Whoever gives the handle to a transaction or to a peer answers for what is written through it.
    pub unsafe fn new(
        node: &Node,
        ptag: u8,
        bytes: Range<usize>,
        rights: Rights,
        injector: &Injector,
    ) -> Result<Self, Refusal> {
        let invalid = |what| Return::InvalidParam.because(format_args!("the range {bytes:#x?} {what}"));
        let end = bytes.end.checked_next_multiple_of(PAGE_LEN).filter(|_| !bytes.is_empty());
        let pages = bytes.start / PAGE_LEN * PAGE_LEN..end.ok_or_else(|| invalid("is empty or has no end"))?;
        if !is_mapped(&pages) {
            return Err(invalid("is not all mapped").remedy("register only memory that is allocated").into());
        }
        if injector.refuses_registration() {
            return Err(Refusal::Injected { seed: injector.seed() });
        }
        let descriptor = node.claim(Resource::MemoryDescriptors, 1)?;
        let process = Process::current();
        let (handle, pinned) = process.memory.lock().insert(ptag, pages, rights)?;
        Ok(Self { process, handle, pinned, _descriptor: descriptor })
    }

    /// What transactions name it by.
    pub fn handle(&self) -> MemoryHandle {
        self.handle
    }

    /// Whether the host pinned the pages. If not, the device follows whatever is mapped at their address.
    pub fn is_pinned(&self) -> bool {
        self.pinned
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.process.memory.lock().remove(self.handle);
        }
    }
}

fn is_mapped(pages: &Range<usize>) -> bool {
    let start = pages.start / rustix::param::page_size() * rustix::param::page_size();
    // SAFETY: this kind of msync only looks for holes.
    unsafe { msync(std::ptr::with_exposed_provenance_mut(start), pages.end - start, MsyncFlags::ASYNC) }.is_ok()
}

struct Descriptor {
    handle: MemoryHandle,
    ptag: u8,
    pages: Range<usize>,
    rights: Rights,
    pinned: bool,
}

/// The descriptors of one process.
#[derive(Default)]
pub(super) struct Table {
    dma: Option<Dma>,
    descriptors: Vec<Option<Descriptor>>,
    unpinned: u64,
}

impl Table {
    pub fn close_if_idle(&mut self) {
        self.dma.take_if(|_| self.descriptors.iter().all(Option::is_none));
    }

    pub fn is_open(&self) -> bool {
        self.dma.is_some()
    }

    fn insert(&mut self, ptag: u8, pages: Range<usize>, rights: Rights) -> Result<(MemoryHandle, bool), Refusal> {
        if self.dma.is_none() {
            self.dma = Some(Dma::new().map_err(|error| Fault::system("cannot create the device's pipe", error))?);
            self.descriptors.resize_with(SLOTS, || None);
        }
        let index = self.descriptors.iter().position(Option::is_none).ok_or_else(|| {
            Return::ErrorResource.because(format_args!("this process has {SLOTS} registrations, over all its nodes"))
        })?;
        let handle = MemoryHandle(nonce() / SLOTS as u64 * SLOTS as u64 + index as u64);
        let pinned = self.dma.as_ref().is_some_and(|dma| dma.pin(index as u16, &pages));
        self.unpinned += u64::from(!pinned);
        self.descriptors[index] = Some(Descriptor { handle, ptag, pages, rights, pinned });
        Ok((handle, pinned))
    }

    fn remove(&mut self, handle: MemoryHandle) {
        if let Some((descriptor, dma)) = self.descriptors[handle.index()].take().zip(self.dma.as_ref())
            && descriptor.pinned
        {
            dma.unpin(handle.index() as u16);
        }
    }

    /// The way to `len` bytes at `place`, if its descriptor is live, holds them and `allows` the access.
    fn open(&mut self, place: Place, len: usize, allows: impl Fn(Rights) -> bool) -> Result<Way<'_>, Return> {
        let address = place.address as usize;
        let fits = |descriptor: &&Descriptor| {
            (descriptor.handle, descriptor.ptag) == (place.handle, place.ptag)
                && allows(descriptor.rights)
                && descriptor.pages.start <= address
                && address.checked_add(len).is_some_and(|end| end <= descriptor.pages.end)
        };
        let descriptor = self.descriptors.get(place.handle.index()).and_then(Option::as_ref).filter(fits);
        let (descriptor, dma) = descriptor.zip(self.dma.as_mut()).ok_or(Return::PermissionError)?;
        Ok(Way { dma, slot: descriptor.pinned.then_some(place.handle.index() as u16), address })
    }
}

struct Way<'a> {
    dma: &'a mut Dma,
    slot: Option<u16>,
    address: usize,
}

impl Way<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> Result<(), Return> {
        self.dma.read(self.slot, self.address, bytes).map_err(|_| Return::PermissionError)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), Return> {
        // SAFETY: a way is opened for writing only through a registration that allows it.
        unsafe { self.dma.write(self.slot, self.address, bytes) }.map_err(|_| Return::PermissionError)
    }
}

/// Whose transaction an access belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Local,
    Remote,
}

/// An address in this process, as a transaction names it.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub ptag: u8,
    pub handle: MemoryHandle,
    pub address: u64,
}

impl Place {
    /// Checks all `len` bytes of a transaction before any is moved.
    pub fn check(self, side: Side, writes: bool, len: usize) -> Result<(), Return> {
        Process::current().memory.lock().open(self, len, |rights| allows(rights, side, writes)).map(drop)
    }

    pub fn read(self, side: Side, bytes: &mut [u8]) -> Result<(), Return> {
        Process::current().memory.lock().open(self, bytes.len(), |rights| allows(rights, side, false))?.read(bytes)
    }

    pub fn write(self, side: Side, bytes: &[u8]) -> Result<(), Return> {
        Process::current().memory.lock().open(self, bytes.len(), |rights| allows(rights, side, true))?.write(bytes)
    }

    /// Does a peer's atomic operation, and leaves the former value in `old`.
    pub fn apply(self, amo: &Amo, fetches: bool, old: &mut [u8]) -> Result<(), Return> {
        let _alone = atomic_unit().lock().unwrap_or_else(PoisonError::into_inner);
        let mut table = Process::current().memory.lock();
        let allows = |rights: Rights| (rights.remote_read || !fetches) && (rights.remote_write || !amo.writes());
        let mut way = table.open(self, old.len(), allows)?;
        way.read(old)?;
        let new = &mut [0; 8][..old.len()];
        new.copy_from_slice(old);
        amo.apply(new);
        if new == old { Ok(()) } else { way.write(new) }
    }
}

fn allows(rights: Rights, side: Side, writes: bool) -> bool {
    match (side, writes) {
        (Side::Local, false) => true,
        (Side::Local, true) => rights.local_write,
        (Side::Remote, false) => rights.remote_read,
        (Side::Remote, true) => rights.remote_write,
    }
}
