//! The library as a guest in processes with habits of their own: `tests/c/guest.c`.

use test_support::{isolated, succeeds};

/// Runs the habit on each provider after `prelude`, and gives what was printed on standard error.
fn bears(habit: &str, providers: &[&str], prelude: &str) -> String {
    // The sanitizer has stacks, an allocator and a need for address space of its own.
    let Some(program) = crate::c_programs::build_with("guest", "-O0") else { return String::new() };
    let mut logged = String::new();
    for provider in providers {
        let script = format!(r#"{prelude} exec "$0" {habit}"#);
        let (said, log) =
            succeeds(isolated(240).env("FI_PROVIDER", provider).args(["bash", "-c", &script]).arg(&program));
        assert_eq!(said, "done\n", "{provider}: {log}");
        logged += &log;
    }
    logged
}

const ALL: &[&str] = &["auto", "tcp", "shm"];

#[test]
fn every_call_fits_a_small_stack() {
    bears("small_stack", &["auto", "tcp", "sockets"], "");
    bears("small_stack", &["auto"], "FI_RFABRIC_KEY=secret FI_LOG_LEVEL=debug FI_RFABRIC_STATS=/dev/null");
}

#[test]
fn a_thread_is_cancelled_in_each_blocking_call_and_in_no_other() {
    assert_eq!(bears("cancellation", &["auto"], "") + &bears("pending_cancellation", ALL, ""), "");
}

#[test]
fn a_child_opens_its_own_while_its_parents_threads_do() {
    assert_eq!(bears("forks", ALL, ""), "");
}

#[test]
fn a_daemon_goes_on_with_what_it_has_opened() {
    assert_eq!(bears("daemons", &["auto", "tcp", "shm", "sockets"], ""), "");
    bears("daemon_closes_region", ALL, "");
}

#[test]
fn a_child_that_is_no_daemon_does_not_hide_its_parents_end() {
    assert_eq!(bears("orphans", ALL, "").matches("fi_read(to ").count(), 4 * ALL.len());
}

#[test]
fn each_query_sees_the_interfaces_as_they_are() {
    assert_eq!(bears("changing_interfaces", &["auto", "tcp"], ""), "");
}

#[test]
fn a_fork_handler_of_the_programs_may_wait_for_a_thread_that_calls() {
    assert_eq!(bears("own_fork_handlers", ALL, ""), "");
}

#[test]
fn a_child_takes_nothing_from_a_job() {
    bears("meddling_child", ALL, "");
}

#[test]
fn standard_error_may_be_broken_or_closed() {
    bears("broken_pipe", &["auto", "tcp"], "");
    bears("closed_streams", ALL, "");
}

#[test]
fn forty_megabytes_of_address_space_are_enough() {
    bears("whole_life", &["auto", "tcp"], "ulimit -v 40000;");
}
