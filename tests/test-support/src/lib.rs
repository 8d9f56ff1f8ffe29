//! What the workspace's tests share: other projects' releases, isolation, and skips that show.

pub mod guest;
pub mod heap;

use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The status with which the scripts say that a tool is absent.
const TOOL_ABSENT: i32 = 77;

/// The directory of the workspace's `Cargo.toml`.
pub fn workspace_root() -> PathBuf {
    let member = Path::new(env!("CARGO_MANIFEST_DIR"));
    member.ancestors().nth(2).expect("this crate lies in the workspace's tests/").to_owned()
}

/// The prefix of a release that `scripts/peer` knows, installed on first use.
///
/// Where the installer is absent, this has already called [`skip`] and returns `None`.
///
/// # Panics
///
/// When the installation fails for any other reason.
pub fn peer(name: &str) -> Option<PathBuf> {
    let script = workspace_root().join("scripts/peer");
    let output = Command::new(script).arg(name).output().expect("scripts/peer starts");
    let complaint = String::from_utf8_lossy(&output.stderr);
    if output.status.code() == Some(TOOL_ABSENT) {
        skip(complaint.trim());
        return None;
    }
    assert!(output.status.success(), "scripts/peer {name}: {}\n{complaint}", output.status);
    let prefix = String::from_utf8(output.stdout).expect("the cache's path is UTF-8");
    Some(prefix.trim_end_matches('\n').into())
}

/// Reports that the calling test cannot run here. The caller then returns.
///
/// # Panics
///
/// When `CI` is `true`: there, every test has to run.
pub fn skip(reason: impl Display) {
    let thread = std::thread::current();
    let line = format!("SKIPPED: {}: {reason}", thread.name().unwrap_or("a test"));
    // The harness captures `eprintln!` but not the stream, and may be in the middle of a line.
    std::io::stderr().write_all(format!("\n{line}\n").as_bytes()).expect("stderr is writable");
    let in_ci = std::env::var("CI").is_ok_and(|value| value.eq_ignore_ascii_case("true"));
    assert!(!in_ci, "no test may be skipped when CI=true: {reason}");
}

/// `scripts/isolated`, to which the caller adds a program and its arguments.
///
/// The program has loopback as its only network and an empty `/dev/shm`. Everything that it starts
/// ends with it, or after `seconds`.
pub fn isolated(seconds: u32) -> Command {
    let mut command = Command::new(workspace_root().join("scripts/isolated"));
    command.arg(seconds.to_string());
    command
}

/// Runs `body` under [`isolated`], by starting the calling test again in a process of its own.
///
/// Make this the test's only statement with an effect: what comes before it runs twice.
pub fn run_isolated(seconds: u32, body: impl FnOnce()) {
    run_isolated_with(seconds, |_| {}, body);
}

/// As [`run_isolated`]; `prepare` may set the new process's environment.
pub fn run_isolated_with(seconds: u32, prepare: impl FnOnce(&mut Command), body: impl FnOnce()) {
    const INSIDE: &str = "RFABRIC_TEST_IS_ISOLATED";
    const FINISHED: &str = "the isolated body has finished";
    if std::env::var_os(INSIDE).is_some() {
        body();
        return println!("{FINISHED}");
    }

    let thread = std::thread::current();
    let test = thread.name().expect("the harness names a test's thread after the test");
    let mut command = isolated(seconds);
    command.arg(std::env::current_exe().expect("the test has a path"));
    command.args([test, "--exact", "--include-ignored", "--nocapture"]).env(INSIDE, "1");
    prepare(&mut command);
    let output = command.output().expect("scripts/isolated starts");
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    if output.status.code() == Some(TOOL_ABSENT) {
        return skip(stderr.trim());
    }
    let passed = output.status.success() && stdout.contains(FINISHED);
    // The reason comes first, since logs are cut short.
    assert!(passed, "{} (the limit is {seconds} s)\n{stderr}\n{stdout}", output.status);
    for line in stderr.lines() {
        if let Some(reason) = line.strip_prefix(&format!("SKIPPED: {test}: ")) {
            skip(reason);
        }
    }
}

/// Cargo, without what it has told this test of its own package.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    forget_package(&mut cargo);
    cargo
}

/// `ring`'s build script watches these variables, so it and all above it would be built again for each package's tests.
pub fn forget_package(command: &mut Command) -> &mut Command {
    let is_of_package =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") || name == "OUT_DIR";
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_of_package)) {
        command.env_remove(name);
    }
    command
}

/// The file `name` of a release build, which is made first if it is out of date. `RFABRIC_TEST_PROFILE`
/// may name a profile that is quicker to build.
pub fn release(name: &str) -> PathBuf {
    let profile = std::env::var("RFABRIC_TEST_PROFILE").unwrap_or_else(|_| "release".to_owned());
    static BUILT: std::sync::Once = std::sync::Once::new();
    BUILT.call_once(|| {
        let build = cargo().args(["build", "--quiet", "--profile", &profile]).current_dir(workspace_root()).status();
        assert!(build.expect("cargo starts").success(), "the release build failed");
    });
    target_directory().join(profile).join(name)
}

/// Builds and lints a crate that lies outside the workspace, with the versions that the workspace has locked.
pub fn build_outside(path: &str, prepare: impl FnOnce(&mut Command)) -> PathBuf {
    let (directory, target) = (workspace_root().join(path), target_directory().join("outside"));
    if !directory.join("Cargo.lock").exists() {
        std::fs::copy(workspace_root().join("Cargo.lock"), directory.join("Cargo.lock"))
            .expect("the checkout is writable");
    }
    let mut cargo = cargo();
    cargo
        .args(["build", "--quiet"])
        .current_dir(&directory)
        .env("CARGO_TARGET_DIR", &target)
        .env("CARGO_PROFILE_DEV_DEBUG", "0");
    // As `cargo clippy` does, which would go through every dependency a second time.
    prepare(cargo.env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver").env("CLIPPY_ARGS", "-Dwarnings"));
    succeeds(&mut cargo);
    target.join("debug").join(directory.file_name().expect("a crate's directory has a name"))
}

/// Where cargo puts what it builds.
pub fn target_directory() -> PathBuf {
    let test = std::env::current_exe().expect("the test has a path");
    test.ancestors().nth(3).expect("a test lies in TARGET/PROFILE/deps").to_owned()
}

/// Runs `command`, and gives its standard output and error.
///
/// # Panics
///
/// When it does not succeed.
#[track_caller]
pub fn succeeds(command: &mut Command) -> (String, String) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    assert!(output.status.success(), "{command:?}: {}\n{stdout}\n{stderr}", output.status);
    (stdout, stderr)
}
