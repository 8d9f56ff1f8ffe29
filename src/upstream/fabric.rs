//! A fabric of the site's libfabric. rfabric only notes when it closes, since it stands in the way of a suspension.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use fabric_abi::info::read_prefix;
use fabric_abi::{fi_fabric_attr, fi_ops, fid, fid_fabric};
use fabric_core::suspension::{self, Member, Stage, Status};
use fabric_core::{ErrorKind, Fault, Result, Version};
use rfabric::upstream::{Library, inside, record_use, without_prefix};

use crate::arguments::c_string;
use crate::stack::with_a_threads_room;

/// The table that the fabric has in place of its own.
#[repr(C)]
struct Watched {
    ops: fi_ops,
    own: *mut fi_ops,
    _obstacle: Arc<Obstacle>,
}

struct Obstacle {
    provider: String,
    library: &'static Library,
}

impl Member for Obstacle {
    fn suspend(&self) -> Result<Option<String>> {
        let reason = format!("is passed through to {:?}, whose endpoints cannot be suspended", self.library);
        let fault = Fault::value(ErrorKind::Unsupported, "provider", &self.provider, reason);
        Err(fault.remedy("close its fabric first, or run the job on one of rfabric's providers").into())
    }

    fn resume(&self) -> Result<()> {
        Ok(())
    }

    fn describe(&self, status: &mut Status) {
        status.blockers.push(format!("a fabric of {} in {:?}, which cannot be suspended", self.provider, self.library));
    }
}

/// `fi_fabric`.
///
/// # Safety
///
/// `attr` is as fi_fabric(3) describes it, and names `provider`.
pub(crate) unsafe fn open(
    library: &'static Library,
    provider: &str,
    attr: fi_fabric_attr,
    context: *mut c_void,
) -> Result<*mut fid_fabric> {
    let (api, admission, provider) = (library.api(), suspension::admit()?, without_prefix(provider));
    suspension::control::start_if_asked()?;
    let (name, api_version) = (c_string(provider), api.api_version(Version(attr.api_version)).0);
    let (mut attr, mut fabric) =
        (fi_fabric_attr { prov_name: name.as_ptr().cast_mut(), api_version, ..attr }, null_mut());
    // SAFETY: the caller vouches for the attributes, and the name outlives the call.
    let status = with_a_threads_room(|| inside(|| unsafe { (api.fabric)(&mut attr, &mut fabric, context) }));
    api.check("fi_fabric", status as isize).map_err(|error| {
        error.into_fault().scope(provider).remedy("FI_LOG_LEVEL=warn shows the library's own reasons")
    })?;

    let obstacle = Arc::new(Obstacle { provider: provider.to_owned(), library });
    suspension::enrol(&admission, Stage::Obstacle, Arc::<Obstacle>::downgrade(&obstacle));
    record_use(library, provider);
    // SAFETY: the fabric is open and not yet the program's, and a table starts with its size.
    unsafe {
        let own = (*fabric).fid.ops;
        let ops = fi_ops { close: Some(close), ..read_prefix(own, (*own).size) };
        (*fabric).fid.ops = Box::into_raw(Box::new(Watched { ops, own, _obstacle: obstacle })).cast();
    }
    Ok(fabric)
}

unsafe extern "C" fn close(fabric: *mut fid) -> c_int {
    // SAFETY: only a `Watched` has this function. The fabric is still there if it has refused to close.
    unsafe {
        let watched = (*fabric).ops.cast::<Watched>();
        (*fabric).ops = (*watched).own;
        let close = || (*(*fabric).ops).close.map_or(-ErrorKind::NotImplemented.errno(), |close| close(fabric));
        let status = crate::cancellation::held_off(close);
        if status == 0 {
            drop(Box::from_raw(watched))
        } else {
            (*fabric).ops = watched.cast()
        }
        status
    }
}
