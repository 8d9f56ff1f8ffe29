//! The library's symbols: every version that libfabric 2.6 exports, and its main branch's `FABRIC_1.10`.
//!
//! `#[no_mangle]` cannot give a symbol a version, so each is a jump that the assembler names.

mod discovery;
mod extras;
mod imported_log;
mod logging;
mod parameters;

use std::ffi::{c_char, c_int};

pub(crate) use discovery::Answer;

use crate::text;

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp {}"
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    () => {
        "b {}"
    };
}

/// Defines `$label` as a jump to `$target`, followed by the directive that says how it is seen.
macro_rules! trampoline {
    ($label:expr, $target:path, $directive:expr) => {
        std::arch::global_asm!(
            concat!(".pushsection .text.", $label, ",\"ax\",%progbits"),
            ".p2align 4",
            concat!(".globl ", $label),
            concat!(".type ", $label, ",%function"),
            concat!($label, ":"),
            jump!(),
            concat!(".size ", $label, ",.-", $label),
            $directive,
            ".popsection",
            sym $target,
        );
    };
}

/// `@@` marks the version that new programs get.
macro_rules! export {
    ($($name:ident $at:literal $minor:literal => $target:path;)*) => {$(
        trampoline!(
            concat!("rfabric_", stringify!($name), "_", $minor),
            $target,
            concat!(".symver rfabric_", stringify!($name), "_", $minor, ",", stringify!($name), $at, "FABRIC_1.", $minor, ",remove")
        );
    )*};
}

macro_rules! export_info_calls {
    ($($at:literal $minor:literal),*) => {$(
        export! {
            fi_getinfo $at $minor => discovery::getinfo::<$minor>;
            fi_dupinfo $at $minor => discovery::dupinfo::<$minor>;
            fi_freeinfo $at $minor => discovery::freeinfo;
        }
    )*};
}

// A program that is linked against this library can also run on the latest release.
export_info_calls!("@" 0, "@" 1, "@" 2, "@" 3, "@" 7, "@" 8, "@@" 9, "@" 10);

export! {
    fi_fabric "@" 0 => discovery::fabric_1_0;
    fi_fabric "@@" 1 => discovery::fabric;
    fi_fabric2 "@@" 8 => discovery::fabric2;
    fi_open "@@" 5 => discovery::open;
    fi_version "@@" 0 => discovery::version;
    fi_strerror "@@" 0 => strerror;
    fi_tostr "@@" 0 => text::tostr;
    fi_tostr_r "@@" 4 => text::tostr_r;
    fi_log "@@" 0 => rfabric_variadic_log;
    fi_log_enabled "@@" 0 => logging::enabled;
    fi_log_ready "@@" 6 => logging::ready;
    fi_param_define "@@" 0 => rfabric_variadic_define;
    fi_param_get "@@" 0 => parameters::get;
    fi_getparams "@@" 0 => parameters::list;
    fi_freeparams "@@" 0 => parameters::free_list;
}

trampoline!("rfabric_internal_log", logging::log, ".hidden rfabric_internal_log");
trampoline!("rfabric_internal_define", parameters::define, ".hidden rfabric_internal_define");

// Only their addresses are used here; variadic.c has their real signatures.
unsafe extern "C" {
    fn rfabric_variadic_log();
    fn rfabric_variadic_define();
}

pub(crate) extern "C" fn strerror(errno: c_int) -> *const c_char {
    let known = fabric_core::ErrorKind::ALL.iter().find(|kind| kind.errno() == errno.saturating_abs());
    match (errno, known) {
        (0, _) => c"Success".as_ptr(),
        // The system's own words for its own codes, which scripts look for.
        // SAFETY: `strerror` takes any number.
        (-255..=255, _) => unsafe { libc::strerror(errno.abs()) },
        (_, known) => known.unwrap_or(&fabric_core::ErrorKind::Other).summary().as_ptr(),
    }
}
