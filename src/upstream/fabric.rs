//! A fabric of the site's libfabric. rfabric only notes when it closes, since it stands in the way of a suspension.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use fabric_abi::info::read_prefix;
use fabric_abi::{fi_fabric_attr, fi_ops, fid, fid_fabric};
use fabric_core::fork::Mutex;
use fabric_core::suspension::{self, Member, Stage, Status};
use fabric_core::{ErrorKind, Fault, Result, Version};
use rfabric::upstream::{Library, inside, record_use, without_prefix};

use crate::arguments::c_string;
use crate::stack::with_a_threads_room;

/// The table that fabrics have in place of their own. It lasts, since a fabric may outlive a successful close.
#[repr(C)]
struct Watched {
    ops: fi_ops,
    own: fi_ops,
}

struct Fabrics {
    tables: Vec<&'static Watched>,
    /// A fabric's address for each time that it is open. psm2 and psm3 give every caller the same one.
    open: Vec<(usize, Arc<Obstacle>)>,
}

static FABRICS: Mutex<Fabrics> = Mutex::new(Fabrics { tables: Vec::new(), open: Vec::new() });

impl Fabrics {
    /// The table that stands in for `given`, which may be one of these already.
    fn table_for(&mut self, given: fi_ops) -> &'static Watched {
        // SAFETY: a table is a size and pointers to functions, with no padding.
        let words = |ops| unsafe { std::mem::transmute::<fi_ops, [usize; 7]>(ops) };
        let known = self.tables.iter().copied().find(|it| [words(it.own), words(it.ops)].contains(&words(given)));
        known.unwrap_or_else(|| {
            let ops = fi_ops { size: given.size.min(size_of::<fi_ops>()), close: Some(close), ..given };
            let table = &*Box::leak(Box::new(Watched { ops, own: given }));
            self.tables.push(table);
            table
        })
    }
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
    let mut fabrics = FABRICS.lock();
    fabrics.open.push((fabric.addr(), obstacle));
    // SAFETY: the fabric is open, and a table starts with its size. Only a fabric's first opening writes to it, and
    // the lock keeps the others back until then.
    unsafe {
        let given = (*fabric).fid.ops;
        let table = std::ptr::from_ref(fabrics.table_for(read_prefix(given, (*given).size))).cast_mut().cast();
        if given != table {
            (*fabric).fid.ops = table;
        }
    }
    Ok(fabric)
}

unsafe extern "C" fn close(fabric: *mut fid) -> c_int {
    // SAFETY: only a `Watched` has this function, and its own `close` is the one for this fabric.
    let status = crate::cancellation::held_off(|| unsafe {
        (*(*fabric).ops.cast::<Watched>()).own.close.map_or(-ErrorKind::NotImplemented.errno(), |close| close(fabric))
    });
    if status == 0 {
        let open = &mut FABRICS.lock().open;
        // The oldest, in case another thread has meanwhile opened a fabric at this address.
        if let Some(index) = open.iter().position(|(address, _)| *address == fabric.addr()) {
            open.remove(index);
        }
    }
    status
}
