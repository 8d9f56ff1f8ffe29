//! Reading back what the receiver of a lane has not finished with.

use fabric_engine::carrier::{MAX_HEADER_LEN, Salvage, Token};

use super::{Mark, Outbound};
use crate::inbound::{announcement, parts};
use crate::record::{BEGIN, CHUNK, FRAME, OFFER, Record, SWITCH};

impl Outbound {
    /// Tells `salvage` of the unread frames. `loan_at` names the loan that ends at a mark, if its release
    /// has not been reported. Memory that the peer has damaged ends the list early.
    pub fn salvage(&mut self, salvage: &mut dyn Salvage, loan_at: impl FnMut(Mark) -> Option<Token>) {
        self.refresh();
        self.replay(salvage, loan_at);
        for loan in &self.loans {
            // A loan with no record would otherwise take the place of an earlier frame's tail.
            if loan.end.is_none() || loan.token.is_none() {
                salvage.begin(&loan.header, loan.len);
            }
            if let Some(token) = loan.token {
                salvage.lent(token);
            }
        }
    }

    fn replay(&self, salvage: &mut dyn Salvage, mut loan_at: impl FnMut(Mark) -> Option<Token>) -> Option<()> {
        // The stream leaves the large ring only when all has been read, so its frames are never the older ones.
        let mut writers = [&self.ring, &self.other_ring];
        writers.sort_by_key(|writer| writer.memory().is_large());
        // What is to come of the current payload, which is unknown if that began before the head.
        let mut due = None;
        for writer in writers {
            let mut reader = writer.unread();
            while reader.position() < writer.position() {
                let record = Record::from_label(reader.peek()?);
                let line = reader.locate(record.lines()).ok()?;
                reader.advance(record.lines());
                // SAFETY: the record was located.
                let (header, body) = unsafe { parts(reader.memory(), line, record) };
                let end = Mark { is_large: writer.memory().is_large(), end: reader.position() };
                if self.is_out_of_turn(end) {
                    continue;
                }
                if let Some(token) = loan_at(end) {
                    // A loan takes the place of what is unfinished, which must not be the tail of an earlier frame.
                    if record.kind == FRAME && !body.is_empty() && header.len() <= MAX_HEADER_LEN {
                        salvage.begin(header, body.len());
                    }
                    salvage.lent(token);
                    due = Some(0);
                    continue;
                }
                let may_start = due.is_none_or(|due| due == 0) && header.len() <= MAX_HEADER_LEN;
                match record.kind {
                    FRAME if may_start => {
                        salvage.begin(header, body.len());
                        if !body.is_empty() {
                            salvage.absorb(body);
                        }
                        due = Some(0);
                    }
                    BEGIN | OFFER if may_start => {
                        salvage.begin(header, *due.insert(announcement(record, body).ok()?.0))
                    }
                    CHUNK if due.is_none_or(|due| body.len() <= due) => {
                        salvage.absorb(body);
                        due = due.map(|due| due - body.len());
                    }
                    SWITCH => {}
                    _ => return None,
                }
            }
        }
        Some(())
    }
}
