//! The command, as a user runs it.

mod bench;
mod conform;
mod doctor;
mod hosts;
mod info;
mod reference;

use std::process::{Command, Output};

use test_support::isolated;

const COMMAND: &str = env!("CARGO_BIN_EXE_rfabric");

/// The exit status, the standard output and the standard error.
type Outcome = (i32, String, String);

fn outcome(output: Output) -> Outcome {
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), stdout, stderr)
}

fn run(command: &mut Command) -> Outcome {
    outcome(command.output().unwrap())
}

fn rfabric(arguments: &[&str]) -> Outcome {
    run(isolated(600).arg(COMMAND).args(arguments))
}

/// Runs a shell script, in which `$0` is the command.
fn script(text: &str) -> Outcome {
    run(isolated(120).args(["sh", "-ec", text, COMMAND]))
}

fn json(text: &str) -> serde_json::Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text}"))
}

#[test]
fn mistakes_are_refused_by_name() {
    for (arguments, says) in [
        ("conform -p tpc", "\"tpc\" is no provider"),
        ("conform -p tcp -f nothing-like-it", "chooses no case"),
        ("conform -p tcp --library /no/such/library.so", "/no/such/library.so"),
        ("conform -p tcp --junit /no/such/report.xml", "--junit /no/such/report.xml"),
        ("conform -p tcp --report /no/such/report.txt", "--report /no/such/report.txt"),
        ("conform -p tcp --peer 127.0.0.1", "first run `rfabric conform --listen` there"),
        ("conform --peer 127.0.0.1", "--provider"),
        ("conform --listen -p tcp", "cannot be used with"),
        ("doctor --conform", "--peer"),
        ("bench -p tpc", "\"tpc\" is no provider"),
        ("bench -s 2g", "from 1 to 1g"),
        ("bench -t 0", "from 0.001 to 3600"),
        ("bench -p verbs", "rfabric cannot be timed on verbs"),
        ("bench --plot /no/such/plot.svg", "--plot /no/such/plot.svg"),
        ("bench --peer 127.0.0.1", "first run `rfabric bench --listen` there"),
        ("bench --listen 70000", "a port is at most 65535"),
        ("doctor no-such-program", "no-such-program is no file"),
        ("doctor --peer no-such-host.invalid", "cannot resolve \"no-such-host.invalid\""),
        ("info -p tpc", "\"tpc\" is no provider"),
        ("info -c FI_TAGED", "FI_TAGGED"),
        ("info -H inject_sise=1", "inject_size"),
        ("info -H inject_size", "give FIELD=VALUE"),
        ("info -t rdm -H ep_attr.type=msg", "ep_attr.type is given twice"),
        ("run --library /etc/passwd -- true", "/etc/passwd is no shared library"),
    ] {
        let (status, _, errors) = rfabric(&Vec::from_iter(arguments.split(' ')));
        assert!(status == 2 && errors.contains(says), "{arguments}: {errors}");
    }
}

#[test]
fn only_a_terminal_gets_colour() {
    let has_colour = |text: &str| script(&format!("export TERM=xterm; unset NO_COLOR CI; {text}")).1.contains('\x1b');
    for subcommand in ["info", "doctor"] {
        let on_terminal = format!("script -qec \"'$0' {subcommand}\" /dev/null");
        assert!(has_colour(&on_terminal), "{subcommand}");
        assert!(!has_colour(&format!("NO_COLOR=1 {on_terminal}")), "{subcommand}");
        assert!(!has_colour(&format!("\"$0\" {subcommand}")), "{subcommand}");
    }
}

#[test]
fn a_closed_pipe_is_no_complaint() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    for arguments in [&["info", "-v"][..], &["info", "--json"], &["doctor"], &["completions", "bash"]] {
        let (_, _, errors) = run(isolated(60).arg(COMMAND).args(arguments).stdout(writer.try_clone().unwrap()));
        assert_eq!(errors, "", "{arguments:?}");
    }
}

#[test]
fn a_closed_standard_error_changes_no_status() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(run(isolated(60).args([COMMAND, "info", "-p", "tpc"]).stderr(writer)).0, 2);
}

#[test]
fn a_key_is_made_shown_installed_and_replaced() {
    let (status, said, errors) = script(
        r#"mkdir /dev/shm/one /dev/shm/two
        HOME=/dev/shm/one "$0" key
        HOME=/dev/shm/one "$0" key --print | HOME=/dev/shm/two "$0" key --install
        cmp /dev/shm/one/.rfabric-key /dev/shm/two/.rfabric-key
        stat -c %a /dev/shm/two/.rfabric-key
        echo short | HOME=/dev/shm/two "$0" key --install || cmp /dev/shm/one/.rfabric-key /dev/shm/two/.rfabric-key
        HOME=/dev/shm/two "$0" key --new
        ! cmp -s /dev/shm/one/.rfabric-key /dev/shm/two/.rfabric-key"#,
    );
    let [one, two] = ["one", "two"].map(|home| format!("/dev/shm/{home}/.rfabric-key"));
    assert_eq!((status, said), (0, format!("{one}\n{two}\n600\n{two}\n")), "{errors}");
    assert!(errors.contains("16 to 4096 bytes"), "{errors}");
}
