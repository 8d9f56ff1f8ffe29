//! An engine while its transport is suspended, and after its process has turned out to be outdated.

use fabric_core::{Address, Error, ErrorKind, Fault, Result, log};

use super::peers::SELF;
use super::{Chore, Engine, State, StationId};
use crate::checkpoint::Departure;
use crate::transport::{PeerId, Transport};

impl<T: Transport> Engine<T> {
    pub(crate) fn is_suspended(&self) -> bool {
        self.state.is_suspended
    }

    /// Takes a step of a suspension. Gives what it waits for, with the peer if that is one.
    pub(crate) fn suspend(&mut self) -> Result<Option<Option<Address>>> {
        if !self.state.is_suspended {
            // What can leave now need not wait for the resumption.
            self.progress();
            self.state.is_suspended = true;
            self.state.peers.iter_mut().for_each(|peer| peer.direct_below = 0);
        }
        Ok(match self.link.transport.suspend(&mut self.state)? {
            Departure::Done => None,
            Departure::Awaits(peer) => Some(Some(self.state.peers[peer].address.clone())),
            Departure::Unfinished => Some(None),
        })
    }

    pub(crate) fn resume(&mut self) -> Result<()> {
        self.link.transport.resume()?;
        self.state.is_suspended = false;
        for id in self.state.peers.ids() {
            if self.state.peers[id].route.is_some_and(|route| route.connected) && !self.state.native.is_busy(id) {
                self.state.open_direct_path(id);
            }
        }
        self.pump();
        self.flush();
        Ok(())
    }
}

impl State {
    /// Whether an operation may start towards a peer.
    #[inline]
    pub(super) fn check_running(&self) -> Result<()> {
        self.check_current()?;
        if self.is_suspended { Err(ErrorKind::Again.into()) } else { Ok(()) }
    }

    #[inline(always)]
    pub(super) fn check_current(&self) -> Result<()> {
        self.outdated.as_deref().map_or(Ok(()), |fault| Err(refusal(fault)))
    }

    /// Ends all that is under way and takes nothing more: the application would repeat what its
    /// peers have had, and serve them memory that they know to have changed.
    pub(super) fn outdate(&mut self, witness: PeerId) {
        if self.outdated.is_some() {
            return;
        }
        let (own, witness) = (&self.peers[SELF].address, &self.peers[witness].address);
        let reason = format!("the endpoint at {own} was restored to a state older than {witness} has seen");
        let fault = Fault::new(ErrorKind::ConnectionAborted, reason)
            .remedy("restore the whole job from images that were taken together");
        log::announce(Error::from(fault.clone()));
        self.outdated = Some(Box::new(fault.clone()));
        for id in self.peers.ids() {
            self.peers[id].direct_below = 0;
            self.chores.push(Chore::Disconnect(id, Box::new(fault.clone())));
        }
        let stations: Vec<StationId> = self.stations.iter_mut().map(|(id, _)| id).collect();
        stations.into_iter().for_each(|station| self.refuse_receives(station));
    }
}

#[cold]
fn refusal(fault: &Fault) -> Error {
    fault.clone().into()
}
