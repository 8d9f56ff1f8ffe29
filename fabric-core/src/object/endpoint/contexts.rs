//! Scalable endpoints, their contexts, and the contexts that endpoints share.

use super::{Endpoint, confirm};
use crate::provider::Bindings;
use crate::{Caps, Domain, ErrorKind, Fault, Info, Result, RxAttr, TxAttr};

/// One half of an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// What it initiates.
    Transmit,
    /// What comes to it.
    Receive,
}

/// The kinds of object that libfabric treats as endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// An endpoint that does everything itself.
    Plain,
    /// An address, with contexts that do the transfers.
    Scalable,
    /// A scalable endpoint's context that initiates.
    Transmit,
    /// A scalable endpoint's context that receives.
    Receive,
    /// A transmit context that endpoints share, and that takes no calls.
    SharedTransmit,
    /// A receive context that endpoints share, and that takes their receives.
    SharedReceive,
}

impl Role {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Plain => "endpoint",
            Self::Scalable => "scalable endpoint",
            Self::Transmit => "transmit context",
            Self::Receive => "receive context",
            Self::SharedTransmit => "shared transmit context",
            Self::SharedReceive => "shared receive context",
        }
    }

    /// The directions of transfer that are not this role's, and where to post those.
    pub(super) fn excludes(self) -> (Caps, &'static str) {
        let initiating = Caps::SEND | Caps::READ | Caps::WRITE;
        match self {
            Self::Plain => (Caps::empty(), ""),
            Self::Scalable => (initiating | Caps::RECV, "post it to a context from fi_tx_context or fi_rx_context"),
            Self::Transmit => (Caps::RECV, "post it to a context from fi_rx_context"),
            Self::Receive => (initiating, "post it to a context from fi_tx_context"),
            Self::SharedTransmit => (initiating | Caps::RECV, "post it to an endpoint that is bound to the context"),
            Self::SharedReceive => (initiating, "post it to an endpoint that is bound to the context"),
        }
    }
}

impl Endpoint {
    pub(in crate::object) fn open_scalable(domain: &Domain, info: &Info) -> Result<Self> {
        let info = confirm(domain, info)?;
        for (field, count) in [("tx_ctx_cnt", info.endpoint.tx_ctx_cnt), ("rx_ctx_cnt", info.endpoint.rx_ctx_cnt)] {
            if count == usize::MAX {
                let reason = "is not valid for a scalable endpoint";
                let fault = Fault::value(ErrorKind::Invalid, format!("ep_attr.{field}"), "FI_SHARED_CONTEXT", reason);
                return Err(fault.accepted("a number of contexts").into());
            }
        }
        Ok(Self::new(domain, domain.inner().open_scalable_endpoint(&info)?, info, Role::Scalable, None))
    }

    pub(in crate::object) fn open_shared(domain: &Domain, info: &Info, direction: Direction) -> Result<Self> {
        let info = confirm(domain, info)?;
        let role = if direction == Direction::Transmit { Role::SharedTransmit } else { Role::SharedReceive };
        let context = Self::new(domain, domain.inner().open_shared_context(direction, &info)?, info, role, None);
        context.set_rules(&mut context.0.setup.lock(), &Bindings::default());
        Ok(context)
    }

    /// Opens one of a scalable endpoint's transmit contexts. It needs a queue, and enabling.
    pub fn open_transmit_context(&self, index: usize, attr: Option<&TxAttr>) -> Result<Self> {
        let info = Info { tx: attr.unwrap_or(&self.0.info.tx).clone(), ..self.0.info.clone() };
        self.open_context(Direction::Transmit, index, &info).map_err(self.0.node.in_call("fi_tx_context"))
    }

    /// Opens one of a scalable endpoint's receive contexts. Peers name it with
    /// [`Addr::at_context`](crate::Addr::at_context), and otherwise reach the first.
    pub fn open_receive_context(&self, index: usize, attr: Option<&RxAttr>) -> Result<Self> {
        let info = Info { rx: attr.unwrap_or(&self.0.info.rx).clone(), ..self.0.info.clone() };
        self.open_context(Direction::Receive, index, &info).map_err(self.0.node.in_call("fi_rx_context"))
    }

    fn open_context(&self, direction: Direction, index: usize, info: &Info) -> Result<Self> {
        self.check_role("has no contexts", &[Role::Scalable])?;
        let (role, count) = match direction {
            Direction::Transmit => (Role::Transmit, info.endpoint.tx_ctx_cnt),
            Direction::Receive => (Role::Receive, info.endpoint.rx_ctx_cnt),
        };
        if let Some(fault) = Fault::above_limit(ErrorKind::Invalid, "index", index, count.saturating_sub(1)) {
            return Err(fault.remedy("ask for more contexts in ep_attr").into());
        }
        let info = confirm(self.domain(), info)?;
        Ok(Self::new(self.domain(), self.0.inner.open_context(direction, index, &info)?, info, role, Some(self)))
    }

    /// Refuses a call that only the `accepted` roles have.
    pub(super) fn check_role(&self, lack: &str, accepted: &[Role]) -> Result<()> {
        let fault = || Fault::new(ErrorKind::Invalid, format!("this {} {lack}", self.0.role.name()));
        if accepted.contains(&self.0.role) {
            Ok(())
        } else {
            Err(fault().one_of(accepted.iter().map(|role| role.name())).into())
        }
    }
}
