//! Jobs on two network namespaces, and jobs that are restored at other addresses.

use std::fs;
use std::os::unix::fs::symlink;

use test_support::succeeds;

use super::job::{Job, STATUS, afresh, refuses, said, with_mpi, write_script};

/// Joins this namespace, at `network`.1, to a new one at `network`.2. `./rsh` reaches that by its address.
fn wire(network: &str) {
    let script = r#"ip link delete near 2>/dev/null || :
        unshare --net sleep 900 >/dev/null 2>&1 &
        while [ "$(readlink /proc/$!/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.01; done
        echo $! >"$TOOLS/$0.2"
        ip link add near type veth peer name far netns $!
        ip address add "$0.1/24" dev near
        ip link set near up
        nsenter -n -t $! sh -ec "ip address add $0.2/24 dev far; ip link set far up; ip link set lo up"
        until ip link show near | grep -q 'state UP' && nsenter -n -t $! ip link show far | grep -q 'state UP'; do sleep 0.01; done"#;
    succeeds(std::process::Command::new("sh").args(["-ec", script, network]));
    write_script(
        "rsh",
        r#"echo Welcome; host=$(cat "$TOOLS/$1") || exit 255; shift; exec nsenter -n -t "$host" sh -c "$*""#,
    );
}

#[test]
fn mpich_on_two_hosts_is_checkpointed_and_restored_by_one_command_each() {
    with_mpi("mpich", || {
        wire("10.77.0");
        let launch = format!(
            "mpiexec -iface near -hosts 10.77.0.1,10.77.0.2 -n 4 -genv FI_TCP_IFACE near,far checked_job {STATUS}"
        );
        let job = Job::start(&format!("rfabric run --remote-shell ./rsh -- {launch}")).advancing();
        assert!(job.checkpoint("saved --leave-running").contains("4 ranks in 2 parts"));
        refuses(&format!("rfabric checkpoint {} saved --with nowhere:1", job.pid()), &["on nowhere: ", "remote shell"]);
        job.advancing().end_in("saved");
        Job::restore("saved").advancing().end_in("saved");
        Job::restore("saved").advancing().finish();
    });
}

#[test]
fn a_job_with_two_rails_is_restored_and_uses_both_again() {
    with_mpi("mpich", || {
        wire("10.77.0");
        let script = r#"host=$(cat "$TOOLS/10.77.0.2"); ip link add name rail type veth peer name rail netns $host
            ip address add 10.81.0.1/24 dev rail; ip link set rail up
            nsenter -n -t $host sh -ec "ip address add 10.81.0.2/24 dev rail; ip link set rail up""#;
        succeeds(std::process::Command::new("sh").args(["-ec", script]));
        let launch = format!("mpiexec -iface near -hosts 10.77.0.1,10.77.0.2 -n 2 checked_job {STATUS}");
        let job =
            Job::start(&format!("env FI_RFABRIC_RAILS=all rfabric run --remote-shell ./rsh -- {launch}")).advancing();
        job.checkpoint("saved --leave-running");
        job.advancing().end_in("saved");
        let sent = || {
            let row =
                fs::read_to_string("/proc/net/dev").unwrap().lines().find(|it| it.contains("rail:")).map(str::to_owned);
            row.unwrap().split_whitespace().nth(9).unwrap().parse::<u64>().unwrap()
        };
        let (before, mut job) = (sent(), Job::restore("saved"));
        job.awaits("stripes on the second rail", || sent() > before + (4 << 20));
        job.advancing().finish();
    });
}

#[test]
fn an_mpi_job_on_one_host_is_restored_at_other_addresses() {
    with_mpi("mpich", || {
        wire("10.77.0");
        let mut job =
            Job::start(&format!("env MPIR_CVAR_NOLOCAL=1 rfabric run -p tcp -- mpiexec -n 2 checked_job {STATUS}"));
        for (old, new) in [("10.77.0", "10.78.0"), ("10.78.0", "10.79.0")] {
            job.advancing().end_in("saved");
            wire(new);
            job = Job::restore("saved");
            assert!(said().contains(&format!("{new}.1 takes the place of {old}.1")), "{}", said());
        }
        job.advancing().finish();
    });
}

#[test]
fn plain_processes_on_two_hosts_find_each_other_at_other_addresses() {
    // It makes the same directory afresh, so it is built elsewhere.
    let built = std::env::var_os("TOOLS").is_none().then(|| {
        let thread = std::thread::Builder::new().name("trader_for_two_hosts".to_owned());
        thread.spawn(|| crate::c_programs::build_with("trader", "-O2")).unwrap().join().unwrap()
    });
    if built == Some(None) {
        return;
    }
    with_mpi("mpich", || {
        for provider in ["tcp", "auto"] {
            afresh(provider);
            symlink("../../trader_for_two_hosts/trader", "trader").unwrap();
            wire("10.77.0");
            let run = format!("rfabric run -p {provider} -- ./trader");
            let far = Job::start(&format!("./rsh 10.77.0.2 exec {run} b a"));
            let mut job = Job::start(&format!("{run} a b"));
            let trades = |job: &mut Job| {
                for _ in 0..3 {
                    let before = fs::read_link("b.round").ok();
                    job.awaits("a round", || fs::read_link("b.round").ok() != before);
                }
            };
            trades(&mut job);
            job.end_in(&format!("saved --with 10.77.0.2:{} --remote-shell ./rsh", far.pid()));
            far.wait();
            wire("10.78.0");
            refuses("rfabric restore saved --host x=y", &["no part on \"x\"", "10.77.0.2"]);
            let mut job = Job::restore("saved --host 10.77.0.2=10.78.0.2");
            trades(&mut job);
            fs::write("stop", "").unwrap();
            assert_eq!(job.wait(), Some(0), "{}", said());
            assert!(["a.result", "b.result"].iter().all(|name| fs::read_link(name).unwrap() == *"ok"));
        }
    });
}
