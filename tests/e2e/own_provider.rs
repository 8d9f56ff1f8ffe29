//! The manual's steps for offering a provider of one's own to C programs.

use std::process::Command;

use test_support::{build_outside, isolated, succeeds};

use crate::clients::has_debians_tools;
use crate::{all_cores, library, scratch, sent_by};

const MANUAL: &str = include_str!("../../docs/providers.md");

#[test]
fn c_programs_use_a_library_that_is_built_as_the_manual_says() {
    assert!(MANUAL.contains(include_str!("../../examples/outside-provider/libfabric/Cargo.toml")));
    if !has_debians_tools() {
        return;
    }
    let (statistics, _turn) = (scratch().join("statistics"), all_cores());
    let own = build_outside("examples/outside-provider", |_| {}).with_file_name("libfabric.so");
    let symbols = |library| succeeds(Command::new("nm").args(["-D", "--defined-only", "-j"]).arg(library)).0;
    assert_eq!(symbols(&own), symbols(&library()));

    let script = r#"export LD_PRELOAD="$0"
        fi_info -l | grep -x -e tcp: -e letterbox:
        ping="fi_pingpong -p letterbox -e rdm -c -I 20"
        $ping >/dev/null & server=$!
        until ss -Hltn sport = :47592 | grep -q .; do sleep 0.05; done
        $ping 127.0.0.1 && wait $server"#;
    let (said, errors) =
        succeeds(isolated(120).env("FI_RFABRIC_STATS", &statistics).args(["sh", "-ec", script]).arg(own));
    assert!(said.starts_with("tcp:\nletterbox:\n"), "{said}");
    assert_eq!((said.matches("=20").count(), &*errors), (6, ""), "{said}");
    assert_eq!(sent_by("letterbox", &statistics).iter().filter(|&&operations| operations >= 120).count(), 2);
}
