//! How rare events reach an endpoint, whether or not its application is polling.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fabric_engine::Alarm;

use crate::lock;
use crate::watcher::Listener;

/// What a device has reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    PortDown(u8),
    /// The port is up again, or has another LID or other tables.
    PortChanged(u8),
    /// The event's name.
    Fatal(&'static str),
    /// A completion queue or shared receive queue, by its address, with the event's name.
    QueueBroken(usize, &'static str),
    /// A queue pair, by its number, with the event's name.
    PairBroken(u32, &'static str),
}

pub(crate) struct Attention {
    is_raised: AtomicBool,
    notices: Mutex<Vec<Notice>>,
    /// Has the engine's thread call the transport, if the application does not.
    pub alarm: Alarm,
}

impl Attention {
    pub fn new(alarm: Alarm) -> Self {
        Self { is_raised: false.into(), notices: Mutex::default(), alarm }
    }

    #[inline(always)]
    pub fn is_raised(&self) -> bool {
        self.is_raised.load(Ordering::Relaxed)
    }

    pub fn notify(&self, notice: Notice) {
        lock(&self.notices).push(notice);
        self.wake();
    }

    /// Lowers it, before the events are read.
    pub fn take(&self) -> Vec<Notice> {
        self.is_raised.store(false, Ordering::SeqCst);
        std::mem::take(&mut lock(&self.notices))
    }
}

impl Listener for Attention {
    fn wake(&self) {
        self.is_raised.store(true, Ordering::SeqCst);
        // Without the thread, the application's next poll sees the flag.
        _ = self.alarm.set(Duration::ZERO);
    }
}
