//! What takes more than one call: loans, refused frames and pulls.

use std::time::Instant;

use fabric_core::log::{self, Level, Subsystem};
use fabric_engine::transport::{PeerId, Sink};

use super::{Report, ShmTransport, announce, peers};
use crate::direct::Step;

impl ShmTransport {
    #[inline(never)]
    pub(super) fn poll_unfinished(&mut self, sink: &mut impl Sink) {
        let mut index = 0;
        while let Some(&peer) = self.attended.get(index) {
            if self.look_after(peer) {
                index += 1;
            } else {
                self.attended.swap_remove(index);
            }
        }
        self.advance_pulls(sink);
        self.tell(sink);
    }

    /// Returns whether the link needs another look.
    fn look_after(&mut self, peer: PeerId) -> bool {
        self.push_loan(peer);
        let Some(link) = self.link(peer) else { return false };
        if !link.exposed.is_empty() {
            link.outbound.beat();
        }
        link.outbound.still_lacks_room();
        link.attended = link.outbound.is_held_up() || !link.exposed.is_empty();
        let attended = link.attended;
        if !attended {
            link.outbound.wake();
        }
        if let Some(corrupt) = link.outbound.corrupt() {
            self.condemn(peer, peers::corruption(corrupt));
        }
        attended
    }

    #[inline(never)]
    pub(super) fn push_loans(&mut self) {
        for index in 0..self.attended.len() {
            self.push_loan(self.attended[index]);
        }
    }

    pub(super) fn push_loan(&mut self, peer: PeerId) {
        let Some(Some(link)) = self.links.get_mut(peer.index()) else { return };
        if !link.outbound.has_loan() {
            return;
        }
        let (line, was_grown) = (link.line, link.outbound.is_grown());
        let released = link.outbound.push(|lane| announce(lane, line, &self.switchboard, self.light_fences));
        let (grew, finished) = (link.outbound.is_grown() && !was_grown, !link.outbound.has_loan());
        if grew {
            self.note_growth();
        }
        self.reports.extend(released.map(|token| Report::Released(peer, token)));
        if finished {
            self.stir();
        }
    }

    /// Hands a pull back if its sender is polling, because two cores copy faster than the kernel
    /// does on one. Otherwise reads, a step at each poll.
    fn advance_pulls(&mut self, sink: &mut impl Sink) {
        while let Some(pull) = self.pulls.front_mut() {
            let inbound = self.inbound.of_mut(pull.peer);
            let silent = inbound.filter(|inbound| pull.has_begun() || inbound.pulse() == pull.pulse);
            let Some((process, inbound)) = silent.and_then(|inbound| Some((inbound.process?, inbound))) else {
                sink.pulled(pull.token, false);
                self.pulls.pop_front();
                continue;
            };
            if Instant::now() < pull.patience {
                return;
            }
            match pull.step(process) {
                Step::Partway => return,
                Step::Finished => sink.pulled(pull.token, true),
                Step::Failed(error) => {
                    // A bad address is the fault of one message, such as one in a device's memory.
                    if error.raw_os_error().is_some_and(|code| code != libc::EFAULT) {
                        inbound.process = None;
                    }
                    let message = format_args!("cannot read from process {process}, which will copy instead: {error}");
                    log::write(crate::NAME, Level::Info, Subsystem::EndpointData, message);
                    sink.pulled(pull.token, false);
                }
            }
            self.pulls.pop_front();
            return;
        }
    }
}
