//! A peer in a process of its own, which sends every message back.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use super::*;

const ORDERS: &str = "RFABRIC_TEST_ECHO";

/// It is killed when this is dropped.
pub struct Echo(Child);

impl Echo {
    pub const MAX_LEN: usize = 100_000;

    /// Runs the calling test again, as far as [`serve_if_started`](Self::serve_if_started), and has `side` meet it.
    pub fn start(role: &str, side: &mut Side) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(std::env::args_os().skip(1)).env(ORDERS, format!("{} {role}", side.address()));
        let mut echo = Self(command.stdout(Stdio::piped()).spawn().unwrap());
        let mut lines = BufReader::new(echo.0.stdout.as_mut().unwrap()).lines();
        side.meet(&lines.find_map(|line| line.unwrap().parse().ok()).unwrap());
        echo
    }

    pub fn serve_if_started(place_of_role: impl FnOnce(&str) -> Place) {
        let Ok(orders) = std::env::var(ORDERS) else { return };
        let (peer, role) = orders.split_once(' ').unwrap();
        let (mut side, mut room) = (Side::at(&place_of_role(role)), vec![0; Self::MAX_LEN]);
        side.meet(&peer.parse().unwrap());
        println!("\n{}", side.address());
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
