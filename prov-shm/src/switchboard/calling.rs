//! Finding a connection to a peer, and sending a lane over it.

use fabric_core::{Address, Error, ErrorKind, Fault};
use fabric_engine::Key;
use fabric_engine::transport::PeerId;
use rustix::io::Errno;

use super::{Line, Switchboard};
use crate::greeting::Terms;
use crate::lane::{Deed, Farewell};
use crate::socket::{self, Mark};

/// Why a greeting was not sent.
pub(crate) enum Unsent {
    /// The peer's backlog is full.
    NotYet,
    /// The user has too many descriptors in flight, so no other greeting would go either.
    NoneYet,
    /// The peer is suspended.
    Suspended,
    Failed(Error),
}

impl Switchboard {
    /// Gives `peer`, at `address`, a lane.
    pub fn greet(
        &mut self,
        line: Line,
        (peer, address): (PeerId, &Address),
        deed: &Deed,
        terms: Terms,
    ) -> Result<(), Unsent> {
        let connection = self.lines.get_mut(line).ok_or(Unsent::NotYet)?;
        match socket::greet(&connection.socket, &self.identity.compose(address, Some(deed), terms), Some(deed)) {
            Ok(()) => {
                self.lines.assign(line, Some(peer));
                Ok(())
            }
            Err(Errno::TOOMANYREFS) => {
                if !std::mem::replace(&mut connection.is_excused, true) {
                    socket::ask_for_patience(&connection.socket);
                }
                Err(Unsent::NoneYet)
            }
            Err(Errno::AGAIN | Errno::INTR) => Err(Unsent::NotYet),
            // A peer that has hung up may have been suspended or tired of waiting, which the next call will tell.
            Err(Errno::PIPE | Errno::CONNRESET) => {
                self.read(line);
                Err(Unsent::NotYet)
            }
            Err(error) => Err(Unsent::Failed(Fault::system(format!("cannot greet {address}"), error).into())),
        }
    }

    /// A connection to `address`: the one that it made, if any, to save a descriptor.
    pub fn find_or_dial(&mut self, address: &Address) -> Result<Line, Unsent> {
        for line in self.lines.at(address) {
            let is_hung_up = |error: &Error| error.kind() == ErrorKind::ConnectionReset;
            if self.lines.get(line).is_some_and(|it| it.is_unused() && it.ended.as_ref().is_some_and(is_hung_up)) {
                self.close(line);
            }
        }
        let known = self.lines.at(address);
        let has_left = |line: Line| {
            let offer = self.lines.get(line).and_then(|connection| connection.lane.as_ref());
            offer.is_some_and(|offer| offer.0.controls().farewell() == Some(Farewell::Suspended))
        };
        // What an end means is settled first, so that a successor never gets its predecessor's lane.
        if known.iter().any(|&line| self.lines.has_ended(line) && !has_left(line)) {
            return Err(Unsent::NotYet);
        }
        known.into_iter().find(|&line| !self.lines.has_ended(line)).map_or_else(|| self.dial(address), Ok)
    }

    fn dial(&mut self, address: &Address) -> Result<Line, Unsent> {
        let dial = || socket::connect(address);
        // A peer that resumes listens before it removes its mark.
        let dialled = match dial() {
            Err(Errno::CONNREFUSED) if Mark::Suspended.is_at(address) => return Err(Unsent::Suspended),
            Err(Errno::CONNREFUSED) => dial(),
            dialled => dialled,
        };
        // With no key the engine asks the peer nothing, and would report sends that the peer is going to refuse.
        if self.identity.key.is_none() && Mark::Keyed.is_at(address) {
            _ = dialled
                .and_then(|it| socket::greet(&it, &self.identity.compose(address, None, Terms::default()), None));
            return Err(Unsent::Failed(Key::mismatch(address).into()));
        }
        let socket = dialled.map_err(|error| match error {
            Errno::AGAIN => Unsent::NotYet,
            Errno::CONNREFUSED => Unsent::Failed(
                Fault::new(ErrorKind::ConnectionRefused, format!("no endpoint has the address {address}"))
                    .remedy("check that the peer is running, on this host and in this network namespace")
                    .into(),
            ),
            _ => Unsent::Failed(Fault::system(format!("cannot connect to {address}"), error).into()),
        })?;
        let line = self.enter(socket).map_err(Unsent::Failed)?;
        self.lines.name(line, address.clone());
        Ok(line)
    }
}
