//! A peer in a process of its own, which sends every message back.

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdin, Stdio};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use super::*;

const ORDERS: &str = "RFABRIC_TEST_ECHO";

/// It is killed when this is dropped.
pub struct Echo(Child);

impl Echo {
    pub const MAX_LEN: usize = 100_000;

    /// The role of one that forks a child, which lives until its input ends.
    pub const WITH_A_CHILD: &str = "parent";

    /// The role of one that has a region, with the key 1.
    pub const WITH_A_REGION: &str = "target";

    /// Runs the calling test again, as far as [`serve_if_started`](Self::serve_if_started), and has `side` meet it.
    pub fn start(role: &str, side: &mut Side) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(std::env::args_os().skip(1))
            .env(ORDERS, format!("{} {role}", side.address().to_string_with_secret()));
        let mut echo = Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        let mut lines = BufReader::new(echo.0.stdout.as_mut().unwrap()).lines();
        side.meet(&lines.find_map(|line| line.unwrap().parse().ok()).unwrap());
        echo
    }

    pub fn stop(&self) {
        let pid = Pid::from_child(&self.0);
        kill_process(pid, Signal::STOP).and_then(|()| waitpid(Some(pid), WaitOptions::UNTRACED)).unwrap();
    }

    /// Gives what keeps its child alive.
    pub fn kill(mut self) -> ChildStdin {
        self.0.stdin.take().unwrap()
    }

    pub fn serve_if_started(place_of_role: impl FnOnce(&str) -> Place) {
        let Ok(orders) = std::env::var(ORDERS) else { return };
        let (peer, role) = orders.split_once(' ').unwrap();
        let (mut side, mut room) = (Side::at(&place_of_role(role)), vec![0; Self::MAX_LEN]);
        side.meet(&peer.parse().unwrap());
        let mut memory = vec![0; Self::MAX_LEN];
        let _region = (role == Self::WITH_A_REGION).then(|| side.register(&mut memory, 1).unwrap());
        // SAFETY: the child only makes system calls.
        unsafe {
            if role == Self::WITH_A_CHILD && libc::fork() == 0 {
                libc::read(libc::STDIN_FILENO, room.as_mut_ptr().cast(), 1);
                libc::_exit(0);
            }
        }
        println!("\n{}", side.address().to_string_with_secret());
        loop {
            side.receive(&mut room);
            let len = side.finish_alone().unwrap().len;
            side.send(&room[..len]);
            side.finish_alone().unwrap();
        }
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
