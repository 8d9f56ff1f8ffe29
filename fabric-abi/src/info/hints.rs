//! A program's hints at today's size, for a library of any age.

use std::ffi::CStr;
use std::mem::offset_of;

use fabric_core::{ErrorKind, Fault};

use super::reading::{fabric_attr_size, read_prefix};
use crate::{Abi, FI_XPU, fi_domain_attr, fi_ep_attr, fi_fabric_attr, fi_info, fi_rx_attr, fi_tx_attr};

/// A copy of the structs alone. Names, addresses and objects are still the program's.
#[derive(Clone, Copy)]
pub struct Hints {
    /// The entry. Its pointers to attributes are the program's.
    pub info: fi_info,
    tx: fi_tx_attr,
    rx: fi_rx_attr,
    endpoint: fi_ep_attr,
    /// The domain's attributes, or zeros.
    pub domain: fi_domain_attr,
    /// The fabric's attributes, or zeros.
    pub fabric: fi_fabric_attr,
}

impl Hints {
    /// # Safety
    ///
    /// `hints` is null, which reads as zeros, or [valid](super) for `abi`.
    pub unsafe fn read(hints: *const fi_info, abi: Abi) -> Self {
        // SAFETY: each part is null or has its size in that ABI.
        unsafe {
            let info = read_prefix(hints, abi.info);
            Self {
                info,
                tx: read_prefix(info.tx_attr, abi.tx_attr),
                rx: read_prefix(info.rx_attr, size_of::<fi_rx_attr>()),
                endpoint: read_prefix(info.ep_attr, abi.ep_attr),
                domain: read_prefix(info.domain_attr, abi.domain_attr),
                fabric: read_prefix(info.fabric_attr, fabric_attr_size(abi)),
            }
        }
    }

    /// Lends them to `call` as an `fi_info` that names `provider`. Attributes that the program left null stay so.
    pub fn lend<R>(mut self, provider: Option<&CStr>, call: impl FnOnce(&fi_info) -> R) -> R {
        fn if_given<T>(given: *mut T, copy: &mut T) -> *mut T {
            if given.is_null() { given } else { copy }
        }
        self.fabric.prov_name = provider.map_or(std::ptr::null_mut(), |name| name.as_ptr().cast_mut());
        call(&fi_info {
            tx_attr: if_given(self.info.tx_attr, &mut self.tx),
            rx_attr: if_given(self.info.rx_attr, &mut self.rx),
            ep_attr: if_given(self.info.ep_attr, &mut self.endpoint),
            domain_attr: if_given(self.info.domain_attr, &mut self.domain),
            fabric_attr: &raw mut self.fabric,
            ..self.info
        })
    }

    /// A fault for each thing that they ask for and a library of `abi` has no place for. It would not notice.
    pub fn beyond(&self, abi: Abi, reason: &str) -> Vec<Fault> {
        let fault = |field, value: String| {
            Fault::value(ErrorKind::NoData, field, value, reason).remedy("leave it out of the hints")
        };
        let mut faults = Vec::new();
        macro_rules! check_domain {
            ($($field:ident),*) => {$(
                if self.domain.$field != 0 && offset_of!(fi_domain_attr, $field) >= abi.domain_attr {
                    faults.push(fault(concat!("domain_attr.", stringify!($field)), self.domain.$field.to_string()));
                }
            )*};
        }
        check_domain!(max_ep_auth_key, max_group_id, max_cntr_value, max_err_cntr_value, max_xpu_ctx_cnt);
        if offset_of!(fi_ep_attr, xpu_ctx) >= abi.ep_attr {
            let xpu = self.endpoint.xpu_ctx;
            faults.extend((!xpu.is_null()).then(|| fault("ep_attr.xpu_ctx", format!("{xpu:p}"))));
            let caps = [
                ("caps", self.info.caps),
                ("tx_attr.caps", self.tx.caps),
                ("rx_attr.caps", self.rx.caps),
                ("domain_attr.caps", self.domain.caps),
            ];
            let asking = caps.into_iter().filter(|(_, caps)| caps & FI_XPU != 0);
            faults.extend(asking.map(|(field, _)| fault(field, "FI_XPU".to_owned())));
        }
        faults
    }
}
