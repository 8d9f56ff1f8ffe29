//! What post and poll in the safe API costs beside the C API, on the same traffic.
//!
//! Both ends are in one thread, so the time is all the library's and none of it is spent waiting
//! for another processor, which would hide the difference. Both loops keep a pool of buffers and
//! take each back when its completion comes.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::time::Instant;

use fabric_abi::*;
use rfabric::raw::{BindFlags, Caps, Version};
use rfabric::{Buffer, Endpoint, Event, Hints, Peer};

const RUNS: usize = 41;

trait Api {
    /// Posts `window` receives and as many sends, and polls until all have completed.
    fn round(&mut self, window: usize);
}

struct Safe {
    ends: [Endpoint; 2],
    peer: Peer,
    pool: Vec<Buffer>,
}

impl Safe {
    fn open(provider: &str, size: usize) -> Self {
        let domain = rfabric::Domain::open(&Hints::new().provider(provider)).unwrap();
        let ends = [(); 2].map(|()| domain.endpoint().unwrap().enable().unwrap());
        let pool = (0..128).map(|_| domain.buffer(size).unwrap()).collect();
        Self { peer: ends[0].add_peer(ends[1].address()).unwrap(), ends, pool }
    }
}

impl Api for Safe {
    fn round(&mut self, window: usize) {
        let [sender, receiver] = &self.ends;
        (0..window).for_each(|_| receiver.receive(self.pool.pop().unwrap()).tag(1).post(0).unwrap());
        (0..window).for_each(|_| sender.send(self.peer, self.pool.pop().unwrap()).tag(1).post(0).unwrap());
        while self.pool.len() < 128 {
            for end in &self.ends {
                end.poll(|event| match event {
                    Event::Done(done) => self.pool.push(done.buffer),
                    other => panic!("{other:?}"),
                })
                .unwrap();
            }
        }
    }
}

struct C {
    ends: [(*mut fid_ep, *mut fid_cq); 2],
    pool: Vec<*mut c_void>,
    size: usize,
}

impl C {
    fn open(library: &libloading::Library, provider: &str, size: usize) -> Self {
        type GetInfo = unsafe extern "C" fn(u32, *const u8, *const u8, u64, *const fi_info, *mut *mut fi_info) -> i32;
        type Fabric = unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> i32;
        let mut hints = rfabric::Info { caps: Caps::MESSAGING, ..Default::default() };
        hints.fabric.prov_name = Some(provider.to_owned());
        let (mut info, mut fabric, mut domain, mut av) = (null_mut(), null_mut(), null_mut(), null_mut());
        // SAFETY: each call is made as its manual page says.
        unsafe {
            assert_eq!(
                library.get::<GetInfo>(b"fi_getinfo").unwrap()(
                    Version::CURRENT.0,
                    null(),
                    null(),
                    0,
                    info::allocate(&hints),
                    &mut info
                ),
                0
            );
            assert_eq!(library.get::<Fabric>(b"fi_fabric").unwrap()((*info).fabric_attr, &mut fabric, null_mut()), 0);
            assert_eq!((*(*fabric).ops).domain.unwrap()(fabric, info, &mut domain, null_mut()), 0);
            let open = &*(*domain).ops;
            assert_eq!(open.av_open.unwrap()(domain, &mut Default::default(), &mut av, null_mut()), 0);
            let ends = [(); 2].map(|()| {
                let (mut ep, mut cq, mut attr) =
                    (null_mut(), null_mut(), fi_cq_attr { format: FI_CQ_FORMAT_TAGGED, ..Default::default() });
                assert_eq!(open.cq_open.unwrap()(domain, &mut attr, &mut cq, null_mut()), 0);
                assert_eq!(open.endpoint.unwrap()(domain, info, &mut ep, null_mut()), 0);
                let ops = &*(*ep).fid.ops;
                assert_eq!(ops.bind.unwrap()(ep.cast(), cq.cast(), (BindFlags::TRANSMIT | BindFlags::RECV).bits()), 0);
                assert_eq!(ops.bind.unwrap()(ep.cast(), av.cast(), 0), 0);
                assert_eq!(ops.control.unwrap()(ep.cast(), FI_ENABLE, null_mut()), 0);
                (ep, cq)
            });
            let mut name = [0u8; 256];
            assert_eq!(
                (*(*ends[1].0).cm).getname.unwrap()(ends[1].0.cast(), name.as_mut_ptr().cast(), &mut name.len()),
                0
            );
            assert_eq!((*(*av).ops).insert.unwrap()(av, name.as_ptr().cast(), 1, null_mut(), 0, null_mut()), 1);
            Self { ends, pool: (0..128).map(|_| vec![0u8; size].leak().as_mut_ptr().cast()).collect(), size }
        }
    }
}

impl Api for C {
    fn round(&mut self, window: usize) {
        let [(sender, _), (receiver, _)] = self.ends;
        // SAFETY: the buffers are never freed, and each is its own context.
        unsafe {
            for _ in 0..window {
                let buffer = self.pool.pop().unwrap();
                assert_eq!(
                    (*(*receiver).tagged).recv.unwrap_unchecked()(
                        receiver,
                        buffer,
                        self.size,
                        null_mut(),
                        u64::MAX,
                        1,
                        0,
                        buffer
                    ),
                    0
                );
            }
            for _ in 0..window {
                let buffer = self.pool.pop().unwrap();
                assert_eq!(
                    (*(*sender).tagged).send.unwrap_unchecked()(sender, buffer, self.size, null_mut(), 0, 1, buffer),
                    0
                );
            }
            let mut entries = [std::mem::MaybeUninit::<fi_cq_tagged_entry>::uninit(); 64];
            while self.pool.len() < 128 {
                for (_, cq) in self.ends {
                    let count = (*(*cq).ops).read.unwrap_unchecked()(cq, entries.as_mut_ptr().cast(), 64);
                    assert!(count > 0 || count == -(libc::EAGAIN as isize));
                    (0..count).for_each(|index| self.pool.push(entries[index as usize].assume_init_ref().op_context));
                }
            }
        }
    }
}

/// Nanoseconds for each message.
fn time(api: &mut impl Api, window: usize, rounds: usize) -> f64 {
    let began = Instant::now();
    (0..rounds).for_each(|_| api.round(window));
    began.elapsed().as_secs_f64() * 1e9 / (rounds * window) as f64
}

fn main() {
    // SAFETY: it is this project's own library.
    let library = unsafe { libloading::Library::new(test_support::release("libfabric.so")) }.unwrap();
    println!("{:10}{:>7}{:>8}{:>10}{:>11}{:>9}", "provider", "bytes", "window", "C (ns)", "Rust (ns)", "Rust / C");
    for (provider, size, window) in [("shm", 8, 1), ("shm", 8, 64), ("shm", 4096, 64), ("tcp", 8, 1), ("tcp", 8, 64)] {
        let (mut c, mut safe) = (C::open(&library, provider, size), Safe::open(provider, size));
        time(&mut safe, window, 200);
        let rounds = (1e7 / time(&mut c, window, 200)) as usize / window + 1;
        let mut runs: Vec<_> =
            (0..RUNS).map(|_| (time(&mut c, window, rounds), time(&mut safe, window, rounds))).collect();
        runs.sort_by(|a, b| (a.1 / a.0).total_cmp(&(b.1 / b.0)));
        let (c, rust) = runs[RUNS / 2];
        println!("{provider:10}{size:>7}{window:>8}{c:>10.1}{rust:>11.1}{:>9.3}", rust / c);
    }
}
