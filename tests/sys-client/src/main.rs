//! One endpoint sends a message to another, through `ofi-libfabric-sys` alone.

use std::ptr::{null, null_mut};

use ofi_libfabric_sys::bindgen::*;

fn main() {
    // SAFETY: each call is made as its manual page says, and the buffers outlive the transfer.
    unsafe {
        let (hints, mut info) = (fi_allocinfo(), null_mut());
        (*hints).caps = FI_MSG.into();
        (*(*hints).fabric_attr).prov_name = c"tcp".as_ptr().cast_mut();
        assert_eq!(fi_getinfo(fi_version(), null(), null(), 0, hints, &mut info), 0);

        let (mut fabric, mut domain, mut av, mut cq) = (null_mut(), null_mut(), null_mut(), null_mut());
        assert_eq!(fi_fabric((*info).fabric_attr, &mut fabric, null_mut()), 0);
        assert_eq!(fi_domain(fabric, info, &mut domain, null_mut()), 0);
        assert_eq!(fi_av_open(domain, &mut std::mem::zeroed(), &mut av, null_mut()), 0);
        assert_eq!(fi_cq_open(domain, &mut std::mem::zeroed(), &mut cq, null_mut()), 0);
        let [sender, receiver] = [(); 2].map(|()| {
            let mut ep = null_mut();
            assert_eq!(fi_endpoint(domain, info, &mut ep, null_mut()), 0);
            assert_eq!(fi_ep_bind(ep, &mut (*av).fid, 0), 0);
            assert_eq!(fi_ep_bind(ep, &mut (*cq).fid, (FI_SEND | FI_RECV).into()), 0);
            assert_eq!(fi_enable(ep), 0);
            ep
        });

        let (mut name, mut peer, mut text) = ([0u8; 64], 0, [0u8; 5]);
        assert_eq!(fi_getname(&mut (*receiver).fid, name.as_mut_ptr().cast(), &mut name.len()), 0);
        assert_eq!(fi_av_insert(av, name.as_ptr().cast(), 1, &mut peer, 0, null_mut()), 1);
        assert_eq!(fi_recv(receiver, text.as_mut_ptr().cast(), 5, null_mut(), u64::MAX, null_mut()), 0);
        assert_eq!(fi_send(sender, b"hello".as_ptr().cast(), 5, null_mut(), peer, null_mut()), 0);
        let mut completed = 0;
        while completed < 2 {
            let read = fi_cq_read(cq, [0usize; 1].as_mut_ptr().cast(), 1);
            assert!(read == 1 || read == -(FI_EAGAIN as isize));
            completed += read.max(0);
        }
        println!(
            "through libfabric {}.{}: {}",
            fi_version() >> 16,
            fi_version() & 0xffff,
            String::from_utf8_lossy(&text)
        );
    }
}
