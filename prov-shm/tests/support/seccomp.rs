//! Filters on the calling thread's system calls.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter};

/// Makes `calls` fail as they do in a container.
pub fn refuse(calls: &[c_long]) {
    install(calls, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, libc::SECCOMP_RET_ALLOW);
}

/// Makes `calls` fatal.
pub fn forbid(calls: &[c_long]) {
    install(calls, libc::SECCOMP_RET_KILL_PROCESS, libc::SECCOMP_RET_ALLOW);
}

/// Makes all but `calls` fatal.
pub fn allow_only(calls: &[c_long]) {
    install(calls, libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_KILL_PROCESS);
}

fn install(calls: &[c_long], listed: u32, otherwise: u32) {
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for &call in calls {
        steps.extend([step(BPF_JMP | BPF_JEQ | BPF_K, call as u32, 1), step(BPF_RET | BPF_K, listed, 0)]);
    }
    steps.push(step(BPF_RET | BPF_K, otherwise, 0));
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the program lasts for the call.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program), 0);
    }
}
