//! Checking records, and handing their frames on. No byte passes before its record's tag has been checked.

use fabric_core::log::Throttle;
use fabric_core::{ErrorKind, IoVec};
use snow::Builder;

use super::batch::{MAX_BATCH_LEN, Pool, records};
use super::{Channel, Ending, FIRST, Keys, MORE, Stage, builder, channel, greeting, split_first_record};
use crate::carrier::{Cause, ConnectionId, DeviceOutcome, End, SMALL_PAYLOAD_LEN, Sink, SocketPair, Token};
use crate::peer::Control;

/// The inner carrier's sink.
pub(super) struct Opener<'a, S> {
    pub(super) channels: &'a mut Vec<Channel>,
    pub(super) busy: &'a mut Vec<ConnectionId>,
    pub(super) plain: &'a mut [u8],
    pub(super) pool: &'a mut Pool,
    pub(super) sink: &'a mut S,
}

impl Channel {
    /// Takes the other side's handshake message, and gives the handshake's hash.
    fn shake_hands(&mut self, message: &[u8]) -> Result<Vec<u8>, snow::Error> {
        let (mut handshake, is_dialled) = match std::mem::take(&mut self.stage) {
            Stage::Dialled(handshake) => (*handshake, true),
            _ => (builder().and_then(Builder::build_responder)?, false),
        };
        handshake.read_message(message, &mut [])?;
        if !is_dialled {
            self.greeting = Some(greeting(&mut handshake)?);
        }
        let hash = handshake.get_handshake_hash().to_vec();
        self.stage = Stage::Open(Box::new(Keys::new(handshake)?));
        Ok(hash)
    }

    /// `None` if the record is not the next that the other side has sealed.
    fn open(&mut self, id: ConnectionId, record: &[u8], room: &mut [u8], sink: &mut impl Sink) -> Option<()> {
        let (Stage::Open(keys), None) = (&self.stage, self.ending) else { return None };
        let len = keys.cipher.read_message(self.received, record, room).ok()?;
        let plain = &room[..len];
        self.received += 1;
        if self.due > 0 {
            self.due = self.due.checked_sub(plain.len())?;
            sink.absorb(id, plain);
            return Some(());
        }
        let (header, total, first) = split_first_record(plain)?;
        if total == first.len() {
            sink.deliver(id, header, first);
        } else if total > SMALL_PAYLOAD_LEN && first.is_empty() {
            self.due = total;
            sink.begin(id, header, total);
        } else {
            return None;
        }
        Some(())
    }
}

impl<S: Sink> Opener<'_, S> {
    fn take_batch(&mut self, id: ConnectionId, batch: &[u8]) {
        let channel = channel(self.channels, id);
        if batch.is_empty() || records(batch).try_for_each(|it| channel.open(id, it?, self.plain, self.sink)).is_none()
        {
            self.break_off(id);
        }
    }

    /// The engine calls again, and repeats what was lost.
    #[cold]
    fn break_off(&mut self, id: ConnectionId) {
        static LINES: Throttle = Throttle::new();
        let channel = channel(self.channels, id);
        if channel.ending.is_none() && !matches!(channel.stage, Stage::Refused) {
            LINES.announce(format_args!("dropped an encrypted connection, on which bytes were changed or forged"));
            channel.ending = Some(Ending::Due);
            self.busy.push(id);
        }
    }

    #[cold]
    fn take_first(&mut self, id: ConnectionId, header: &[u8], message: &[u8]) {
        let channel = channel(self.channels, id);
        if header != Control::ENCRYPTION {
            channel.stage = Stage::Refused;
            return self.sink.deliver(id, &Control::ENCRYPTION, &[]);
        }
        match channel.shake_hands(message) {
            Ok(hash) => {
                self.busy.push(id);
                self.sink.secured(id, &hash);
            }
            Err(_) => self.break_off(id),
        }
    }
}

// SAFETY: a landing is the rest of the connection's own batch, or else the room for a record in the clear.
unsafe impl<S: Sink> Sink for Opener<'_, S> {
    fn accepted(&mut self, id: ConnectionId, sockets: Option<SocketPair>) {
        self.sink.accepted(id, sockets);
    }

    fn opened(&mut self, id: ConnectionId) {
        self.sink.opened(id);
    }

    fn deliver(&mut self, id: ConnectionId, header: &[u8], payload: &[u8]) {
        let channel = channel(self.channels, id);
        match (&channel.stage, header) {
            _ if channel.ending.is_some() => {}
            (Stage::Accepted | Stage::Dialled(_), _) => self.take_first(id, header, payload),
            (_, [FIRST | MORE]) => self.take_batch(id, payload),
            (_, [FIRST, start @ ..]) => self.take_batch(id, &[start, payload].concat()),
            _ => self.break_off(id),
        }
    }

    fn begin(&mut self, id: ConnectionId, header: &[u8], len: usize) {
        let channel = channel(self.channels, id);
        if matches!((&channel.stage, header), (Stage::Open(_), [FIRST | MORE])) && len <= MAX_BATCH_LEN {
            (channel.partial, channel.filled) = (self.pool.take(len), 0);
        } else {
            self.break_off(id);
        }
    }

    fn absorb(&mut self, id: ConnectionId, bytes: &[u8]) {
        let channel = channel(self.channels, id);
        if let Some(room) = channel.partial.get_mut(channel.filled..channel.filled + bytes.len()) {
            room.copy_from_slice(bytes);
            self.landed(id, bytes.len());
        }
    }

    fn landing(&mut self, id: ConnectionId) -> IoVec {
        let channel = channel(self.channels, id);
        IoVec::from(if channel.partial.is_empty() { &mut *self.plain } else { &mut channel.partial[channel.filled..] })
    }

    fn landed(&mut self, id: ConnectionId, len: usize) {
        let channel = channel(self.channels, id);
        if !channel.partial.is_empty() {
            channel.filled += len;
            if channel.filled == channel.partial.len() {
                let batch = std::mem::take(&mut channel.partial);
                channel.filled = 0;
                self.take_batch(id, &batch);
                self.pool.give_back(batch);
            }
        }
    }

    fn has_rejected(&self, id: ConnectionId) -> bool {
        self.channels.get(id.index()).is_some_and(|channel| channel.ending.is_some())
    }

    fn released(&mut self, id: ConnectionId, token: Token) {
        let channel = channel(self.channels, id);
        if let Some(index) = channel.lent.iter().position(|batch| batch.token() == token)
            && let Some(batch) = channel.lent.remove(index)
        {
            self.pool.give_back(batch.bytes);
            channel.release_loans(id, self.sink);
        }
    }

    fn pulled(&mut self, _token: Token, _succeeded: bool) {}

    fn transacted(&mut self, _token: Token, _outcome: DeviceOutcome) {}

    fn ended(&mut self, id: ConnectionId, mut end: Box<End>) {
        // The inner carrier's own bytes have no tag, so a violation says nothing about the peer.
        if matches!(channel(self.channels, id).stage, Stage::Open(_)) && end.fault.kind == ErrorKind::Protocol {
            self.break_off(id);
            end.cause = Cause::Closed;
        }
        channel(self.channels, id).ending = Some(Ending::Begun);
        self.sink.ended(id, end);
    }
}
