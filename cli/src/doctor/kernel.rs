//! Limits and rights that the kernel gives this process.

use std::sync::LazyLock;

use rfabric::raw::cache;
use rfabric::raw::settings::parse_boolean;
use rustix::process::{Resource, getrlimit};

use super::finding::{Finding, Level};
use crate::output::bytes;
use crate::system::{self, Peek};

/// What jobs pin as a matter of course: their large messages and windows.
const AMPLE_MEMLOCK: u64 = 1 << 30;

/// Each peer takes a descriptor, and the program needs some too.
const AMPLE_DESCRIPTORS: u64 = 4096;

pub fn examine(has_rdma: bool) -> Vec<Finding> {
    [vec![memlock(prov_verbs::lock_limit(), has_rdma), descriptors(), ptrace()], userfaultfd(has_rdma)].concat()
}

fn memlock(limit: Option<u64>, has_rdma: bool) -> Finding {
    let finding = |level: Level, text: &str| level.finding("memlock", text);
    let Some(limit) = limit else { return finding(Level::Ok, "no limit on pinned memory") };
    let text = format!("{} may be pinned", bytes(limit));
    let remedy = "`ulimit -l unlimited`; for good, `* - memlock unlimited` in /etc/security/limits.conf, \
        LimitMEMLOCK=infinity for a service, or `--ulimit memlock=-1` for a container";
    match limit {
        AMPLE_MEMLOCK.. => finding(Level::Ok, &text),
        _ if !has_rdma => finding(Level::Ok, &format!("{text}, which matters only to RDMA devices")),
        prov_verbs::LEAST_LOCK_LIMIT.. => {
            finding(Level::Warning, &format!("{text}: beyond that, verbs copies messages and cannot register regions"))
                .remedy(remedy)
        }
        _ => finding(Level::Problem, &format!("{text}, which is too little for verbs to be offered")).remedy(remedy),
    }
}

fn descriptors() -> Finding {
    let limit = getrlimit(Resource::Nofile);
    let [soft, hard] = [limit.current, limit.maximum].map(|limit| limit.unwrap_or(u64::MAX));
    if soft >= AMPLE_DESCRIPTORS {
        return Level::Ok.finding("descriptors", format!("{soft} may be open"));
    }
    let remedy = match hard {
        AMPLE_DESCRIPTORS.. => format!("`ulimit -n {}` before the job starts", hard.min(1 << 20)),
        _ => {
            "raise nofile in /etc/security/limits.conf, LimitNOFILE for a service, or `--ulimit nofile` for a container"
                .to_owned()
        }
    };
    Level::Warning.finding("descriptors", format!("only {soft} may be open, and each peer takes one")).remedy(remedy)
}

fn avoids_reading() -> bool {
    std::env::var("FI_SHM_DISABLE_CMA").is_ok_and(|text| parse_boolean(&text) == Some(true))
}

/// Whether a large message through shm could end this process.
pub fn is_shm_fatal() -> bool {
    static IS_FATAL: LazyLock<bool> =
        LazyLock::new(|| !avoids_reading() && matches!(system::peek_from_a_child(), Ok(Peek::Fatal)));
    *IS_FATAL
}

fn ptrace() -> Finding {
    const SLOWER: &str = "so a large shm message waits for its sender's next call";
    let finding = |level: Level, text: &str| level.finding("ptrace", text);
    if avoids_reading() {
        return finding(Level::Note, &format!("FI_SHM_DISABLE_CMA is set, {SLOWER}"));
    }
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").ok().filter(|scope| scope.trim() != "0");
    match system::peek_from_a_child() {
        Ok(Peek::Allowed) => finding(Level::Ok, "processes may read each other's memory"),
        Ok(Peek::Fatal) => {
            finding(Level::Problem, "a sandbox kills a process that calls process_vm_readv, as shm does")
                .remedy("set FI_SHM_DISABLE_CMA=yes, or allow the call")
        }
        Ok(Peek::Refused(error)) => {
            finding(Level::Warning, &format!("processes may not read each other's memory, {SLOWER}\n  cause: {error}"))
                .remedy(match scope {
                    Some(scope) => format!(
                        "`sysctl kernel.yama.ptrace_scope=0` (it is {}), if that matters more than isolation",
                        scope.trim()
                    ),
                    None => "allow process_vm_readv; in a container, `--cap-add SYS_PTRACE`".to_owned(),
                })
        }
        Err(error) => finding(Level::Warning, &format!("cannot start a process to try it: {error}"))
            .remedy("raise the limit on processes (ulimit -u)"),
    }
}

fn userfaultfd(has_rdma: bool) -> Vec<Finding> {
    const CHECK: &str = "userfaultfd";
    let level = if has_rdma { Level::Warning } else { Level::Note };
    match cache::probe().map_err(|error| error.into_fault()) {
        Ok(Some(limits)) => {
            let works = Level::Ok.finding(CHECK, "a buffer was cached, and dropped when its page was discarded");
            let limits = limits.iter().map(|limit| Level::Note.of_fault(CHECK, limit, "register the buffers once"));
            [works].into_iter().chain(limits).collect()
        }
        Ok(None) => vec![Level::Note.finding(CHECK, "the settings turn the registration cache off")],
        Err(fault) if fault.field.is_some() => {
            vec![Level::Note.finding(CHECK, "not tried, because of a variable below")]
        }
        Err(fault) => vec![level.of_fault(CHECK, &fault, "register the buffers once")],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_memlock_limit_matters_as_far_as_verbs_feels_it() {
        let levels =
            |has_rdma| [Some(64 << 10), Some(8 << 20), Some(4 << 30), None].map(|it| memlock(it, has_rdma).level);
        assert_eq!(levels(true), [Level::Problem, Level::Warning, Level::Ok, Level::Ok]);
        assert_eq!(levels(false), [Level::Ok; 4]);
    }
}
