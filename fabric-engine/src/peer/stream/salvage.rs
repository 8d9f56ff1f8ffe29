//! What a closing connection gives back.

use std::collections::VecDeque;

use super::{Body, Entry, Header, TAIL};
use crate::carrier::{Salvage, Token};
use crate::peer::CONTROL;

#[derive(Default)]
pub(super) struct Salvaged {
    pieces: Vec<Piece>,
    pub(super) writes: Vec<(usize, u64)>,
}

enum Piece {
    /// With the length of the whole payload, unless it starts in the middle.
    Frame(Header, Option<usize>, Vec<u8>),
    Lent(Token),
}

impl Salvage for Salvaged {
    fn begin(&mut self, header: &[u8], len: usize) {
        self.pieces.push(Piece::Frame(header.into(), Some(len), Vec::new()));
    }

    fn absorb(&mut self, bytes: &[u8]) {
        match self.pieces.last_mut() {
            Some(Piece::Frame(_, _, payload)) => payload.extend_from_slice(bytes),
            _ => self.pieces.push(Piece::Frame(TAIL[..].into(), None, bytes.to_vec())),
        }
    }

    fn lent(&mut self, token: Token) {
        self.pieces.pop_if(|piece| matches!(piece, Piece::Frame(_, len, payload) if *len != Some(payload.len())));
        self.pieces.push(Piece::Lent(token));
    }

    fn written(&mut self, len: usize, data: u64) {
        self.writes.push((len, data));
    }
}

impl Salvaged {
    /// Numbers the frames backwards from `end`, as far as they make sense. Those that were lent come out of `loans`.
    pub(super) fn into_entries(self, mut end: u64, loans: &mut VecDeque<Entry>) -> VecDeque<Entry> {
        let mut entries = VecDeque::new();
        for piece in self.pieces.into_iter().rev() {
            let entry = match piece {
                Piece::Frame(header, ..) if header.first() == Some(&CONTROL) => continue,
                Piece::Frame(header, len, bytes) if len.is_none_or(|len| len == bytes.len()) => Some(Entry {
                    end,
                    header,
                    len: bytes.len(),
                    body: Body::Copy(bytes),
                    ring_at: 0,
                    is_kept: false,
                    token: None,
                    is_on_loan: false,
                }),
                Piece::Frame(..) => None,
                Piece::Lent(token) => {
                    loans.iter().rposition(|it| it.end == token.0 && it.end == end).and_then(|it| loans.remove(it))
                }
            };
            let Some(entry) = entry.filter(|entry| entry.units() <= end) else { break };
            end = entry.start();
            entries.push_front(entry);
        }
        entries
    }
}
