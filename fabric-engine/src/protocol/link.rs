//! The transport, with a short cut for an endpoint's frames to itself.

use std::collections::VecDeque;

use fabric_core::{Address, Result};
use smallvec::SmallVec;

use super::peers::SELF;
use crate::memory::{self, Segments};
use crate::transport::{Full, MAX_EAGER_LEN, Payload, PeerId, Route, SMALL_PAYLOAD_LEN, Sink, Token, Transport};

pub(super) struct Link<T> {
    pub(super) transport: T,
    /// Emptied before the call that filled it returns.
    loopback: VecDeque<(SmallVec<[u8; 48]>, Body)>,
}

enum Body {
    Copied(Vec<u8>),
    Lent(Segments, usize, Token),
}

impl<T: Transport> Link<T> {
    pub(super) fn new(transport: T) -> Self {
        Self { transport, loopback: VecDeque::new() }
    }

    pub(super) fn introduce(&mut self, peer: PeerId, address: &Address) -> Result<Route> {
        if peer == SELF {
            return Ok(Route { name: "self", copy_max: SMALL_PAYLOAD_LEN, eager_max: MAX_EAGER_LEN, connected: true });
        }
        self.transport.introduce(peer, address)
    }

    /// Sends a frame, or with a token lends it.
    ///
    /// # Safety
    ///
    /// As for [`Transport::send`] or [`Transport::lend`].
    #[inline]
    pub(super) unsafe fn put(
        &mut self,
        peer: PeerId,
        header: &[u8],
        payload: Payload<'_>,
        loan: Option<Token>,
    ) -> Result<(), Full> {
        let body = match (peer, loan) {
            (SELF, Some(token)) => Body::Lent(memory::prefix(payload.segments, payload.len), payload.len, token),
            (SELF, None) => {
                let mut bytes = Vec::new();
                // SAFETY: the caller vouches for the payload.
                unsafe { memory::gather(payload.segments, &mut bytes) };
                Body::Copied(bytes)
            }
            // SAFETY: the caller's promise is the one that is needed.
            (_, Some(token)) => return unsafe { self.transport.lend(peer, header, payload, token) },
            // SAFETY: as above.
            (_, None) => return unsafe { self.transport.send(peer, header, payload) },
        };
        self.loopback.push_back((header.into(), body));
        Ok(())
    }

    #[inline]
    pub(super) fn has_loopback(&self) -> bool {
        !self.loopback.is_empty()
    }

    pub(super) fn deliver_loopback(&mut self, sink: &mut impl Sink) {
        while let Some((header, body)) = self.loopback.pop_front() {
            match body {
                Body::Copied(bytes) => sink.deliver(SELF, &header, &bytes),
                Body::Lent(segments, len, token) => {
                    sink.begin(SELF, &header, len);
                    for segment in segments {
                        // SAFETY: a lent payload can be read until it is released.
                        sink.absorb(SELF, unsafe { std::slice::from_raw_parts(segment.base, segment.len) });
                    }
                    sink.released(token);
                }
            }
        }
    }
}
