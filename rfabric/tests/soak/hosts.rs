//! Network namespaces on one bridge, whose packets can be filtered as they arrive.

use std::ffi::OsStr;
use std::io::Write;
use std::process::{Child, Command, Stdio};

use test_support::{skip, succeeds};

pub const HOSTS: usize = 8;

pub fn address_of(host: usize) -> String {
    format!("10.78.0.{}", host + 1)
}

/// Each namespace is held by a process that sleeps, so that it outlasts a worker.
pub struct Hosts(Vec<Child>);

impl Hosts {
    /// Call it with loopback as the only network. `None` has been reported as a skip.
    pub fn new() -> Option<Self> {
        if !Command::new("nft").args(["list", "ruleset"]).output().is_ok_and(|output| output.status.success()) {
            skip("needs nftables, and a kernel that lets this user have rules");
            return None;
        }
        let shell = |mut command: Command, script: &str| drop(succeeds(command.args(["-ec", script])));
        let namespace = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
        shell(Command::new("sh"), "ip link add name hub type bridge; ip link set hub up");
        let hold = |_| Command::new("unshare").args(["--net", "sleep", "infinity"]).spawn().unwrap();
        let hosts = Self((0..HOSTS).map(hold).collect());
        for (host, holder) in hosts.0.iter().enumerate() {
            while namespace(&holder.id().to_string()) == namespace("self") {
                std::thread::yield_now();
            }
            let link = format!("ip link add name port{host} type veth peer name wire netns {}", holder.id());
            shell(Command::new("sh"), &format!("{link}; ip link set port{host} master hub up"));
            let up = format!("ip address add {}/24 dev wire; ip link set wire up; ip link set lo up", address_of(host));
            shell(
                hosts.command(host, "sh"),
                &format!("{up}; until ip link show wire | grep -q 'state UP'; do :; done"),
            );
        }
        Some(hosts)
    }

    pub fn command(&self, host: usize, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--target", &self.0[host].id().to_string()]).arg(program);
        command
    }

    /// Replaces every host's rules, and gives the packets that the former ones counted. The set `cut` has `cut`.
    pub fn filter(&self, cut: &str, rules: &[String]) -> u64 {
        let set = format!("set cut {{ type ipv4_addr; flags timeout; elements = {{ {cut} }}; }}");
        let chain = format!("chain input {{ type filter hook input priority 0; {}\n}}", rules.join("\n"));
        let script = format!("flush ruleset\ntable ip soak {{\n{set}\n{chain}\n}}\n");
        let start = |host| {
            let mut nft = self.command(host, "sh");
            nft.args(["-ec", "nft list ruleset; exec nft -f -"]).stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut nft = nft.spawn().unwrap();
            nft.stdin.take().unwrap().write_all(script.as_bytes()).unwrap();
            nft
        };
        let count = |nft: Child| {
            let output = nft.wait_with_output().unwrap();
            assert!(output.status.success(), "nft refuses {script}");
            let text = String::from_utf8(output.stdout).unwrap();
            text.split("packets ")
                .skip(1)
                .map(|rest| rest.split(' ').next().unwrap().parse::<u64>().unwrap())
                .sum::<u64>()
        };
        (0..HOSTS).map(start).collect::<Vec<_>>().into_iter().map(count).sum()
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|holder| drop(holder.kill().and_then(|()| holder.wait())));
    }
}
