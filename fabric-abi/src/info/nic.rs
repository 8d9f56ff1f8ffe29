//! `fid_nic` on C's heap: an object that closes, copies and prints itself.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt::{Display, Write};
use std::ptr::null_mut;

use fabric_core::{ErrorKind, NicAttr, Printable};

use super::heap::Heap;
use crate::{
    FI_BUS_PCI, FI_BUS_UNKNOWN, FI_CLASS_NIC, FI_DUP, FI_LINK_DOWN, FI_LINK_UNKNOWN, FI_LINK_UP, fi_bus_attr,
    fi_device_attr, fi_link_attr, fi_ops, fi_pci_attr, fid, fid_nic,
};

static OPS: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close: Some(close),
    bind: Some(bind),
    control: Some(control),
    ops_open: Some(ops_open),
    tostr: Some(tostr),
    ops_set: None,
};

/// A new adapter, or null when memory runs out. MPICH follows its three pointers unchecked, so none is null.
pub(super) fn allocate(NicAttr { device, pci, link, .. }: &NicAttr) -> *mut fid_nic {
    let heap = Heap::default();
    let text = |text: &Option<String>| heap.text(text.as_deref());
    let nic = heap.value(fid_nic {
        fid: fid { fclass: FI_CLASS_NIC, context: null_mut(), ops: (&raw const OPS).cast_mut() },
        device_attr: heap.value(fi_device_attr {
            name: text(&device.name),
            device_id: text(&device.device_id),
            device_version: text(&device.device_version),
            vendor_id: text(&device.vendor_id),
            driver: text(&device.driver),
            firmware: text(&device.firmware),
        }),
        bus_attr: heap.value(pci.map_or_else(fi_bus_attr::default, |pci| fi_bus_attr {
            bus_type: FI_BUS_PCI,
            attr: fi_pci_attr {
                domain_id: pci.domain,
                bus_id: pci.bus,
                device_id: pci.device,
                function_id: pci.function,
            },
        })),
        link_attr: heap.value(fi_link_attr {
            address: text(&link.address),
            mtu: link.mtu,
            speed: link.speed.try_into().unwrap_or(usize::MAX),
            state: link.is_up.map_or(FI_LINK_UNKNOWN, |is_up| if is_up { FI_LINK_UP } else { FI_LINK_DOWN }),
            network_type: text(&link.network_type),
        }),
        prov_attr: null_mut(),
    });
    heap.finish(nic)
}

unsafe extern "C" fn close(nic: *mut fid) -> c_int {
    // SAFETY: only adapters have this table. Each part is null or a block of C's heap, and is read before it is freed.
    unsafe {
        let fid_nic { device_attr, bus_attr, link_attr, .. } = *nic.cast();
        let (device, link) = (device_attr.as_ref().copied(), link_attr.as_ref().copied().unwrap_or_default());
        let fi_device_attr { name, device_id, device_version, vendor_id, driver, firmware } =
            device.unwrap_or_default();
        for text in [name, device_id, device_version, vendor_id, driver, firmware, link.address, link.network_type] {
            libc::free(text.cast());
        }
        for block in [device_attr.cast(), bus_attr.cast(), link_attr.cast(), nic.cast()] {
            libc::free(block);
        }
    }
    0
}

unsafe extern "C" fn control(nic: *mut fid, command: c_int, out: *mut c_void) -> c_int {
    if command != FI_DUP {
        return -ErrorKind::NotImplemented.errno();
    }
    if out.is_null() {
        return -ErrorKind::Invalid.errno();
    }
    let heap = Heap::default();
    // SAFETY: only adapters have this table, each part is null or whole, and this command takes a place for the copy.
    unsafe {
        let old = *nic.cast::<fid_nic>();
        let copy = heap.value(fid_nic {
            device_attr: heap.widen(old.device_attr, size_of::<fi_device_attr>(), |attr| fi_device_attr {
                name: heap.copy_text(attr.name),
                device_id: heap.copy_text(attr.device_id),
                device_version: heap.copy_text(attr.device_version),
                vendor_id: heap.copy_text(attr.vendor_id),
                driver: heap.copy_text(attr.driver),
                firmware: heap.copy_text(attr.firmware),
            }),
            bus_attr: heap.widen(old.bus_attr, size_of::<fi_bus_attr>(), |attr| attr),
            link_attr: heap.widen(old.link_attr, size_of::<fi_link_attr>(), |attr| fi_link_attr {
                address: heap.copy_text(attr.address),
                network_type: heap.copy_text(attr.network_type),
                ..attr
            }),
            ..old
        });
        let copy = heap.finish(copy);
        out.cast::<*mut fid_nic>().write(copy);
        if copy.is_null() { -ErrorKind::NoMemory.errno() } else { 0 }
    }
}

// The headers call these two without looking whether they are there.
extern "C" fn bind(_: *mut fid, _: *mut fid, _: u64) -> c_int {
    -ErrorKind::NotImplemented.errno()
}

extern "C" fn ops_open(_: *mut fid, _: *const c_char, _: u64, _: *mut *mut c_void, _: *mut c_void) -> c_int {
    -ErrorKind::NotImplemented.errno()
}

/// Appends to the string in `buf`, as another libfabric's `fi_tostr` expects.
unsafe extern "C" fn tostr(nic: *const fid, buf: *mut c_char, len: usize) -> c_int {
    if buf.is_null() {
        return -ErrorKind::Invalid.errno();
    }
    // SAFETY: the adapter is open, and no more than the `len` bytes of `buf` are touched.
    unsafe {
        let (text, used) = (nic_text(nic).unwrap_or_default(), libc::strnlen(buf, len));
        if let Some(room) = (len - used).checked_sub(1) {
            let count = text.len().min(room);
            buf.add(used).copy_from(text.as_ptr().cast(), count);
            buf.add(used + count).write(0);
        }
    }
    0
}

/// The lines that `fi_tostr` has for `object`, if that is an adapter of this library.
///
/// # Safety
///
/// `object` is null or an open object.
pub unsafe fn nic_text(object: *const fid) -> Option<String> {
    // SAFETY: only adapters have this table, and each of their parts is null or whole.
    let (device, bus, link) = unsafe {
        object.as_ref().filter(|object| std::ptr::eq(object.ops, &OPS))?;
        let nic = *object.cast::<fid_nic>();
        (nic.device_attr.as_ref(), nic.bus_attr.as_ref(), nic.link_attr.as_ref())
    };
    let string = |text: *mut c_char| match text.is_null() {
        true => "(null)".to_owned(),
        // SAFETY: each text of an adapter ends in a zero byte.
        false => Printable(&unsafe { CStr::from_ptr(text) }.to_string_lossy()).to_string(),
    };
    let mut yaml = "    nic:\n".to_owned();
    let mut block = |depth: usize, name: &str, fields: &[(&str, &dyn Display)]| {
        let indent = "    ".repeat(depth);
        _ = writeln!(yaml, "{indent}{name}:");
        for (key, value) in fields {
            _ = writeln!(yaml, "{indent}    {key}: {value}");
        }
    };
    if let Some(device) = device {
        let fields: [(_, &dyn Display); 6] = [
            ("name", &string(device.name)),
            ("device_id", &string(device.device_id)),
            ("device_version", &string(device.device_version)),
            ("vendor_id", &string(device.vendor_id)),
            ("driver", &string(device.driver)),
            ("firmware", &string(device.firmware)),
        ];
        block(2, "fi_device_attr", &fields);
    }
    if let Some(fi_bus_attr { bus_type, attr: pci }) = bus {
        let name = match *bus_type {
            FI_BUS_UNKNOWN => "FI_BUS_UNKNOWN",
            FI_BUS_PCI => "FI_BUS_PCI",
            _ => "Unknown",
        };
        block(2, "fi_bus_attr", &[("bus_type", &name)]);
        if *bus_type == FI_BUS_PCI {
            let fields: [(_, &dyn Display); 4] = [
                ("domain_id", &pci.domain_id),
                ("bus_id", &pci.bus_id),
                ("device_id", &pci.device_id),
                ("function_id", &pci.function_id),
            ];
            block(3, "fi_pci_attr", &fields);
        }
    }
    if let Some(link) = link {
        let state = match link.state {
            FI_LINK_UNKNOWN => "FI_LINK_UNKNOWN",
            FI_LINK_DOWN => "FI_LINK_DOWN",
            FI_LINK_UP => "FI_LINK_UP",
            _ => "Unknown",
        };
        let fields: [(_, &dyn Display); 5] = [
            ("address", &string(link.address)),
            ("mtu", &link.mtu),
            ("speed", &link.speed),
            ("state", &state),
            ("network_type", &string(link.network_type)),
        ];
        block(2, "fi_link_attr", &fields);
    }
    Some(yaml)
}
