//! Turning the batches that a closing connection gives back into the frames that they held.

use super::batch::records;
use super::{Channel, FIRST, MORE, Stage, split_first_record};
use crate::carrier::{Salvage, Token};

enum Batch {
    Copied { is_first: bool, bytes: Vec<u8> },
    Lent(Token),
}

#[derive(Default)]
pub(super) struct Batches {
    all: Vec<Batch>,
    /// What is missing of the last.
    due: usize,
}

impl Salvage for Batches {
    fn begin(&mut self, header: &[u8], len: usize) {
        self.due = len;
        match header.split_first() {
            Some((&kind @ (FIRST | MORE), start)) => {
                self.all.push(Batch::Copied { is_first: kind == FIRST, bytes: start.to_vec() });
            }
            // Nothing comes before the handshake.
            _ => self.all.clear(),
        }
    }

    fn absorb(&mut self, more: &[u8]) {
        self.due = self.due.saturating_sub(more.len());
        if let Some(Batch::Copied { bytes, .. }) = self.all.last_mut() {
            bytes.extend_from_slice(more);
        }
    }

    fn lent(&mut self, token: Token) {
        if std::mem::take(&mut self.due) > 0 {
            self.all.pop();
        }
        self.all.push(Batch::Lent(token));
    }
}

fn give_loan(token: Token, salvage: &mut dyn Salvage) {
    // The part for it to replace.
    salvage.begin(&[], 1);
    salvage.lent(token);
}

impl Channel {
    fn count_records(&self, batch: &Batch) -> u64 {
        match batch {
            Batch::Copied { bytes, .. } => records(bytes).count() as u64,
            Batch::Lent(token) => {
                self.lent.iter().find(|it| it.token() == *token).map_or(0, |it| it.records.end - it.records.start)
            }
        }
    }

    /// `batches` are the last that the inner carrier has accepted.
    pub(super) fn salvage(mut self, batches: Batches, room: &mut [u8], salvage: &mut dyn Salvage) {
        let Stage::Open(mut keys) = std::mem::take(&mut self.stage) else { return };
        keys.read_own_records();
        let accepted = self.waiting.as_ref().map_or(self.sent, |batch| batch.records.start);
        let mut next = accepted.saturating_sub(batches.all.iter().map(|batch| self.count_records(batch)).sum());
        let mut last_given = None;
        for batch in &batches.all {
            let first = next;
            next += self.count_records(batch);
            if let Some(index) = self.loans.iter().position(|loan| loan.records.contains(&first)) {
                if last_given.replace(index) != Some(index) {
                    give_loan(self.loans[index].token, salvage);
                }
            } else if let Batch::Copied { is_first, bytes } = batch {
                for (nonce, record) in (first..).zip(records(bytes).flatten()) {
                    let len = keys.cipher.read_message(nonce, record, room).expect("this side has sealed it");
                    match split_first_record(&room[..len]).filter(|_| *is_first && nonce == first) {
                        Some((header, total, bytes)) => {
                            salvage.begin(header, total);
                            salvage.absorb(bytes);
                        }
                        None => salvage.absorb(&room[..len]),
                    }
                }
            }
        }
        if let Some(loan) = self.loans.back().filter(|_| self.is_sealing() && last_given != Some(self.loans.len() - 1))
        {
            give_loan(loan.token, salvage);
        }
    }
}
