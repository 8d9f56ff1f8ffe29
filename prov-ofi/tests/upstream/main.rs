//! Real transfers through upstream's providers, and through a library that demands every mode.

mod libraries;
mod loading;
mod messages;
mod one_sided;
mod rig;
mod waits;

use std::path::PathBuf;

use rig::Target;

fn run(library: fn() -> Option<PathBuf>, provider: &'static str, scenario: fn(&Target)) {
    let Some(path) = library() else { return };
    test_support::run_isolated(60, || scenario(&Target { registry: libraries::registry(&path), provider }));
}

macro_rules! tests {
    ($library:ident $provider:literal: $($module:ident::$scenario:ident)*) => {$(
        #[test]
        fn $scenario() {
            crate::run(crate::libraries::$library, $provider, crate::$module::$scenario);
        }
    )*};
}

/// The scenarios that every reliable provider passes, and those of the groups named.
macro_rules! suite {
    ($name:ident = $library:ident $provider:literal with $($group:ident)*) => {
        mod $name {
            tests!($library $provider:
                messages::messages_of_every_size_arrive
                messages::tags_match_and_segments_join
                messages::injects_copy_and_report_nothing
                messages::a_selective_queue_reports_what_was_asked_for
                messages::one_buffer_takes_many_messages
                messages::a_canceled_receive_fails_in_the_librarys_words
                messages::a_short_receive_fails
                messages::threads_share_a_domain_that_is_not_thread_safe
                one_sided::writes_and_reads_move_data
                one_sided::injected_writes_land
                one_sided::a_refusal_carries_the_call_the_code_and_the_text
                waits::a_message_ends_a_wait
            );
            $(suite!(@$group $library $provider);)*
        }
    };
    (@atomics $($target:tt)*) => { tests!($($target)*: one_sided::atomics_update_fetch_and_compare); };
    (@claims $($target:tt)*) => { tests!($($target)*: messages::a_peek_claims_a_message); };
    (@descriptors $($target:tt)*) => { tests!($($target)*: waits::the_descriptor_wakes_a_sleeper); };
    (@options $($target:tt)*) => { tests!($($target)*: messages::options_reach_the_library); };
    (@overflow $($target:tt)*) => { tests!($($target)*: messages::a_short_receive_reports_its_overflow); };
    (@timeouts $($target:tt)*) => {
        tests!($($target)*: waits::a_timeout_or_a_signal_ends_a_read waits::a_timeout_or_a_failure_ends_a_count);
    };
}

// Each has the groups that the provider itself supports. 1.17's shm cannot peek, and its waits ignore their timeouts.
suite!(newest_tcp = newest "tcp" with claims descriptors options timeouts);
suite!(newest_shm = newest "shm" with atomics claims timeouts);
suite!(newest_rxm = newest "tcp;ofi_rxm" with atomics claims descriptors overflow timeouts);
suite!(system_tcp = system "tcp" with atomics claims descriptors options timeouts);
suite!(system_shm = system "shm" with atomics);
suite!(strict_rxm = strict "tcp;ofi_rxm" with atomics claims descriptors options timeouts);

mod newest_udp {
    tests!(newest "udp": messages::a_datagram_arrives);
}
