//! `fi_info` survives the trip to Rust and back, whichever ABI its owner was built for.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering};

use fabric_abi::info::{self, MAX_AUTH_KEY_LEN, MAX_NAME_LEN};
use fabric_abi::{Abi, FI_DUP, fi_info, fi_ops, fid, fid_nic};
use fabric_core::{Address, AddressFormat, Info, Version};

const ABIS: [Abi; 8] = [Abi::V1_0, Abi::V1_1, Abi::V1_2, Abi::V1_3, Abi::V1_7, Abi::V1_8, Abi::V1_9, Abi::V1_10];

fn named() -> Info {
    let mut info = Info {
        addr_format: AddressFormat::STR,
        source: Some(Address::from_text("fi_shm://a")),
        destination: Some(Address::from_text("fi_shm://bb")),
        ..Info::default()
    };
    (info.endpoint.auth_key, info.endpoint.auth_key_size) = (vec![1, 0, 2], 3);
    (info.domain.auth_key, info.domain.auth_key_size) = (vec![9; 5], 5);
    info.domain.name = Some("lo".into());
    info.domain.tclass = 7;
    info.domain.max_err_cntr_value = 11;
    info.fabric.name = Some(String::new());
    info.fabric.prov_name = Some("tcp;ofi_rxm".into());
    info.fabric.api_version = Version::new(1, 18);
    info
}

/// Every number differs from the others, so that swapped or dropped fields show.
#[test]
fn each_field_keeps_its_name_and_value() {
    let layouts = fabric_abi::declare::declared().structs;
    let entry = info::allocate_empty();
    let mut next = 1000_u64;
    // SAFETY: the entry is whole and ours, and only fields that are numbers are overwritten.
    unsafe {
        let mut expected = Vec::new();
        for (name, part) in parts(entry) {
            let fields = &layouts.iter().find(|layout| layout.name == name).unwrap().fields;
            for field in fields.iter().filter(|field| !field.type_name.starts_with('*')) {
                // `Info` has no place for the count of accelerators' contexts, which the shim refuses.
                if !field.name.ends_with("addrlen") && field.name != "max_xpu_ctx_cnt" {
                    next += 1;
                    let narrow = (next as u32).to_ne_bytes();
                    let bytes = if field.size == 4 { &narrow[..] } else { &next.to_ne_bytes() };
                    part.add(field.offset).copy_from(bytes.as_ptr(), field.size);
                    expected.push((field.name, field.type_name, next));
                }
            }
        }
        let read = info::read(entry, Abi::V1_9).unwrap();
        let printed = format!("{read:?}");
        for (name, _, value) in expected.iter().filter(|(_, type_name, _)| *type_name == "usize") {
            assert!(printed.contains(&format!(" {name}: {value}")), "{name} in {printed}");
        }
        let again = info::allocate(&read);
        assert_eq!(numbers(again), numbers(entry));
        (*entry).next = again;
        info::free(entry);
    }
}

unsafe fn parts(entry: *mut fi_info) -> [(&'static str, *mut u8); 6] {
    // SAFETY: the caller's entry is whole.
    let it = unsafe { *entry };
    [
        ("fi_info", entry.cast()),
        ("fi_tx_attr", it.tx_attr.cast()),
        ("fi_rx_attr", it.rx_attr.cast()),
        ("fi_ep_attr", it.ep_attr.cast()),
        ("fi_domain_attr", it.domain_attr.cast()),
        ("fi_fabric_attr", it.fabric_attr.cast()),
    ]
}

unsafe fn numbers(entry: *mut fi_info) -> String {
    // SAFETY: the caller's entry is whole, with all of its attributes.
    unsafe {
        let it = *entry;
        let attributes = (*it.tx_attr, *it.rx_attr, *it.ep_attr, *it.domain_attr, *it.fabric_attr);
        format!("{:?}", (it.caps, it.mode, it.addr_format, attributes))
    }
}

/// Copies `size` bytes to the very end of a mapping, so that reading one more faults.
unsafe fn at_the_edge<T>(from: *const T, size: usize) -> *mut T {
    const SPAN: usize = 1 << 16;
    let (access, private) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: the mapping is new, and the caller's struct has that many bytes.
    unsafe {
        let edge = libc::mmap(null_mut(), 2 * SPAN, access, private, -1, 0).add(SPAN);
        assert_eq!(libc::mprotect(edge, SPAN, libc::PROT_NONE), 0);
        edge.sub(size).copy_from(from.cast(), size);
        edge.sub(size).cast()
    }
}

#[test]
fn an_old_abi_is_read_no_further_than_it_goes() {
    let whole = info::allocate(&named());
    for abi in ABIS {
        // SAFETY: each struct has the size of `abi`, and the rest stays with `whole`.
        let (read, copied) = unsafe {
            let mut old = *whole;
            old.tx_attr = at_the_edge(old.tx_attr, abi.tx_attr);
            old.ep_attr = at_the_edge(old.ep_attr, abi.ep_attr);
            old.domain_attr = at_the_edge(old.domain_attr, abi.domain_attr);
            let old = at_the_edge(&old, abi.info);
            let copy = info::duplicate(old, abi);
            let both = (info::read(old, abi).unwrap(), info::read(copy, Abi::V1_9).unwrap());
            info::free(copy);
            both
        };
        assert_eq!(read, copied);
        assert_eq!((&read.source, &read.domain.name), (&named().source, &named().domain.name));
        assert_eq!(read.endpoint.auth_key.is_empty(), abi == Abi::V1_0);
        assert_eq!(read.fabric.api_version == Version(0), abi == Abi::V1_0);
        assert_eq!(read.domain.tclass == 7, abi.domain_attr >= 192);
        assert_eq!(read == named(), abi == Abi::V1_9 || abi == Abi::V1_10);
    }
    // SAFETY: nothing uses it any more.
    unsafe { info::free(whole) };
}

#[test]
fn null_attributes_read_as_zero_and_stay_null() {
    let bare = fi_info { src_addrlen: 16, ..fi_info::default() };
    // SAFETY: null pointers are valid, and the copies are ours.
    unsafe {
        assert_eq!(info::read(&bare, Abi::V1_9).unwrap(), Info::default());
        let copy = info::duplicate(&bare, Abi::V1_9);
        assert!(parts(copy)[1..].iter().all(|(_, part)| part.is_null()));
        (*copy).next = info::duplicate(null(), Abi::V1_3);
        assert!(parts((*copy).next).iter().all(|(_, part)| !part.is_null()));
        info::free(copy);
    }
}

#[test]
fn a_duplicate_is_deep_and_keeps_the_open_objects() {
    static CLOSED: AtomicUsize = AtomicUsize::new(0);
    unsafe extern "C" fn close(nic: *mut fid) -> c_int {
        // SAFETY: every adapter of this test is a box.
        drop(unsafe { Box::from_raw(nic.cast::<fid_nic>()) });
        CLOSED.fetch_add(1, Ordering::Relaxed);
        0
    }
    unsafe extern "C" fn control(nic: *mut fid, command: c_int, out: *mut c_void) -> c_int {
        assert_eq!(command, FI_DUP);
        // SAFETY: this command takes a place for the copy.
        unsafe { *out.cast() = Box::into_raw(Box::new(*nic.cast::<fid_nic>())) };
        0
    }
    let mut ops = fi_ops { close: Some(close), control: Some(control), ..fi_ops::default() };
    let nic = fid_nic { fid: fid { ops: &raw mut ops, ..fid::default() }, ..fid_nic::default() };
    let open = std::ptr::dangling_mut::<fid>();

    let first = info::allocate(&named());
    // SAFETY: both entries are whole and ours, and nothing follows the pointers to open objects.
    unsafe {
        (*first).next = info::allocate_empty();
        (*first).handle = open;
        (*first).nic = Box::into_raw(Box::new(nic));
        (*(*first).domain_attr).domain = open.cast();
        (*(*first).fabric_attr).fabric = open.cast();
        let copy = info::duplicate(first, Abi::V1_9);
        (*(*first).domain_attr).name.write(b'?' as _);
        info::free(first);

        assert_eq!(info::read(copy, Abi::V1_9).unwrap(), named());
        assert_eq!(((*copy).next, (*copy).handle), (null_mut(), open));
        assert_eq!((*(*copy).domain_attr).domain, open.cast());
        assert_eq!((*(*copy).fabric_attr).fabric, open.cast());

        // C programs replace names like this.
        let name = &mut (*(*copy).fabric_attr).prov_name;
        assert_eq!(CStr::from_ptr(*name), c"tcp;ofi_rxm");
        libc::free(name.cast());
        *name = libc::strdup(c"shm".as_ptr());
        info::free(copy);
    }
    assert_eq!(CLOSED.load(Ordering::Relaxed), 2);
}

#[test]
fn every_oversized_part_is_named() {
    let mut large = named();
    large.source = Some(Address::new(AddressFormat::STR, &[1; Address::MAX_LEN]));
    large.domain.name = Some("n".repeat(MAX_NAME_LEN));
    (large.endpoint.auth_key, large.endpoint.auth_key_size) = (vec![1; MAX_AUTH_KEY_LEN], 0);
    let entry = info::allocate(&large);
    // SAFETY: the lengths that lie are refused before anything is read through them.
    let error = unsafe {
        assert_eq!(info::read(entry, Abi::V1_9).unwrap().endpoint.auth_key_size, MAX_AUTH_KEY_LEN);
        (*entry).src_addrlen = usize::MAX;
        (*(*entry).ep_attr).auth_key_size += 1;
        (*(*entry).fabric_attr).prov_name.cast::<u8>().write(0xff);
        let name = &mut (*(*entry).domain_attr).name;
        *name = libc::realloc(name.cast(), MAX_NAME_LEN + 2).cast();
        name.add(MAX_NAME_LEN).copy_from(c"n".as_ptr(), 2);
        let error = info::read(entry, Abi::V1_9).unwrap_err();

        // No block of that size can be had.
        (*(*entry).ep_attr).auth_key_size -= 1;
        assert!(info::duplicate(entry, Abi::V1_9).is_null());
        info::free(entry);
        error
    };
    let fields: Vec<_> = error.faults().iter().filter_map(|it| it.field.as_deref()).collect();
    let expected = ["src_addrlen", "ep_attr.auth_key_size", "domain_attr.name", "fabric_attr.prov_name"];
    assert_eq!(fields, expected);
}
