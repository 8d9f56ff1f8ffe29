//! The provider under test.

use std::time::Duration;

use fabric_core::{Domain, EndpointType, FlagSet, Info, Mode, MrMode, Query, Registry, ResourceManagement, Result};

use super::Must;
use crate::worker::skip;

#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) registry: Registry,
    pub(crate) provider: String,
    pub(crate) domain: Option<String>,
    pub(crate) patience: Duration,
    /// Whether the two sides of a case are threads of one process.
    pub(crate) uses_threads: bool,
}

impl Target {
    /// Hints for any reliable endpoint, accepting every mode that the rig can follow.
    pub(crate) fn hints(&self) -> Info {
        let mut hints = Info { mode: Mode::CONTEXT | Mode::CONTEXT2, ..Info::default() };
        hints.endpoint.kind = EndpointType::RDM;
        hints.domain.mr_mode = MrMode::BASIC.expanded() | MrMode::LOCAL | MrMode::ENDPOINT;
        hints.domain.resource_mgmt = ResourceManagement::ENABLED;
        hints.domain.name.clone_from(&self.domain);
        hints.fabric.prov_name = Some(self.provider.clone());
        hints
    }

    pub(crate) fn find(&self, hints: &Info) -> Result<Vec<Info>> {
        self.registry.discover(&Query::from_hints(hints))
    }

    /// The answers to the usual hints after `change`.
    pub(crate) fn ask(&self, change: impl FnOnce(&mut Info)) -> Result<Vec<Info>> {
        let mut hints = self.hints();
        change(&mut hints);
        self.find(&hints)
    }

    /// As [`ask`](Self::ask), for the best answer; the case is skipped if there is none.
    pub(crate) fn offered(&self, change: impl FnOnce(&mut Info)) -> Info {
        let mut hints = self.hints();
        change(&mut hints);
        match self.find(&hints) {
            Ok(mut answers) => answers.swap_remove(0),
            Err(error) => {
                let asked = [hints.caps.names(), hints.tx.msg_order.names()].concat().join(" | ");
                let asked = if asked.is_empty() { "the attributes" } else { &asked };
                skip(format_args!("not offered: {asked} as the case needs\n{error}"))
            }
        }
    }

    pub(crate) fn open(&self, info: &Info) -> Domain {
        self.registry.open_fabric(&info.fabric).must().open_domain(info).must()
    }
}
