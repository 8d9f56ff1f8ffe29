//! Which key a handshake is sealed with, and who is let in.
//!
//! A call is sealed with the secret of the endpoint that it is meant for, if that is known, and otherwise or after a
//! refusal with the shared key. The side that is called answers with the same. Each resume tells its sender's secret,
//! so that either side can call again. A public service that has proved nothing is told a token that admits it alone.

use std::net::SocketAddr;
use std::time::Instant;

use fabric_core::{Address, Secret};

use super::handshake::Handshake;
use super::hello::{Credential, Hello, Kind, Objection, Seal};
use super::{Connection, PeerId, Sessions};
use crate::key::{Key, SEAL_LEN};

const EARLY_PURPOSE: &str = "rfabric first inject";

impl Handshake {
    /// What this side seals a hello with.
    pub(super) fn seal(&self, kind: Kind) -> Seal {
        Seal { key: self.key_for(kind), binding: self.binding() }
    }

    /// The secret that the other side's resume tells.
    pub(super) fn secret_in(&self, resume: &Hello) -> Option<Secret> {
        Secret::from_bytes(Seal { key: self.key_for(Kind::Resume), binding: self.nonce }.mask(resume.fields.secret))
    }

    /// Whoever sits between two encrypted connections has another channel on each, and so can pass no seal on.
    fn key_for(&self, kind: Kind) -> Option<Key> {
        let key = self.key.as_deref()?;
        Some(
            self.channel
                .as_deref()
                .filter(|_| !kind.opens())
                .map_or_else(|| key.clone(), |it| key.derive("channel", it)),
        )
    }
}

/// What the seal of a first inject covers: the call's nonce, whom it is for unless its key tells, and the inject.
fn early_bytes((nonce, called): (u64, Option<SocketAddr>), index: u32, header: &[u8], payload: &[u8]) -> Vec<u8> {
    let called = called.map(|socket| format!("{} {}", socket.ip(), socket.port())).unwrap_or_default();
    let lens = [called.len() as u8, header.len() as u8];
    [&nonce.to_le_bytes()[..], &index.to_le_bytes(), &lens, called.as_bytes(), header, payload].concat()
}

impl Sessions {
    /// The connection is encrypted, and both ends have this hash of how its keys were agreed.
    pub(crate) fn secured(&mut self, connection: Connection, channel: &[u8]) {
        if let Some(handshake) = self.handshakes.get_mut(&connection) {
            handshake.channel = Some(channel.into());
        }
    }

    /// Chooses the key of a call to `peer`, and says which it is.
    pub(super) fn choose_key(&mut self, connection: Connection, peer: PeerId, now: Instant) -> Credential {
        let (keys, entry) = (&mut self.config.keys, &self.directory[peer]);
        let secret = entry.past.secret.or(entry.given_secret.filter(|_| !entry.is_secret_refused));
        let secret = secret.or(self.directory[self.directory.principal(peer)].past.secret);
        let secret = secret.filter(|_| keys.secret.is_some());
        let (key, credential) = match secret {
            Some(secret) => (Some(keys.by_secret(secret)), Credential::Secret),
            None => (keys.shared(now), Credential::Shared),
        };
        if let Some(handshake) = self.handshakes.get_mut(&connection) {
            (handshake.key, handshake.secret) = (key.map(Box::new), secret);
        }
        credential
    }

    /// What a resume on `connection` tells `peer` to call again with.
    pub(super) fn secret_for(&self, peer: PeerId, connection: Connection) -> Option<Secret> {
        let (keys, past) = (&self.config.keys, &self.directory[peer].past);
        let is_unproved = past.is_unproved || self.handshakes.get(&connection).is_some_and(|it| it.is_unproved);
        if is_unproved { keys.token(past.identity) } else { keys.secret }
    }

    /// The peer does not have this secret. It may be the successor of the one that had.
    pub(super) fn give_up_secret(&mut self, peer: PeerId, secret: Secret) {
        for holder in [peer, self.directory.principal(peer)] {
            self.directory[holder].past.secret.take_if(|known| *known == secret);
        }
        let entry = &mut self.directory[peer];
        entry.is_secret_refused |= entry.given_secret == Some(secret);
    }

    /// Reads a hello of a handshake, and checks its seal.
    pub(super) fn admit(&mut self, connection: Connection, bytes: &[u8], now: Instant) -> Result<Hello, Objection> {
        // The bytes may lie in memory that the peer can change.
        let bytes = bytes.to_vec();
        let (hello, said, seal) = Hello::decode(&bytes).ok_or(Objection::Malformed)?;
        if hello.kind.is_for_strangers() {
            return Ok(hello);
        }
        let (keys, handshake) =
            (&mut self.config.keys, self.handshakes.get_mut(&connection).ok_or(Objection::Malformed)?);
        let (is_first, dialled) = (handshake.greeting.is_none(), handshake.peer);
        if is_first && dialled.is_none() {
            let identity = hello.fields.identity.get();
            let has_token =
                self.directory.with_identity(identity).is_some_and(|it| self.directory[it].past.is_unproved);
            let is_sealer =
                |&token: &Secret| Seal { key: Some(keys.by_secret(token)), binding: 0 }.fits(hello.kind, said, seal);
            let token = has_token.then(|| keys.token(identity)).flatten().filter(is_sealer);
            handshake.secret = token.or(keys.secret).filter(|_| hello.credential() == Credential::Secret);
            let key = match handshake.secret {
                _ if seal.is_empty() => None,
                Some(secret) => Some(keys.by_secret(secret)),
                None => keys.shared(now),
            };
            handshake.key = key.map(Box::new);
        }
        let expected = Seal { key: handshake.key_for(hello.kind), binding: handshake.nonce };
        if expected.fits(hello.kind, said, seal) {
            return Ok(hello);
        }
        let is_welcome = match dialled {
            _ if keys.is_keyless() => seal.is_empty(),
            _ if !is_first => expected.key.is_none(),
            None => keys.is_public(),
            Some(peer) => seal.is_empty() && handshake.secret.is_none() && self.may_be_public(peer, &hello),
        };
        if !is_welcome {
            return Err(Objection::WrongKey);
        }
        if let Some(handshake) = self.handshakes.get_mut(&connection) {
            (handshake.key, handshake.secret, handshake.is_unproved) = (None, None, dialled.is_some());
        }
        Ok(hello)
    }

    /// Whether an answer with no seal can be that of a service for everyone. An address with a secret was not that of
    /// one, and nobody may pose as a peer that has proved itself.
    fn may_be_public(&self, peer: PeerId, answer: &Hello) -> bool {
        let is_proved = |known: PeerId| {
            let past = &self.directory[known].past;
            answer.fields.identity == past.identity && past.heard != (0, 0) && !past.is_public
        };
        self.config.keys.is_trusting()
            && self.directory[peer].given_secret.is_none()
            && !is_proved(peer)
            && !self.directory.with_identity(answer.fields.identity.get()).is_some_and(is_proved)
    }

    /// Whether an answer under the shared key may have been fetched from elsewhere, by a stranger who has taken the
    /// address of an endpoint that has gone. A successor has the same name.
    pub(super) fn may_be_relayed(&self, peer: PeerId, connection: Connection, name: Option<&Address>) -> bool {
        let is_shared = self.handshakes.get(&connection).is_some_and(|it| it.secret.is_none() && it.key.is_some());
        is_shared
            && self.directory[peer].given_secret.is_some()
            && self.directory.addresses(peer).all(|it| Some(it) != name)
    }

    /// The seal of a first inject that follows this side's call.
    pub(crate) fn seal_early(
        &self,
        connection: Connection,
        index: u32,
        header: &[u8],
        payload: &[u8],
    ) -> [u8; SEAL_LEN] {
        let sealed = |it: &Handshake| {
            let called = self.directory.address(it.peer?).as_socket().filter(|_| it.secret.is_none());
            Some(it.key.as_deref()?.seal(EARLY_PURPOSE, &early_bytes((it.nonce, called), index, header, payload)))
        };
        self.handshakes.get(&connection).and_then(|it| sealed(it)).unwrap_or_default()
    }

    /// The header of a caller's first inject, if that is genuine and cannot have been taken before. The shared key is
    /// also that of this endpoint's predecessors and of others, so under it the time and the address must fit too.
    pub(super) fn admit_early<'a>(
        &self,
        connection: Connection,
        index: u32,
        header: &'a [u8],
        payload: &[u8],
    ) -> Option<&'a [u8]> {
        let (handshake, (seal, header)) = (self.handshakes.get(&connection)?, header.split_first_chunk::<SEAL_LEN>()?);
        let (call, keys) = (handshake.greeting.as_ref()?, &self.config.keys);
        let is_fresh = |key: &Key| {
            let is_for = |called| {
                key.has_sealed(EARLY_PURPOSE, &early_bytes((handshake.binding(), called), index, header, payload), seal)
            };
            let names = [self.directory.address(PeerId::SELF).as_socket(), handshake.sockets.map(|it| it.local)];
            let is_ours = match handshake.secret {
                Some(_) => is_for(None),
                None => call.made_at > keys.made_at && names.into_iter().flatten().any(|name| is_for(Some(name))),
            };
            is_ours && !self.directory.may_have_left(call.identity, call.made_at)
        };
        (keys.is_trusting() && handshake.key.as_deref().is_none_or(is_fresh)).then_some(header)
    }
}
