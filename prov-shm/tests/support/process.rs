//! Running part of a test in processes of its own.

use std::fmt::Display;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

const ARGUMENT: &str = "RFABRIC_TEST_PROCESS";
const MARK: &str = "said: ";

/// Starts processes that run one closure.
pub struct Program(String);

/// Must be a test's first statement: in the processes that the result starts, it runs `body` and exits.
pub fn program(body: impl FnOnce(&str)) -> Program {
    if let Some(argument) = argument() {
        body(&argument);
        std::process::exit(0);
    }
    Program::current()
}

/// What this process was started with, if a [`Program`] started it.
pub fn argument() -> Option<String> {
    std::env::var(ARGUMENT).ok()
}

/// Runs a whole test in a process of its own.
pub fn alone(body: impl FnOnce()) {
    program(|_| {
        body();
        say("finished");
    })
    .start("")
    .expect("finished");
}

impl Program {
    /// The program of the running test, for a process that starts others.
    pub fn current() -> Self {
        Self(std::thread::current().name().expect("a test's thread has its name").to_owned())
    }

    pub fn start(&self, argument: impl Display) -> Process {
        self.start_under(&[], argument)
    }

    /// `wrapper` is a command that runs its arguments.
    pub fn start_under(&self, wrapper: &[&str], argument: impl Display) -> Process {
        let mut command = Command::new("env");
        command.args(wrapper).arg(std::env::current_exe().unwrap());
        command.args([&self.0, "--exact", "--include-ignored", "--nocapture"]);
        command.env(ARGUMENT, argument.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Process { output: BufReader::new(child.stdout.take().unwrap()), child }
    }
}

/// It is killed when dropped.
pub struct Process {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Process {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The next thing that it [`say`]s.
    #[track_caller]
    pub fn hear(&mut self) -> String {
        let said = (&mut self.output).lines().find_map(|line| Some(line.unwrap().split_once(MARK)?.1.to_owned()));
        let Some(said) = said else { panic!("the process ended early: {}", self.wait()) };
        said
    }

    #[track_caller]
    pub fn expect(&mut self, words: &str) {
        assert_eq!(self.hear(), words);
    }

    /// Gives it a line for [`listen`].
    pub fn tell(&mut self, words: impl Display) {
        self.child.stdin.as_ref().unwrap().write_all(format!("{words}\n").as_bytes()).unwrap();
    }

    /// Sends SIGKILL, and does not wait.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Tells the test something.
pub fn say(words: impl Display) {
    println!("{MARK}{words}");
}

/// Waits for a line from the test, and exits if the test has gone.
pub fn listen() -> String {
    std::io::stdin().lines().next().unwrap_or_else(|| std::process::exit(1)).unwrap()
}

/// Whether `wrapper` works here. If not, the test has been reported as skipped.
pub fn can_run_under(wrapper: &[&str]) -> bool {
    let works = Command::new("env").args(wrapper).arg("true").output().is_ok_and(|output| output.status.success());
    if !works {
        test_support::skip(format!("`{}` needs root or user namespaces", wrapper.join(" ")));
    }
    works
}

/// Whether the test runs as root. If not, it has been reported as skipped.
pub fn is_root() -> bool {
    let root = rustix::process::geteuid().is_root();
    if !root {
        test_support::skip("changing user needs root");
    }
    root
}

/// Makes this process another user's.
pub fn become_user(user: u32) {
    // SAFETY: it takes no pointer.
    assert_eq!(unsafe { libc::setuid(user) }, 0);
}

/// A field of `/proc/self/status`.
pub fn status(field: &str) -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap().trim().to_owned()
}

/// A size in `/proc/self/status`.
pub fn kibibytes(field: &str) -> usize {
    status(field).trim_end_matches(" kB").parse().unwrap()
}

pub fn limit_descriptors(most: u64) {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    setrlimit(Resource::Nofile, Rlimit { current: Some(most), ..getrlimit(Resource::Nofile) }).unwrap();
}

/// What the library prints on standard error, in a process that runs [`alone`].
pub struct Complaints(BufReader<std::fs::File>);

impl Complaints {
    pub fn capture() -> Self {
        // SAFETY: the name ends with a zero byte, and the other calls take no pointer.
        let reader = unsafe {
            let (file, original) = (libc::memfd_create(c"stderr".as_ptr(), 0), libc::dup(libc::STDERR_FILENO));
            assert_eq!(libc::dup2(file, libc::STDERR_FILENO), libc::STDERR_FILENO);
            let original: std::fs::File = std::os::fd::FromRawFd::from_raw_fd(original);
            std::panic::set_hook(Box::new(move |panic| _ = writeln!(&original, "{panic}")));
            std::fs::File::open(format!("/proc/self/fd/{file}"))
        };
        Self(BufReader::new(reader.unwrap()))
    }

    /// The first line of each since the last call.
    pub fn take(&mut self) -> Vec<String> {
        (&mut self.0).lines().map(Result::unwrap).filter(|line| line.starts_with("rfabric:")).collect()
    }

    /// Since the last call there has been exactly one with each of these parts.
    #[track_caller]
    pub fn expect(&mut self, parts: &[&str]) {
        let lines = self.take();
        assert!(lines.len() == parts.len() && lines.iter().zip(parts).all(|(it, part)| it.contains(part)), "{lines:?}");
    }
}
