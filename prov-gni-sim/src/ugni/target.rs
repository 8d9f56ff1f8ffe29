//! What a NIC does for a peer's transaction.

use zerocopy::FromBytes;

use super::memory::{Place, Side};
use super::packet::{self, Request};
use super::{Amo, AmoCommand, MemoryHandle, Return};

/// Does one request, and returns how many bytes it left in `reply`.
pub(super) fn answer(ptag: u8, bytes: &[u8], reply: &mut [u8]) -> Result<usize, Return> {
    let (request, body) = Request::read_from_prefix(bytes).map_err(|_| Return::DescriptorError)?;
    let place = Place { ptag, handle: MemoryHandle(request.handle), address: request.address };
    let reply = reply.get_mut(..request.len.into()).ok_or(Return::DescriptorError)?;
    match request.kind {
        packet::PUT if body.len() != reply.len() => Err(Return::DescriptorError),
        packet::PUT => {
            place.check(Side::Remote, true, request.remaining as usize)?;
            place.write(Side::Remote, body).map(|()| 0)
        }
        packet::GET => {
            place.check(Side::Remote, false, request.remaining as usize)?;
            place.read(Side::Remote, reply).map(|()| reply.len())
        }
        packet::AMO | packet::FETCHING_AMO => {
            let command = AmoCommand::from_code(request.command).ok_or(Return::IllegalOp)?;
            let amo = Amo { command, len: reply.len(), operands: request.operands };
            let fetches = request.kind == packet::FETCHING_AMO;
            amo.check(request.address)?;
            place.apply(&amo, fetches, reply).map(|()| if fetches { amo.len } else { 0 })
        }
        _ => Err(Return::IllegalOp),
    }
}
