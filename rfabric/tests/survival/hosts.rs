//! Other hosts: network namespaces, each on a link of its own to the test's.

use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::process::{Child, Command};

use rfabric::Address;
use test_support::{skip, succeeds};

use crate::process::{Process, Program};

/// A process that sleeps holds the namespace.
pub struct Host {
    holder: Child,
    link: String,
    /// The test's IP address on the link.
    pub near: String,
    /// The host's.
    pub far: String,
}

pub fn shell(script: &str) -> String {
    succeeds(Command::new("sh").args(["-ec", script])).0
}

/// A command that replaces a table of nftables with one that has one chain.
fn table(name: &str, hook: &str, rules: &str) -> String {
    format!("nft 'table ip {name}; delete table ip {name}; table ip {name} {{ chain only {{ {hook}; {rules}\n}}; }}'")
}

const INPUT: &str = "type filter hook input priority 0";

impl Host {
    /// `None` has been reported as a skip.
    pub fn new(number: u8) -> Option<Self> {
        if !Command::new("nft").args(["list", "ruleset"]).output().is_ok_and(|output| output.status.success()) {
            skip("needs nftables, and a kernel that lets this user have rules");
            return None;
        }
        let holder = Command::new("unshare").args(["--net", "sleep", "infinity"]).spawn().unwrap();
        let namespace = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
        while namespace(&holder.id().to_string()) == namespace("self") {
            std::thread::yield_now();
        }
        let [near, far] = [1, 2].map(|end| format!("10.78.{number}.{end}"));
        let host = Self { holder, link: format!("link{number}"), near, far };
        host.shell("ip link set lo up");
        host.add_link(&host.link, &format!("10.78.{number}"));
        Some(host)
    }

    /// Joins the two by a link that has this name here. The test has the first address of the `network`, and the host the second.
    pub fn add_link(&self, name: &str, network: &str) {
        let up = |link, end| format!("ip address add {network}.{end}/24 dev {link}; ip link set {link} up");
        let (wait, far) =
            (|link| format!("until ip link show {link} | grep -q 'state UP'; do :; done"), self.far_end(name));
        shell(&format!("ip link add name {name} type veth peer name {far} netns {}; {}", self.id(), up(name, 1)));
        self.shell(&format!("{}; {}", up(far, 2), wait(far)));
        shell(&wait(name));
    }

    fn far_end<'a>(&self, link: &'a str) -> &'a str {
        if link == self.link { "wire" } else { link }
    }

    pub fn shell(&self, script: &str) -> String {
        succeeds(Command::new("nsenter").args(["--net", "--target", &self.id(), "sh", "-ec", script])).0
    }

    fn id(&self) -> String {
        self.holder.id().to_string()
    }

    pub fn start(&self, program: &Program, argument: impl std::fmt::Display) -> Process {
        self.start_with(&[], program, argument)
    }

    /// `variables` are of the form `NAME=value`.
    pub fn start_with(&self, variables: &[&str], program: &Program, argument: impl std::fmt::Display) -> Process {
        program.start_under(&[variables, &["nsenter", "--net", "--target", &self.id()]].concat(), argument)
    }

    /// Drops every packet on a link as it arrives, so that its sender is told nothing, or stops doing so.
    pub fn set_silent(&self, link: &str, is_silent: bool) {
        self.filter(link, if is_silent { "drop" } else { "accept" });
    }

    /// Has both ends of a link treat what arrives by a rule of nftables.
    pub fn filter(&self, link: &str, rule: &str) {
        let filter = |link| table(link, INPUT, &format!("iifname {link} {rule}"));
        shell(&filter(link));
        self.shell(&filter(self.far_end(link)));
    }

    pub fn cut(&self) {
        self.set_silent(&self.link, true);
    }

    /// Drops only what comes from the host.
    pub fn mute(&self) {
        shell(&table(&self.link, INPUT, &format!("iifname {} drop", self.link)));
    }

    pub fn heal(&self) {
        self.set_silent(&self.link, false);
    }

    /// Limits the link to a rate such as "800kbit", each way.
    pub fn throttle(&self, rate: &str) {
        self.throttle_link(&self.link, rate);
    }

    pub fn throttle_link(&self, link: &str, rate: &str) {
        let limit = |link: &str| format!("tc qdisc add dev {link} root tbf rate {rate} burst 4k limit 4m");
        shell(&limit(link));
        self.shell(&limit(self.far_end(link)));
    }

    /// Lets no connection in. `verdict` is that of nftables.
    pub fn refuse_connections(&self, verdict: &str) {
        self.shell(&table("firewall", INPUT, &format!("iifname wire tcp flags & (syn | ack) == syn {verdict}")));
    }

    /// Gives the host the address `private`, which is translated into [`far`](Self::far) on the way out.
    pub fn translate(&self, private: &str) {
        self.add_address(&format!("{private}/24"));
        let rule = format!("oifname wire snat to {}", self.far);
        self.shell(&table("translation", "type nat hook postrouting priority 100", &rule));
        self.shell(&format!("ip route replace {} dev wire src {private}", self.near));
    }

    pub fn add_address(&self, address: &str) {
        self.shell(&format!("ip address add {address} dev wire"));
    }

    /// Aborts the host's TCP connections. Their other ends get a reset.
    #[track_caller]
    pub fn reset(&self) {
        // One that is being replaced may not be there yet.
        self.shell("timeout 20 sh -c 'until ss -HKnt4 state established 2>/dev/null | grep -q .; do sleep 0.01; done'");
    }

    /// The local ends of its TCP connections.
    pub fn sources(&self) -> Vec<SocketAddr> {
        let sockets = self.shell("ss -Hnt4 state established");
        sockets.lines().map(|line| line.split_whitespace().nth(2).unwrap().parse().unwrap()).collect()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.holder.kill().and_then(|()| self.holder.wait());
    }
}

/// Listens at `ip`, and relays each connection to `target` as `ssh -L` does. Returns where it listens.
pub fn forward(ip: &str, target: &Address) -> String {
    forward_from((ip, 0), target)
}

pub fn forward_from(place: impl ToSocketAddrs, target: &Address) -> String {
    let (listener, target) = (TcpListener::bind(place).unwrap(), target.as_socket().unwrap());
    let address = format!("fi_sockaddr_in://{}", listener.local_addr().unwrap());
    let relay = |from: &TcpStream, to: &TcpStream| {
        let [mut from, mut to] = [from, to].map(|end| end.try_clone().unwrap());
        to.set_nodelay(true).unwrap();
        std::thread::spawn(move || {
            let _ = std::io::copy(&mut from, &mut to);
            let _ = to.shutdown(Shutdown::Both);
        });
    };
    std::thread::spawn(move || {
        for outer in listener.incoming().flatten() {
            if let Ok(inner) = TcpStream::connect(target) {
                relay(&outer, &inner);
                relay(&inner, &outer);
            }
        }
    });
    address
}
