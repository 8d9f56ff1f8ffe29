//! The emulated guest of `scripts/rdma-vm`, which has the kernel's verbs stack and two Soft-RoCE devices.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::OnceLock;

use crate::{TOOL_ABSENT, skip, target_directory, workspace_root};

/// Runs `command` there as root, in `directory`, which is all that it can write.
///
/// Where the guest cannot be had, this has already called [`skip`] and returns `None`.
pub fn run(seconds: u32, directory: &Path, command: &[impl AsRef<OsStr>]) -> Option<Output> {
    boot(seconds, directory, command).map_err(skip).ok()
}

fn boot(seconds: u32, directory: &Path, command: &[impl AsRef<OsStr>]) -> Result<Output, String> {
    let mut script = Command::new(workspace_root().join("scripts/rdma-vm"));
    script.args(command).current_dir(directory);
    script.env("RDMA_VM_TIMEOUT", seconds.to_string()).env("RDMA_VM_MEMORY", "1G");
    let output = script.output().expect("scripts/rdma-vm starts");
    match output.status.code() {
        Some(TOOL_ABSENT) => Err(String::from_utf8_lossy(&output.stderr).trim().to_owned()),
        _ => Ok(output),
    }
}

/// Runs `body` in the guest, by starting the calling test again in a process of its own.
///
/// The first call runs `prepare` here, and boots one guest for all the tests that the command line chooses.
pub fn run_test(prepare: fn(), body: impl FnOnce()) {
    const INSIDE: &str = "RFABRIC_TEST_IS_IN_GUEST";
    const FINISHED: &str = "the guest's body has finished";
    const EACH: &str = r#"for test; do timeout 900 "$0" "$test" --exact --include-ignored --nocapture >"$test" 2>&1 || echo "status $?" >>"$test"; done"#;
    static RUN: OnceLock<Result<(PathBuf, Output), String>> = OnceLock::new();
    if std::env::var_os(INSIDE).is_some() {
        body();
        return println!("{FINISHED}");
    }

    let run = RUN.get_or_init(|| {
        prepare();
        let program = std::env::current_exe().expect("the test has a path");
        let directory = target_directory().join("tmp").join(program.file_name().expect("the test has a name"));
        let _ = std::fs::remove_dir_all(&directory);
        std::fs::create_dir_all(&directory).expect("the target directory is writable");
        let arguments: Vec<_> = std::env::args().skip(1).collect();
        let list = |more: &[&str]| crate::succeeds(Command::new(&program).args(&arguments).arg("--list").args(more)).0;
        // The list has the ignored tests too.
        let runs_ignored = arguments.iter().any(|it| it == "--ignored" || it == "--include-ignored");
        let (list, ignored) = (list(&[]), if runs_ignored { String::new() } else { list(&["--ignored"]) });
        let (variable, program) = (format!("{INSIDE}=1"), program.to_string_lossy());
        let mut command = vec![&*variable, "sh", "-c", EACH, &program];
        command.extend(
            list.lines()
                .filter(|&line| ignored.lines().all(|it| it != line))
                .filter_map(|line| line.strip_suffix(": test")),
        );
        boot(1800, &directory, &command).map(|output| (directory, output))
    });
    let (directory, guest) = match run {
        Ok(run) => run,
        Err(reason) => return skip(reason),
    };
    let thread = std::thread::current();
    let test = thread.name().expect("the harness names a test's thread after the test");
    let said = std::fs::read_to_string(directory.join(test)).unwrap_or_default();
    if let Some(reason) = said.lines().find_map(|line| line.strip_prefix(&format!("SKIPPED: {test}: "))) {
        return skip(reason);
    }
    let passed = said.contains(FINISHED) && !said.lines().last().is_some_and(|line| line.starts_with("status "));
    assert!(passed, "{said}\nthe guest: {}\n{}", guest.status, String::from_utf8_lossy(&guest.stderr));
}
