//! The socket by which peers wake this endpoint's progress thread.

use std::os::fd::AsFd;

use fabric_core::{Fault, Result};

use super::{BATCH, INTERRUPTS, Manager, watch};
use crate::socket;

impl Manager {
    /// What peers interrupt this endpoint by.
    pub fn interrupt_number(&self) -> u64 {
        self.interrupts.as_ref().map_or(0, |&(number, _)| number)
    }

    /// Wakes the progress thread of the endpoint with that number.
    pub fn interrupt(&self, number: u64) {
        if let Some((_, own)) = &self.interrupts {
            socket::interrupt(number, own);
        }
    }

    /// Whether an interrupt has come since the last call.
    pub fn was_interrupted(&mut self) -> bool {
        std::mem::take(&mut self.is_interrupted)
    }

    pub fn open_interrupts(&mut self) -> Result<()> {
        self.close_interrupts();
        let number = fabric_core::system::random()?;
        let socket = socket::listen_for_interrupts(number)
            .and_then(|socket| watch(&self.epoll, &socket, INTERRUPTS).map(|()| socket))
            .map_err(|error| Fault::system("cannot open a socket", error))?;
        self.watcher.watch_input(socket.as_fd());
        self.interrupts = Some((number, socket));
        Ok(())
    }

    pub fn close_interrupts(&mut self) {
        if let Some((_, socket)) = self.interrupts.take() {
            self.retire(&socket, INTERRUPTS);
        }
    }

    /// Returns whether more may be waiting.
    pub(super) fn take_interrupts(&mut self) -> bool {
        let Some((_, socket)) = &self.interrupts else { return false };
        let taken = (0..BATCH).take_while(|_| socket::take_interrupt(socket)).count();
        self.is_interrupted |= taken > 0;
        taken == BATCH
    }
}
