//! `fi_getopt` and `fi_setopt`.

use super::Endpoint;
use crate::{Code, EndpointOption as Opt, ErrorKind, Fault, Faults, Info, Result, tolerance};

/// `FI_HMEM_P2P_REQUIRED`: the one policy for device memory that a host-only library cannot keep.
const PEER_TO_PEER_REQUIRED: usize = 1;

/// The size limits, which an application may lower: four of transfers, then four of injects.
pub(super) struct Sizes {
    offered: [usize; 8],
    chosen: [usize; 8],
}

impl Sizes {
    pub(super) fn new(info: &Info) -> Self {
        let (most, inject) = (info.endpoint.max_msg_size, info.tx.inject_size);
        let offered = [most, most, most, most, inject, inject, inject, inject];
        Self { offered, chosen: offered }
    }

    /// The limit that `option` names, if it names one.
    pub(super) fn get(&self, option: Opt) -> Option<usize> {
        Self::index(option).map(|index| self.chosen[index])
    }

    fn index(option: Opt) -> Option<usize> {
        option.0.checked_sub(Opt::MAX_MSG_SIZE.0).map(|index| index as usize).filter(|&index| index < 8)
    }
}

impl Endpoint {
    /// The value of an option; yes and no are one and zero.
    pub fn option(&self, option: Opt) -> Result<usize> {
        let read = || self.known_option(option)?.ok_or_else(|| self.no_such_option(option).into());
        read().map_err(self.0.node.in_call("fi_getopt"))
    }

    /// Sets an option.
    pub fn set_option(&self, option: Opt, value: usize) -> Result<()> {
        self.change_option(option, value).map_err(self.0.node.in_call("fi_setopt"))
    }

    fn known_option(&self, option: Opt) -> Result<Option<usize>> {
        let info = &self.0.info;
        Ok(self.0.inner.option(option)?.or_else(|| match option {
            Opt::TX_SIZE => Some(info.tx.size),
            Opt::RX_SIZE => Some(info.rx.size),
            Opt::CUDA_API_PERMITTED => Some(0),
            _ => self.0.setup.lock().sizes.get(option),
        }))
    }

    fn change_option(&self, option: Opt, value: usize) -> Result<()> {
        if let Some(index) = Sizes::index(option) {
            let mut setup = self.0.setup.lock();
            let mut faults = Faults::new();
            faults.add(tolerance::excuse("fi_setopt", self.too_late("set it"), "the limit stays as it is"));
            faults.add(Fault::above_limit(ErrorKind::Invalid, &option.to_string(), value, setup.sizes.offered[index]));
            faults.into_result()?;
            if !self.is_enabled() {
                self.0.inner.set_option(option, value)?;
                setup.sizes.chosen[index] = value;
            }
            return Ok(());
        }
        if self.0.inner.set_option(option, value)? {
            return Ok(());
        }
        Err(match option {
            // Permissions that are never made use of can be given or withheld freely.
            Opt::CUDA_API_PERMITTED => return Ok(()),
            Opt::FI_HMEM_P2P if value != PEER_TO_PEER_REQUIRED => return Ok(()),
            Opt::FI_HMEM_P2P => {
                Fault::value(ErrorKind::Unsupported, option, "FI_HMEM_P2P_REQUIRED", "needs device memory")
                    .accepted("any other policy")
            }
            _ if self.known_option(option)?.is_some() => {
                Fault::value(ErrorKind::NoSuchOption, "optname", option, "can only be read").accepted("fi_getopt")
            }
            _ => self.no_such_option(option),
        }
        .into())
    }

    fn no_such_option(&self, option: Opt) -> Fault {
        let known = Opt::all().filter(|&option| matches!(self.known_option(option), Ok(Some(_))));
        Fault::value(ErrorKind::NoSuchOption, "optname", option, "is not supported").one_of(known)
    }
}
