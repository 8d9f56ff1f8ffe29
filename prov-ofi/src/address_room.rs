//! The buffers in which addresses cross to C.

use std::ffi::c_void;

use fabric_core::{Address, AddressFormat, ErrorKind, Fault, Result};

/// The library decides how much of an address it reads, so there is always room for the longest,
/// and a zero byte to end text.
#[repr(C, align(16))]
struct Room([u8; Address::MAX_LEN + 1]);

impl Room {
    fn new() -> Self {
        Self([0; _])
    }
}

/// Runs `call` with the bytes of `address`, in a room that the library may read to its end.
pub fn lend<R>(address: &Address, call: impl FnOnce(*mut c_void) -> Result<R>) -> Result<R> {
    let (bytes, mut room) = (address.as_bytes(), Room::new());
    check_len(ErrorKind::Invalid, bytes.len())?;
    room.0[..bytes.len()].copy_from_slice(bytes);
    call(room.0.as_mut_ptr().cast())
}

fn check_len(kind: ErrorKind, len: usize) -> Result<()> {
    Fault::above_limit(kind, "addrlen", len, Address::MAX_LEN).map_or(Ok(()), |fault| Err(fault.into()))
}

/// The address that `call` writes. It is given a buffer, and its size to replace with the length.
pub fn fetch(format: AddressFormat, call: impl FnOnce(*mut c_void, &mut usize) -> Result<usize>) -> Result<Address> {
    let (mut room, mut len) = (Room::new(), Address::MAX_LEN);
    call(room.0.as_mut_ptr().cast(), &mut len)?;
    check_len(ErrorKind::TooSmall, len)?;
    Ok(Address::new(format, &room.0[..len]))
}
