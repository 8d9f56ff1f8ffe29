//! Two hosts: this test's network namespace, and a second one on a cable to it.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};

use test_support::succeeds;

use crate::{COMMAND, Outcome, outcome, run};

pub const FAR: &str = "10.77.0.2";

/// Runs `test` in isolation, where `near` is 10.77.0.1 and the other host's `far` is [`FAR`].
pub fn with_two_hosts(test: impl FnOnce(&Hosts)) {
    test_support::run_isolated(300, || {
        let mut holder = Command::new("unshare");
        holder.args(["--net", "sh", "-c", "echo; read -r _"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut holder = holder.spawn().unwrap();
        holder.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let hosts = Hosts { far: holder.id().to_string() };
        hosts.here(&format!("ip link add far index 50 netns {} type veth peer name near", hosts.far));
        hosts.here("ip address add 10.77.0.1/24 dev near; ip link set near up");
        hosts.there(&format!("ip address add {FAR}/24 dev far; ip link set far up; ip link set lo up; {}", up("far")));
        hosts.here(&up("near"));
        test(&hosts);
        holder.wait().unwrap();
    });
}

/// A script that waits for an interface.
pub fn up(name: &str) -> String {
    format!("until ip link show {name} | grep -q 'state UP'; do sleep 0.01; done")
}

pub struct Hosts {
    far: String,
}

impl Hosts {
    pub fn here(&self, script: &str) {
        succeeds(Command::new("sh").args(["-ec", script]));
    }

    pub fn there(&self, script: &str) {
        succeeds(self.far_shell().arg(script));
    }

    fn far_shell(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.far, "--net", "sh", "-ec"]);
        command
    }

    /// Runs one script there until it listens, and then another here. In both, `$0` is the command.
    pub fn meet(&self, listener: &str, caller: &str) -> [Outcome; 2] {
        let mut command = self.far_shell();
        let mut far = command.args([listener, COMMAND]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(far.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert!(line.starts_with("Waiting."), "{line}");
        let near = run(Command::new("bash").args(["-ec", caller, COMMAND]));
        [near, outcome(far.wait_with_output().unwrap())]
    }
}
