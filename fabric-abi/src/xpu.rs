//! What `FABRIC_1.10` adds for transfers that an accelerator starts: `fi_xpu(3)`.

c_items! {
    /// The capability, and the flag of objects for an accelerator.
    const u64 {
        FI_XPU = 1 << 44,
    }
}

/// Declares structs that are only ever pointed to.
macro_rules! opaque {
    ($($name:ident),*) => {$(
        /// Opaque.
        #[repr(C)]
        #[derive(Debug)]
        pub struct $name([u8; 0]);
    )*};
}

opaque!(fi_xpu_attr, fid_xpu_ctx, fid_xpu_ep, fid_xpu_cq, fid_xpu_cntr);
