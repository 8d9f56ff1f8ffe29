//! Turning the records that a closing connection gives back into the frames that they held.

use super::{Channel, FIRST, MORE, Stage, split_first_record};
use crate::carrier::{Salvage, Token};

/// Each with whether it starts a frame. `None` stands for the one that was on loan.
#[derive(Default)]
pub(super) struct Records(Vec<Option<(bool, Vec<u8>)>>);

impl Salvage for Records {
    fn begin(&mut self, header: &[u8], _len: usize) {
        match header.split_first() {
            Some((&kind @ (FIRST | MORE), start)) => self.0.push(Some((kind == FIRST, start.to_vec()))),
            // Nothing comes before the handshake.
            _ => self.0.clear(),
        }
    }

    fn absorb(&mut self, bytes: &[u8]) {
        if let Some(Some((_, record))) = self.0.last_mut() {
            record.extend_from_slice(bytes);
        }
    }

    fn lent(&mut self, _token: Token) {
        self.0.push(None);
    }
}

impl Channel {
    /// `records` are the last that the inner carrier has accepted.
    pub(super) fn salvage(self, Records(records): Records, room: &mut [u8], salvage: &mut dyn Salvage) {
        let Stage::Open(mut keys) = self.stage else { return };
        keys.read_own_records();
        let waiting = self.loan.as_ref().is_some_and(|loan| loan.has_waiting_record());
        let first = (self.sent - u64::from(waiting)).saturating_sub(records.len() as u64);
        let end = self.loan.as_ref().map_or(self.sent, |loan| loan.first_record);
        for (nonce, (is_first, record)) in (first..end).zip(records.into_iter().map_while(|record| record)) {
            let len = keys.cipher.read_message(nonce, &record, room).expect("this side has sealed it");
            match split_first_record(&room[..len]).filter(|_| is_first) {
                Some((header, total, bytes)) => {
                    salvage.begin(header, total);
                    salvage.absorb(bytes);
                }
                None => salvage.absorb(&room[..len]),
            }
        }
        if let Some(loan) = &self.loan {
            // The part for it to replace.
            salvage.begin(&[], 1);
            salvage.lent(loan.token);
        }
    }
}
