//! Other processes, which run the calling test again in another role.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStderr, ChildStdout, Command, Stdio};

const ROLE: &str = "RFABRIC_TEST_ROLE";
const MARK: &str = "to the test: ";

/// It is killed when this is dropped.
pub struct Helper {
    child: Child,
    output: BufReader<ChildStdout>,
}

/// What this process was started to be, unless it is the test itself.
pub fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

/// In a helper: says a line to the test.
pub fn say(text: &str) {
    println!("\n{MARK}{}", text.replace('\n', "\\n"));
}

/// In a helper: the test's next line.
pub fn listen() -> Option<String> {
    std::io::stdin().lines().next()?.ok()
}

impl Helper {
    pub fn start(role: &str, environment: &[(&str, &str)]) -> Self {
        Self::spawn(role, environment, Stdio::inherit())
    }

    /// Also gives the lines of its standard error.
    pub fn start_watched(role: &str, environment: &[(&str, &str)]) -> (Self, Lines<BufReader<ChildStderr>>) {
        let mut helper = Self::spawn(role, environment, Stdio::piped());
        let lines = BufReader::new(helper.child.stderr.take().unwrap()).lines();
        (helper, lines)
    }

    fn spawn(role: &str, environment: &[(&str, &str)], stderr: Stdio) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
        command.env(ROLE, role).envs(environment.iter().copied()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.stderr(stderr).spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn tell(&mut self, text: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{text}").unwrap();
    }

    pub fn hear(&mut self) -> String {
        let mut lines = (&mut self.output).lines().map_while(Result::ok);
        lines.find_map(|line| Some(line.strip_prefix(MARK)?.replace("\\n", "\n"))).expect("the helper has ended")
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
