//! The provider on the kernel's verbs stack, in a guest with two Soft-RoCE devices.

mod auto;
mod checker;
mod echo;
mod failures;
mod inventory;
mod pinning;
mod rma;
mod strangers;
#[path = "../support/mod.rs"]
mod support;
mod suspension;
mod transfers;

use std::process::Command;

use echo::Echo;
use fabric_core::*;
use prov_verbs::{Config, Verbs};
use support::*;

/// Nothing can be built in the guest, so what any test needs is built before it boots.
fn run_test(body: impl FnOnce()) {
    test_support::guest::run_test(inventory::build_witness, body);
}

fn places(config: &Config) -> [Place; 2] {
    ["rxe0", "rxe1"].map(|device| Place::new(Verbs::new(config.clone()), device))
}

/// As if the ports had no IP address.
fn by_number() -> Config {
    Config { use_cm: false, ..Config::default() }
}

fn shell(script: &str) {
    test_support::succeeds(Command::new("sh").args(["-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")]));
}

/// A change to the guest, with the script that undoes it before the next test.
struct Change(&'static str);

impl Change {
    fn new(script: &str, undo: &'static str) -> Self {
        shell(script);
        Self(undo)
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        shell(self.0);
    }
}

const NOBODY: u32 = 65534;

/// Gives up root for good, and with that its exemption from the memlock limit.
fn become_a_user(memlock: u64) {
    // SAFETY: these have no precondition. A process that has changed its user cannot otherwise read its own maps.
    let failures = unsafe {
        let limit = libc::rlimit { rlim_cur: memlock, rlim_max: memlock };
        [libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), libc::setuid(NOBODY), libc::prctl(libc::PR_SET_DUMPABLE, 1)]
    };
    assert_eq!(failures, [0; 3]);
}
