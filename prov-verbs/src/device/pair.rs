//! Queue pairs, whose every transition is checked, and address handles.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use fabric_core::{Fault, Result};

use super::queues::data_path;
use super::{Adapter, CompletionQueue, Owned, SharedQueue, creation_fault, errno_of, succeeded};
use crate::check::{self, Transition};
use crate::sys::*;
use crate::{Port, proxy};

/// No driver that states a higher limit refuses this depth.
const SURE_DEPTH: u32 = 128;

/// What a queue pair is made from.
#[derive(Clone)]
pub(crate) struct Shape {
    pub adapter: Arc<Adapter>,
    pub qp_type: u32,
    pub sends: Arc<CompletionQueue>,
    pub receives: Arc<CompletionQueue>,
    pub shared: Option<Arc<SharedQueue>>,
    pub cap: ibv_qp_cap,
}

pub(crate) struct QueuePair {
    raw: Owned<ibv_qp>,
    post_send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> i32,
    post_recv: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32,
    pub number: u32,
    pub state: u32,
    /// The most bytes in an inline request.
    pub inline_max: usize,
    /// With the sizes that the driver has agreed to.
    pub shape: Shape,
}

/// # Safety
///
/// As for the driver's own.
unsafe extern "C" fn post_by_proxy(pair: *mut ibv_qp, first: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> i32 {
    // SAFETY: the pair and its context are live, and the caller waits for the call.
    let post =
        || succeeded(unsafe { (*(*pair).context).ops.post_send.map_or(libc::ENOSYS, |post| post(pair, first, bad)) });
    proxy::run(post).err().map_or(0, |error| error.raw_os_error().unwrap_or(libc::EIO))
}

impl QueuePair {
    /// No query gives the limit on inline data, and the limit on the depth may be lower than the one that is stated.
    /// So both are lowered until the driver agrees.
    pub fn new(mut shape: Shape) -> Result<Self> {
        let (adapter, table) = (&shape.adapter, shape.adapter.table());
        let ops = adapter.context.ops();
        let (post_send, post_recv) = (data_path(ops.post_send, adapter)?, data_path(ops.post_recv, adapter)?);
        let post_send = if adapter.is_soft && proxy::is_needed() { post_by_proxy } else { post_send };
        let mut attr = ibv_qp_init_attr {
            send_cq: shape.sends.raw.as_ptr(),
            recv_cq: shape.receives.raw.as_ptr(),
            srq: shape.shared.as_ref().map_or(null_mut(), |shared| shared.raw.as_ptr()),
            cap: shape.cap,
            qp_type: shape.qp_type,
            ..Default::default()
        };
        // SAFETY: the pair keeps its queues and the protection domain.
        let create = || unsafe { (table.ibv_create_qp)(adapter.pd.as_ptr(), &mut attr) };
        // SAFETY: the pair is new.
        match unsafe { Owned::pinned(create, table.ibv_destroy_qp, &[libc::ENOMEM]) } {
            Ok(raw) => {
                // SAFETY: the pair is live.
                let number = unsafe { (*raw.as_ptr()).qp_num };
                adapter.forget_pair(number);
                shape.cap.max_inline_data = attr.cap.max_inline_data.min(shape.cap.max_inline_data);
                let inline_max = shape.cap.max_inline_data as usize;
                Ok(Self { raw, post_send, post_recv, number, state: IBV_QPS_RESET, inline_max, shape })
            }
            // A caller is told only the start of it, where the sizes would leave no room for the cause.
            Err(error) if error.raw_os_error() == Some(libc::ENOMEM) => {
                let what = "a queue pair, for lack of memory or of queue pairs";
                Err(creation_fault(what, &adapter.context.name, error).into())
            }
            // Some drivers refuse a size and set no errno, which is then that of any call that they have made.
            Err(_) if shape.cap.max_inline_data > 0 => {
                shape.cap.max_inline_data = shape.cap.max_inline_data * 3 / 4;
                Self::new(shape)
            }
            Err(_) if shape.cap.max_send_wr > SURE_DEPTH => {
                shape.cap.max_send_wr /= 2;
                Self::new(shape)
            }
            Err(error) => {
                Err(creation_fault(format!("a queue pair with {:?}", shape.cap), &adapter.context.name, error).into())
            }
        }
    }

    /// Moves it to `attr.qp_state`.
    pub fn modify(&mut self, port: &Port, attr: ibv_qp_attr, mask: u32) -> Result<()> {
        let mask = mask | IBV_QP_STATE;
        let transition = Transition { port, qp_type: self.shape.qp_type, from: self.state, attr: &attr, mask };
        transition.check()?;
        // SAFETY: the pair is live.
        match unsafe { (self.shape.adapter.table().ibv_modify_qp)(self.raw.as_ptr(), &mut { attr }, mask as i32) } {
            0 => self.state = attr.qp_state,
            returned => return Err(transition.refused(errno_of(returned))),
        }
        Ok(())
    }

    /// Learns of a transition that a failure has caused.
    pub fn refresh_state(&mut self) {
        let (mut attr, table) = (ibv_qp_attr::default(), self.shape.adapter.table());
        // SAFETY: the pair is live.
        if unsafe { (table.ibv_query_qp)(self.raw.as_ptr(), &mut attr, IBV_QP_STATE as i32, &mut Default::default()) }
            == 0
        {
            self.state = attr.qp_state;
        }
    }

    /// # Safety
    ///
    /// `first` starts a chain whose memory is the device's until it completes, or for the call if inline.
    #[inline(always)]
    pub unsafe fn post_send(&self, first: *mut ibv_send_wr) -> io::Result<()> {
        // SAFETY: the pair is live, and the caller vouches for the chain.
        succeeded(unsafe { (self.post_send)(self.raw.as_ptr(), first, &mut null_mut()) })
    }

    /// # Safety
    ///
    /// As for [`SharedQueue::post`].
    pub unsafe fn post_receive(&self, first: *mut ibv_recv_wr) -> io::Result<()> {
        // SAFETY: the pair is live, and the caller vouches for the chain.
        succeeded(unsafe { (self.post_recv)(self.raw.as_ptr(), first, &mut null_mut()) })
    }
}

/// The way to one port, for datagrams.
pub(crate) struct AddressHandle {
    pub raw: Owned<ibv_ah>,
    _adapter: Arc<Adapter>,
}

impl AddressHandle {
    pub fn new(adapter: &Arc<Adapter>, port: &Port, mut attr: ibv_ah_attr) -> Result<Self> {
        check::address(port, &attr)?;
        let table = adapter.table();
        // SAFETY: the handle keeps the protection domain.
        let raw = unsafe { Owned::new(|| (table.ibv_create_ah)(adapter.pd.as_ptr(), &mut attr), table.ibv_destroy_ah) };
        let (gid, lid) = (std::net::Ipv6Addr::from(attr.grh.dgid.raw), attr.dlid);
        let explain = |error| Fault::system(format!("{port} finds no way to GID {gid}, LID {lid}"), error);
        Ok(Self { raw: raw.map_err(explain)?, _adapter: adapter.clone() })
    }
}
