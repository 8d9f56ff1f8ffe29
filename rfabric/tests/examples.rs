//! The examples run, and say what they should.

use std::process::Command;

fn output_of(example: &str) -> String {
    let build = Command::new(env!("CARGO")).args(["build", "--quiet", "--example", example]).status();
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
fn key_value() {
    assert_eq!(output_of("key_value"), "20 values are whole, and key 7 has None\n");
}
