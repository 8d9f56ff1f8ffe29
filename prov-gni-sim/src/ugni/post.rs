//! The description of a transaction: `gni_post_descriptor_t`.

use super::{Amo, MemoryHandle, Return};

/// The remote address and the length of a get are multiples of this.
pub const GET_ALIGNMENT: usize = 4;

/// The part of the NIC that does the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// Fast memory access: the processor stores into a window. Quick to start.
    Fma,
    /// The block transfer engine: DMA, for bulk.
    Bte,
}

/// This side's memory in a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Local {
    /// The first byte.
    pub address: usize,
    /// Its registration. Only the source of an FMA put needs none.
    pub handle: Option<MemoryHandle>,
}

/// What a transaction does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    /// Writes so many bytes.
    Put(Path, Local, usize),
    /// Reads so many bytes.
    Get(Path, Local, usize),
    /// Works on one element by FMA, and may fetch its former value.
    Amo(Amo, Option<Local>),
}

/// A transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Post {
    /// What it does.
    pub transfer: Transfer,
    /// The peer's first byte.
    pub remote_address: u64,
    /// The peer's registration.
    pub remote_handle: MemoryHandle,
}

impl Post {
    pub(super) fn len(&self) -> usize {
        match self.transfer {
            Transfer::Put(_, _, len) | Transfer::Get(_, _, len) => len,
            Transfer::Amo(amo, _) => amo.len,
        }
    }

    pub(super) fn path(&self) -> Path {
        match self.transfer {
            Transfer::Put(path, ..) | Transfer::Get(path, ..) => path,
            Transfer::Amo(..) => Path::Fma,
        }
    }

    /// Where the reply's bytes go.
    pub(super) fn destination(&self) -> Option<Local> {
        match self.transfer {
            Transfer::Put(..) => None,
            Transfer::Get(_, local, _) => Some(local),
            Transfer::Amo(_, result) => result,
        }
    }

    /// What the library refuses before the NIC sees it.
    pub fn check(&self) -> Result<(), Return> {
        let unregistered = self.destination().is_some_and(|local| local.handle.is_none());
        if unregistered
            || self.len() > u32::MAX as usize
            || self.remote_address.checked_add(self.len() as u64).is_none()
        {
            return Err(Return::InvalidParam);
        }
        match self.transfer {
            Transfer::Put(Path::Fma, ..) => Ok(()),
            Transfer::Put(_, Local { handle: None, .. }, _) | Transfer::Put(_, _, 0) | Transfer::Get(_, _, 0) => {
                Err(Return::InvalidParam)
            }
            Transfer::Get(_, _, len) if !(self.remote_address as usize | len).is_multiple_of(GET_ALIGNMENT) => {
                Err(Return::AlignmentError)
            }
            Transfer::Put(..) | Transfer::Get(..) => Ok(()),
            Transfer::Amo(amo, result) => {
                amo.check(self.remote_address)?;
                result.map_or(Ok(()), |result| amo.check(result.address as u64))
            }
        }
    }
}
