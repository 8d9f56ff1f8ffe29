//! Contexts that endpoints share.

use std::sync::Arc;

use fabric_core::provider::{PeerReporter, Service};
use fabric_core::sync::rank::{self, RwLock};
use fabric_core::{
    Addr, Address, Caps, Context, EndpointOption, EndpointType, ErrorKind, Fault, Info, Message, OpFlags, Receive,
    Result, provider,
};
use slab::Slab;

use super::worker::Worker;
use crate::address_table::AddressTable;
use crate::protocol::{ContextId, Membership, Pool};

/// A shared context. One for transmitting is never called: each endpoint's queue grows as needed, so
/// there is nothing to share.
pub(super) struct SharedContext(pub(super) Arc<Sharing>);

pub(super) struct Sharing {
    pool: Arc<Pool>,
    members: RwLock<rank::SharedMembers, Slab<Member>>,
}

struct Member {
    worker: Arc<Worker>,
    ctx: ContextId,
    table: Option<Arc<AddressTable>>,
}

impl SharedContext {
    pub(super) fn new(info: &Info) -> Self {
        let caps = if info.endpoint.kind == EndpointType::MSG { Caps::empty() } else { info.caps };
        Self(Arc::new(Sharing { pool: Arc::new(Pool::new(caps, info.rx.size)), members: RwLock::default() }))
    }
}

impl Sharing {
    /// Adds a member, and returns its number.
    pub(super) fn join(
        &self,
        (worker, ctx): (&Arc<Worker>, ContextId),
        table: Option<Arc<AddressTable>>,
    ) -> Result<usize> {
        let mut members = self.members.write();
        let theirs = members.iter().find_map(|(_, member)| member.table.as_ref());
        if theirs.zip(table.as_ref()).is_some_and(|(theirs, ours)| !Arc::ptr_eq(theirs, ours)) {
            let fault =
                Fault::new(ErrorKind::Invalid, "the shared receive context's endpoints have another address vector");
            return Err(fault.remedy("bind them all to the same one").into());
        }
        Ok(members.insert(Member { worker: worker.clone(), ctx, table }))
    }

    pub(super) fn membership(&self, number: usize, reports_all: bool) -> Membership {
        Membership::new(self.pool.clone(), number, reports_all)
    }

    /// The member is not called again once this returns.
    pub(super) fn leave(&self, number: usize) {
        self.members.write().remove(number);
    }
}

fn no_member() -> Fault {
    Fault::new(ErrorKind::NoCompletionQueue, "no endpoint is there to report it").remedy("bind and enable one first")
}

// SAFETY: a receive is touched only by a member's engine, and every member closes before the context.
unsafe impl provider::Endpoint for SharedContext {
    fn address(&self) -> Result<Address> {
        Err(provider::lacks("address for a shared context"))
    }

    fn enable(&self, _bindings: &provider::Bindings) -> Result<()> {
        Ok(())
    }

    fn option(&self, option: EndpointOption) -> Result<Option<usize>> {
        Ok((option == EndpointOption::MIN_MULTI_RECV).then(|| self.0.pool.min_multi_receive(None)))
    }

    fn set_option(&self, option: EndpointOption, value: usize) -> Result<bool> {
        Ok((option == EndpointOption::MIN_MULTI_RECV).then(|| self.0.pool.min_multi_receive(Some(value))).is_some())
    }

    unsafe fn send(&self, _message: &Message<'_>) -> Result<()> {
        Err(provider::lacks("sends on a shared context"))
    }

    unsafe fn receive(&self, receive: &Receive<'_>) -> Result<()> {
        let members = self.0.members.read();
        if receive.flags.intersects(OpFlags::PEEK | OpFlags::CLAIM) {
            for (asked, (_, member)) in members.iter().enumerate() {
                let is_last = asked + 1 == members.len();
                // SAFETY: the caller vouches for the buffers.
                if unsafe { member.worker.probe(member.ctx, receive, is_last) }? || is_last {
                    return Ok(());
                }
            }
            return Err(no_member().into());
        }
        // SAFETY: the caller's promise is the one that is needed.
        let waiting = unsafe { self.0.pool.post(receive) }?;
        waiting
            .into_iter()
            .filter_map(|number| members.get(number))
            .for_each(|member| member.worker.rematch(member.ctx));
        Ok(())
    }

    fn service(&self) -> Option<&dyn Service> {
        Some(self)
    }

    fn cancel(&self, context: Context) -> Result<()> {
        let members = self.0.members.read();
        let (_, member) = members.iter().next().ok_or_else(no_member)?;
        member.worker.cancel(member.ctx, context);
        Ok(())
    }
}

/// It has only receives. Its members have the peers, and are started each by itself.
impl Service for SharedContext {
    fn start(&self) -> Result<()> {
        Ok(())
    }

    fn commit(&self, context: Context) {
        self.0.members.read().iter().any(|(_, member)| member.worker.commit(member.ctx, context));
    }

    unsafe fn withdraw(&self, context: Context) -> Result<()> {
        let members = self.0.members.read();
        // The first cancels it if it is still posted. If not, a member has taken it by then.
        for (_, member) in members.iter() {
            // SAFETY: the caller's promise is the one that is needed.
            if unsafe { member.worker.withdraw(member.ctx, context) }? {
                break;
            }
        }
        Ok(())
    }

    fn evict(&self, _peer: Addr) -> Result<()> {
        Err(provider::lacks("peers on a shared context"))
    }

    fn caller_address(&self, _caller: Addr) -> Result<Address> {
        Err(provider::lacks("peers on a shared context"))
    }

    fn follow(&self, _reporter: PeerReporter) -> Result<()> {
        Err(provider::lacks("peers on a shared context"))
    }

    fn closes_at_once(&self) -> bool {
        true
    }
}
