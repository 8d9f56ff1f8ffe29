//! Two traders in namespaces of their own, and the commands that an operator has for them.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use test_support::{peer, release, run_isolated_with, skip, succeeds};

pub const PROVIDERS: [&str; 4] = ["tcp", "shm", "auto", "gni-sim"];

/// Runs `body` isolated, in a directory that has the trader, our command and perhaps CRIU.
pub fn with_tools(needs_criu: bool, body: impl FnOnce()) {
    let mut directory = None;
    if std::env::var_os("TOOLS").is_none() {
        let Some(trader) = crate::c_programs::build_with("trader", "-O2") else { return };
        symlink(release("rfabric"), trader.with_file_name("rfabric")).unwrap();
        if needs_criu {
            if succeeds(Command::new("id").arg("-u")).0 != "0\n" {
                return skip("CRIU needs root");
            }
            let Some(criu) = peer("criu") else { return };
            symlink(criu.join("criu"), trader.with_file_name("criu")).unwrap();
        }
        directory = trader.parent().map(Path::to_owned);
    }
    let _turn = crate::all_cores();
    run_isolated_with(600, |command| _ = command.env("TOOLS", directory.unwrap()), body);
}

pub fn tool(name: &str) -> Command {
    Command::new(Path::new(&std::env::var_os("TOOLS").unwrap()).join(name))
}

pub fn rfabric(order: &str, traders: &[&Trader]) -> Command {
    let mut command = tool("rfabric");
    command.args(order.split(' ')).args(traders.iter().map(|trader| trader.pid().to_string()));
    command
}

/// What a command that fails says.
#[track_caller]
pub fn complaint(command: &mut Command) -> String {
    let Output { status, stderr, .. } = command.output().unwrap();
    assert_eq!(status.code(), Some(1), "{command:?}");
    String::from_utf8(stderr).unwrap()
}

#[track_caller]
pub fn wait_until(what: &str, mut has_happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !has_happened() {
        assert!(start.elapsed() < Duration::from_secs(60), "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub struct Trader {
    name: &'static str,
    child: Child,
}

/// Two that are trading, in a new current directory.
pub fn traders(provider: &str) -> [Trader; 2] {
    let directory = Path::new(&std::env::var_os("TOOLS").unwrap()).join(provider);
    std::fs::create_dir(&directory).and_then(|()| std::env::set_current_dir(&directory)).unwrap();
    println!("on {provider}");
    let traders = [["a", "b"], ["b", "a"]].map(|names| {
        let mut command = Command::new("setsid");
        command
            .arg(tool("trader").get_program())
            .args(names)
            .env("FI_PROVIDER", provider)
            .env("FI_RFABRIC_CONTROL", " Yes");
        let child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        Trader { name: names[0], child }
    });
    traders[0].trades();
    traders
}

/// Has both finish, and checks that neither has found anything wrong.
pub fn finish(traders: &[Trader; 2]) {
    std::fs::write("stop", "").unwrap();
    traders.iter().for_each(|trader| assert_eq!(trader.result(), "ok"));
}

impl Trader {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    fn read(&self, what: &str) -> Option<String> {
        Some(std::fs::read_link(format!("{}.{what}", self.name)).ok()?.to_str()?.to_owned())
    }

    /// Waits for a few rounds.
    #[track_caller]
    pub fn trades(&self) {
        for _ in 0..3 {
            let before = self.read("round");
            wait_until("a round", || {
                assert_eq!(self.read("result"), None);
                self.read("round") != before
            });
        }
    }

    #[track_caller]
    pub fn result(&self) -> String {
        wait_until("a result", || self.read("result").is_some());
        self.read("result").unwrap()
    }

    pub fn status(&self) -> serde_json::Value {
        serde_json::from_str(&succeeds(&mut rfabric("status --json", &[self])).0).unwrap()
    }

    pub fn signal(&self, name: &str) {
        succeeds(Command::new("sh").args(["-c", "kill -s $0 $1", name, &self.pid().to_string()]));
    }

    /// CRIU, with no option about sockets or anything else that the process holds. It ends the process.
    pub fn try_dump(&self, images: &str) -> Result<(), String> {
        std::fs::create_dir_all(images).unwrap();
        criu(&["dump", "--tree", &self.pid().to_string(), "--images-dir", images])
    }

    pub fn dump(&mut self, images: &str) {
        self.try_dump(images).unwrap_or_else(|log| panic!("{log}"));
        self.await_end();
    }

    pub fn await_end(&mut self) {
        self.child.wait().unwrap();
        wait_until("the process to end", || !Path::new(&format!("/proc/{}", self.pid())).exists());
    }
}

pub fn restore(images: &str) {
    criu(&["restore", "--restore-detached", "--images-dir", images]).unwrap_or_else(|log| panic!("{log}"));
}

fn criu(arguments: &[&str]) -> Result<(), String> {
    let log = std::env::current_dir().unwrap().join("criu.log");
    let status = tool("criu").args(arguments).arg("--log-file").arg(&log).status().unwrap();
    if status.success() { Ok(()) } else { Err(std::fs::read_to_string(log).unwrap()) }
}
