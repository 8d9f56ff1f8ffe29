//! The table of the functions that are called.

use std::ffi::{c_char, c_void};

use super::*;

macro_rules! table {
    ($(#[$doc:meta])* $table:ident { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            /// Fills the table from a library, or names the function that `find` lacks.
            ///
            /// # Safety
            ///
            /// What `find` gives is the function of that name, and stays loaded.
            pub unsafe fn resolve(find: impl Fn(&str) -> Option<*mut c_void>) -> Result<Self, &'static str> {
                Ok(Self {$(
                    $name: {
                        let address = find(stringify!($name)).ok_or(stringify!($name))?;
                        // SAFETY: the caller vouches for the address, and a test holds the type to the header.
                        unsafe { std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($argument),*) $(-> $result)?>(address) }
                    },
                )*})
            }

            /// Each function's name and type, for the test against the headers.
            #[doc(hidden)]
            pub fn signatures() -> Vec<(&'static str, &'static str)> {
                vec![$((stringify!($name), std::any::type_name::<unsafe extern "C" fn($($argument),*) $(-> $result)?>())),*]
            }
        }
    };
}

table! {
    /// libibverbs. Posting and polling go through [`ibv_context_ops`].
    VerbsTable {
        fn ibv_get_device_list(*mut i32) -> *mut *mut ibv_device;
        fn ibv_free_device_list(*mut *mut ibv_device);
        fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        fn ibv_close_device(*mut ibv_context) -> i32;
        fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> i32;
        fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> i32;
        fn _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
        fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> i32;
        fn ibv_ack_async_event(*mut ibv_async_event);
        fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        fn ibv_dealloc_pd(*mut ibv_pd) -> i32;
        fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, i32) -> *mut ibv_mr;
        fn ibv_dereg_mr(*mut ibv_mr) -> i32;
        fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> i32;
        fn ibv_create_cq(*mut ibv_context, i32, *mut c_void, *mut ibv_comp_channel, i32) -> *mut ibv_cq;
        fn ibv_destroy_cq(*mut ibv_cq) -> i32;
        fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> i32;
        fn ibv_ack_cq_events(*mut ibv_cq, u32);
        fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        fn ibv_destroy_srq(*mut ibv_srq) -> i32;
        fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, i32) -> i32;
        fn ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, i32, *mut ibv_qp_init_attr) -> i32;
        fn ibv_destroy_qp(*mut ibv_qp) -> i32;
        fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        fn ibv_destroy_ah(*mut ibv_ah) -> i32;
        fn ibv_wc_status_str(u32) -> *const c_char;
    }
}
