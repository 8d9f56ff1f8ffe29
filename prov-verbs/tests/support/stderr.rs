//! What the library prints, for a test that has a process to itself.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};

/// Standard error is kept here until this is dropped, and printed then.
pub struct Stderr {
    kept: File,
    former: OwnedFd,
}

fn redirect_to(file: &impl AsRawFd) {
    // SAFETY: standard error stays open, and no value owns it.
    assert_eq!(unsafe { libc::dup2(file.as_raw_fd(), libc::STDERR_FILENO) }, libc::STDERR_FILENO);
}

impl Stderr {
    pub fn capture() -> Self {
        let kept = File::from(memfd_create("stderr", MemfdFlags::CLOEXEC).unwrap());
        let former = std::io::stderr().as_fd().try_clone_to_owned().unwrap();
        fcntl_setfl(&kept, OFlags::APPEND).unwrap();
        redirect_to(&kept);
        Self { kept, former }
    }

    pub fn text(&self) -> String {
        std::fs::read_to_string(format!("/proc/self/fd/{}", self.kept.as_raw_fd())).unwrap()
    }

    /// Waits for the `number`th line, from 1, which must be the last.
    #[track_caller]
    pub fn line(&self, number: usize) -> String {
        let text = super::until(|| Some(self.text()).filter(|text| text.lines().count() >= number));
        assert_eq!(text.lines().count(), number, "{text}");
        text.lines().last().unwrap().to_owned()
    }
}

impl Drop for Stderr {
    fn drop(&mut self) {
        redirect_to(&self.former);
        eprint!("{}", self.text());
    }
}
