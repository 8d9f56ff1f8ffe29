//! The examples run, and say what they should.

fn output_of(example: &str) -> String {
    // With the features of the whole workspace, `make test` has built it already.
    let build = test_support::cargo().args(["build", "--quiet", "--workspace", "--example", example]).status();
    assert!(build.unwrap().success());
    let tests = std::env::current_exe().unwrap();
    let program = tests.ancestors().nth(3).unwrap().join("debug/examples").join(example);
    let output = test_support::isolated(120).arg(program).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn ping_pong() {
    assert_eq!(output_of("ping_pong"), "the ball was hit 200 times\n");
}

#[test]
fn rpc() {
    assert_eq!(output_of("rpc"), "50 clients got 1000 correct answers\n");
}

#[test]
fn rpc_server() {
    let said = [
        "sleepy: stalled with 8 requests half sent",
        "hasty: left before its answer",
        "deaf: was dropped",
        "greedy: 1048576 bytes are too many",
        "polite: 200 of 200 answers were right",
        "polite: 200 of 200 answers were right",
        "6 clients came and went, and 1 was evicted",
    ];
    assert_eq!(output_of("rpc_server").lines().collect::<Vec<_>>(), said);
}

#[test]
fn kv_cache() {
    assert_eq!(output_of("kv_cache"), "the decoder has 2000 of 2000 pages\n");
}

#[test]
fn key_value() {
    assert_eq!(output_of("key_value"), "20 values are whole, and key 7 has None\n");
}

#[test]
fn the_outside_provider_conforms() {
    const EXAMPLE: &str = "examples/outside-provider";
    let program = test_support::build_outside(EXAMPLE, |cargo| _ = cargo.arg("--all-targets"));
    // As `build_outside` has it, so that nothing is built again.
    let mut cargo = test_support::isolated(600);
    test_support::forget_package(&mut cargo).args([
        env!("CARGO"),
        "test",
        "--offline",
        "--test",
        "conformance",
        "--",
        "--nocapture",
    ]);
    cargo.current_dir(test_support::workspace_root().join(EXAMPLE));
    cargo.env("CARGO_TARGET_DIR", program.ancestors().nth(2).unwrap()).env("CARGO_PROFILE_DEV_DEBUG", "0");
    cargo.env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver").env("CLIPPY_ARGS", "-Dwarnings");
    let (said, _) = test_support::succeeds(&mut cargo);
    assert!(said.contains("test result: ok. 1 passed"), "{said}");
}
