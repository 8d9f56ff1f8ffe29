//! Unmodified programs that are suspended from outside, and dumped and restored by CRIU.

mod failures;
mod hosts;
pub mod job;
mod pair;
mod whole;

use std::os::unix::process::CommandExt;
use std::process::Command;

use test_support::{skip, succeeds};

use pair::{PROVIDERS, complaint, finish, restore, rfabric, tool, traders, wait_until, with_tools};

#[test]
fn one_of_two_is_dumped_and_restored_while_the_other_runs_on() {
    with_tools(true, || {
        for provider in PROVIDERS {
            let mut pair = traders(provider);
            pair[0].try_dump("running").expect_err("a process in the middle of its traffic cannot be dumped");
            for images in ["first", "second", "third"] {
                pair[1].trades();
                succeeds(&mut rfabric("suspend", &[&pair[0]]));
                pair[0].dump(images);
                // Long enough for the other to find nobody there.
                std::thread::sleep(std::time::Duration::from_millis(100));
                restore(images);
                succeeds(&mut rfabric("resume", &[&pair[0]]));
            }
            pair[1].trades();
            finish(&pair);
        }
    });
}

#[test]
fn a_whole_job_is_restored_again_and_again_from_the_same_images() {
    with_tools(true, || {
        for provider in PROVIDERS {
            let mut pair = traders(provider);
            succeeds(&mut rfabric("suspend", &[&pair[0], &pair[1]]));
            pair.iter_mut().zip(["a", "b"]).for_each(|(trader, images)| trader.dump(images));
            for attempt in 0..3 {
                // The first finds nobody at the other's address.
                for (trader, images) in pair.iter().zip(["a", "b"]).cycle().skip(attempt).take(2) {
                    restore(images);
                    succeeds(&mut rfabric("resume", &[trader]));
                }
                pair[0].trades();
                if attempt < 2 {
                    pair.iter().for_each(|trader| trader.signal("STOP"));
                    pair.iter().for_each(|trader| trader.signal("KILL"));
                    pair.iter_mut().for_each(pair::Trader::await_end);
                }
            }
            finish(&pair);
        }
    });
}

#[test]
fn a_process_restored_to_an_older_state_than_its_peer_has_seen_gets_an_error() {
    with_tools(true, || {
        for provider in PROVIDERS {
            let mut pair = traders(provider);
            for images in ["old", "new"] {
                succeeds(&mut rfabric("suspend", &[&pair[0]]));
                pair[0].dump(images);
                restore("old");
                succeeds(&mut rfabric("resume", &[&pair[0]]));
                (images == "old").then(|| pair[1].trades());
            }
            let result = pair[0].result();
            assert!(
                result.contains("was restored to a state older than") && result.contains("FI_ECONNABORTED"),
                "{result}"
            );
        }
    });
}

/// The image cannot be written, after the network has been suspended.
#[test]
fn report_d_a_dump_that_fills_its_file_system_leaves_a_job_that_finishes() {
    with_tools(true, || {
        for provider in PROVIDERS {
            let pair = traders(provider);
            std::fs::create_dir("small").unwrap();
            succeeds(Command::new("mount").args(["-t", "tmpfs", "-o", "size=1m", "tmpfs", "small"]));
            succeeds(&mut rfabric("suspend", &[&pair[0], &pair[1]]));
            let log = pair[0].try_dump("small").unwrap_err();
            assert!(log.contains("No space left on device"), "{log}");
            succeeds(&mut rfabric("resume", &[&pair[0], &pair[1]]));
            pair[0].trades();
            finish(&pair);
        }
    });
}

#[test]
fn the_status_shows_what_would_block_a_dump_and_who_is_suspended() {
    with_tools(false, || {
        for (provider, blocker) in
            PROVIDERS.into_iter().zip(["TCP connection", "shared memory lane", "Unix connection", "userfaultfd"])
        {
            let pair = traders(provider);
            let (text, _) = succeeds(&mut rfabric("status", &[&pair[0]]));
            assert!(
                [" is running", "posted receives", "connected", "cache: ", blocker]
                    .iter()
                    .all(|part| text.contains(part)),
                "{text}"
            );
            (0..2).for_each(|_| _ = succeeds(&mut rfabric("suspend", &[&pair[0]])));
            let status = pair[0].status();
            assert!(status["suspended"] == true && status["blockers"] == serde_json::json!([]), "{status}");
            let maps = std::fs::read_to_string(format!("/proc/{}/maps", pair[0].pid())).unwrap();
            assert!(!maps.contains("memfd") && !maps.contains("io_uring"), "{maps}");
            wait_until("the peer to know", || pair[1].status()["endpoints"][0]["peers"][0]["state"] == "suspended");
            (0..2).for_each(|_| _ = succeeds(&mut rfabric("resume", &[&pair[0]])));
            pair[0].trades();
            finish(&pair);
        }
    });
}

#[test]
fn a_peer_that_does_not_poll_is_either_not_needed_or_named() {
    with_tools(false, || {
        for provider in PROVIDERS {
            let pair = traders(provider);
            let address = pair[1].status()["endpoints"][0]["address"].as_str().unwrap().to_owned();
            pair[1].signal("STOP");
            if provider == "gni-sim" {
                let said = complaint(&mut rfabric("suspend --timeout 0.2", &[&pair[0]]));
                assert!(
                    said.contains(&format!("waited 200 ms for the peer {address}")) && said.contains("FI_ETIMEDOUT"),
                    "{said}"
                );
                assert_eq!(pair[0].status()["suspended"], false);
            } else {
                succeeds(&mut rfabric("suspend", &[&pair[0]]));
                succeeds(&mut rfabric("resume", &[&pair[0]]));
            }
            pair[1].signal("CONT");
            pair[0].trades();
            finish(&pair);
        }
    });
}

#[test]
fn an_order_that_one_process_cannot_take_leaves_all_running() {
    with_tools(false, || {
        let pair = traders("tcp");
        let said =
            complaint(rfabric("suspend", &[&pair[0]]).args([std::process::id(), 999_999].map(|pid| pid.to_string())));
        assert!(
            ["FI_RFABRIC_CONTROL=1", "process 999999: does not exist", "have been resumed"]
                .iter()
                .all(|part| said.contains(part)),
            "{said}"
        );
        pair[0].trades();
        finish(&pair);
    });
}

#[test]
fn only_the_same_user_gives_orders() {
    with_tools(false, || {
        // The user that it runs as may not be allowed into the build's directory.
        let tools = std::env::var("TOOLS").unwrap();
        succeeds(Command::new("sh").args(["-c", "cp -L $0/trader $0/libfabric.so.1 /dev/shm", &tools]));
        let mut trader = Command::new("/dev/shm/trader");
        trader.args(["a", "b"]).current_dir("/dev/shm").env("FI_RFABRIC_CONTROL", "1").uid(1234);
        let Ok(mut trader) = trader.spawn() else { return skip("there is no second user") };
        wait_until("the trader", || std::fs::read_link("/dev/shm/a.address").is_ok());
        let said = complaint(tool("rfabric").args(["suspend", &trader.id().to_string()]));
        assert!(said.contains("user 0 is not the process's own") && said.contains("FI_EACCES"), "{said}");
        trader.kill().and_then(|()| trader.wait()).unwrap();
    });
}
