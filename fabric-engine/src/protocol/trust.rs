//! The challenge and response by which two endpoints find that they have the same key.
//!
//! Each sends a random challenge, and proves itself with a seal over both. The side that was
//! approached does so last, so a stranger that calls learns nothing to guess the key by, or to pass on.

use fabric_core::Fault;
use fabric_core::system::random;

use super::inbound::Violation;
use super::transmit::put_bytes;
use super::{Engine, State};
use crate::Key;
use crate::transport::{Full, PeerId, Transport};
use crate::wire::{Header, kind};

const PURPOSE: &str = "rfabric proof";

type Challenge = [u64; 2];

/// How far a peer has come that has not proved itself, or has not had this side's proof.
pub(super) struct Trial {
    ours: Challenge,
    theirs: Option<Challenge>,
    /// Whether this side spoke first, and so proves itself first.
    is_suitor: bool,
    has_challenged: bool,
    has_proved: bool,
}

impl Trial {
    fn new(is_suitor: bool) -> fabric_core::Result<Box<Self>> {
        let ours = [random()?, random()?];
        Ok(Box::new(Self { ours, theirs: None, is_suitor, has_challenged: false, has_proved: false }))
    }

    /// Whether neither side has said anything.
    pub(super) fn is_unbegun(&self) -> bool {
        !self.has_challenged && self.theirs.is_none()
    }

    /// Adds to the fault of a peer that hung up on this side's proof.
    pub(super) fn explain(&self, mut fault: Fault) -> Fault {
        if self.has_proved {
            fault.remedy.get_or_insert_with(|| "check that both have the same key".to_owned());
        }
        fault
    }
}

/// What the sender of the challenge `own` seals. The order keeps a proof from being sent back.
fn transcript(own: Challenge, other: Challenge) -> [u8; 32] {
    zerocopy::transmute!([own, other].map(|challenge| challenge.map(u64::to_le_bytes)))
}

impl State {
    /// A frame from a peer that has not proved itself, or one of a trial.
    #[cold]
    pub(super) fn examine(&mut self, id: PeerId, header: &Header, payload: &[u8]) -> Result<(), Violation> {
        let peer = &mut self.peers[id];
        let is_plausible = match (&self.key, header.kind, &mut peer.trial) {
            (None, ..) => false,
            _ if peer.is_trusted => return Err("challenged or proved out of turn"),
            (_, kind::CHALLENGE, trial) => {
                let trial = match trial {
                    Some(trial) => trial,
                    None => trial.insert(Trial::new(false).map_err(|_| "could not be challenged")?),
                };
                let theirs = [header.a.get(), header.b.get()];
                trial.theirs.replace(theirs).is_none() && theirs != trial.ours
            }
            (Some(key), kind::PROOF, Some(trial)) => {
                let is_sealed = |theirs| key.has_sealed(PURPOSE, &transcript(theirs, trial.ours), payload);
                peer.is_trusted = payload.len() == crate::SEAL_LEN && trial.theirs.is_some_and(is_sealed);
                peer.is_trusted
            }
            _ => false,
        };
        if is_plausible {
            self.list(id);
        } else {
            self.expel(id, Key::mismatch(&self.peers[id].address));
        }
        Ok(())
    }
}

impl<T: Transport> Engine<T> {
    /// Starts the trial of a peer that this side approaches, if it needs one.
    pub(super) fn approach(&mut self, id: PeerId) -> fabric_core::Result<()> {
        let peer = &mut self.state.peers[id];
        if !peer.is_trusted && peer.trial.is_none() {
            peer.trial = Some(Trial::new(true)?);
        }
        Ok(())
    }

    /// Sends what a trial needs from this side now. Once it is over, other frames may follow.
    #[cold]
    pub(super) fn continue_trial(&mut self, id: PeerId) -> Result<(), Full> {
        let (peer, Some(key)) = (&mut self.state.peers[id], &self.state.key) else { return Ok(()) };
        let Some(mut trial) = peer.trial.take() else { return Ok(()) };
        let mut send = || {
            if !trial.has_challenged {
                let header = Header::new(kind::CHALLENGE, 0, 0, trial.ours[0], trial.ours[1]);
                put_bytes(&mut self.link, (id, peer), header, &[])?;
                trial.has_challenged = true;
            }
            if let Some(theirs) = trial.theirs.filter(|_| !trial.has_proved && (trial.is_suitor || peer.is_trusted)) {
                let proof = key.seal(PURPOSE, &transcript(trial.ours, theirs));
                put_bytes(&mut self.link, (id, peer), Header::new(kind::PROOF, 0, 0, 0, 0), &proof)?;
                trial.has_proved = true;
            }
            Ok(())
        };
        let outcome = send();
        if !(peer.is_trusted && trial.has_proved) {
            peer.trial = Some(trial);
        } else if peer.route.is_some_and(|route| route.connected) {
            self.state.open_direct_path(id);
        }
        outcome
    }
}
