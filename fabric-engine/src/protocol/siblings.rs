//! Further workers at an engine's address, so that threads need not share its lock.
//!
//! Each is an endpoint of its own to its peers, with its own identity and sessions. Only the first takes calls.

use fabric_core::{Info, Result};

use super::{Engine, Medium, RegionSource};
use crate::carrier::{Dispatcher, Mail};
use crate::host;
use crate::peer::Name;
use crate::progress::Timer;

/// A worker's place among those of its address, which it gives up when it is dropped.
pub(super) struct Siblings(pub(super) Dispatcher);

impl Drop for Siblings {
    fn drop(&mut self) {
        self.0.remove_worker();
    }
}

impl Engine {
    /// Makes this the first of up to `workers`, unless it is already. Returns `false` if it has to stay alone.
    pub(crate) fn expect_siblings(&mut self, workers: u8) -> bool {
        let routes = &mut self.transport.routes.list;
        let can_branch = !routes.is_empty() && routes.iter().all(|route| route.carrier.branches());
        if self.driver.siblings.is_none() && workers > 1 && can_branch && self.driver.watcher.has_thread() {
            let dispatcher = Dispatcher::new(workers, self.driver.watcher.clone());
            for (index, route) in routes.iter_mut().enumerate() {
                route.carrier.dispatch_with(dispatcher.on_route(index));
            }
            self.state.peers.sessions.set_workers(workers);
            self.driver.siblings = Some(Siblings(dispatcher));
        }
        self.driver.siblings.is_some()
    }

    /// The engine of the next worker, unless there is no room for one.
    pub(crate) fn open_sibling(&mut self, info: &Info, regions: RegionSource, timer: &Timer) -> Result<Option<Self>> {
        let Some(siblings) = self.dispatcher().and_then(|it| it.add_worker(timer.watcher())).map(Siblings) else {
            return Ok(None);
        };
        let Some(routes) = self.transport.routes.branch(timer)? else { return Ok(None) };
        let sessions = &self.state.peers.sessions;
        let checks = (sessions.config().keys.clone(), sessions.config().canonical.clone());
        let mut sibling = Self::new(Medium::Routes(routes), info, checks, regions, timer.watcher())?;
        sibling.state.peers.sessions.become_sibling(sessions, siblings.0.worker());
        sibling.state.peers.catch_up();
        let driver = &mut sibling.driver;
        (driver.listens, driver.takes_calls, driver.siblings) = (false, false, Some(siblings));
        Ok(Some(sibling))
    }

    pub(super) fn dispatcher(&self) -> Option<&Dispatcher> {
        self.driver.siblings.as_ref().map(|siblings| &siblings.0)
    }

    pub(super) fn take_mail(&mut self) {
        for mail in self.dispatcher().map(Dispatcher::take_mail).unwrap_or_default() {
            match mail {
                Mail::Socket(route, socket) => self.transport.routes.list[route].carrier.adopt(socket),
                Mail::CallBack(address, worker) => {
                    self.state.sessions().call_back(Name { address, worker }, host::now())
                }
                Mail::Enquiry(address, worker, asker) => {
                    let name = Name { address, worker };
                    if let Some((first, dispatcher)) =
                        self.state.sessions().mediate(&name, asker).zip(self.dispatcher())
                    {
                        dispatcher.post(asker, Mail::Introduction(name.address, worker, first));
                    }
                }
                Mail::Introduction(address, worker, first) => {
                    self.state.sessions().expect_call(&Name { address, worker }, first, host::now())
                }
            }
        }
    }
}
