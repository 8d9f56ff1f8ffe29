//! The provider from C, through `libfabric.so.1`.

use std::path::Path;
use std::process::Command;

const MANUAL: &str = include_str!("../../docs/gni-sim.md");

fn stderr_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{command:?}: {stderr}");
    stderr
}

/// Runs one part of `c_api.c`, and returns what the library printed.
fn run(part: &str) -> Option<String> {
    let (headers, root) = (test_support::peer("headers")?.join("usr/include"), test_support::workspace_root());
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("gni-sim-{part}"));

    let (library, program) = (directory.join("libfabric.so.1"), directory.join("c_api"));
    std::fs::create_dir_all(&directory).unwrap();
    std::fs::copy(test_support::release("libfabric.so"), &library).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Wextra", "-Werror", "-Wno-deprecated-declarations", "-Wl,-rpath,$ORIGIN", "-isystem"]);
    stderr_of(cc.arg(headers).arg(root.join("prov-gni-sim/tests/c_api.c")).arg(library).arg("-o").arg(&program));
    Some(stderr_of(Command::new(program).arg(part).env_clear()))
}

#[test]
fn each_of_the_six_faults_of_fi_mr_reg_has_its_own_message() {
    let Some(printed) = run("register") else { return };
    assert!(printed.contains("the gni provider is gni-sim"), "{printed}");
    let messages: Vec<_> = printed.lines().filter_map(|line| Some(&line[line.find("fi_mr_reg")?..])).collect();
    let culprits = ["offset 8", "buf NULL", "mr ", "access 0", "access FI_MULTI_RECV", "domain FI_CLASS_FABRIC"];
    assert_eq!(messages.len(), culprits.len(), "{printed}");
    for (message, culprit) in messages.iter().zip(culprits) {
        assert!(message.contains(&format!(": {culprit}")) && MANUAL.contains(message), "{printed}");
    }
}

#[test]
fn fi_open_ops_gives_the_domain_operations() {
    let Some(printed) = run("operations") else { return };
    assert!(printed.contains("GNI_MR_CACHE \"large\" is no kind of cache"), "{printed}");
}
