//! Memory windows of type 2.

use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance};

use prov_verbs::sys::*;

use super::objects::{World, leak};
use super::with;

pub struct Window {
    pub pd: usize,
    rkey: u32,
    pub binding: Option<Binding>,
}

pub struct Binding {
    pub pair: usize,
    pub region: usize,
    range: Range<usize>,
    access: u32,
}

pub unsafe extern "C" fn alloc_mw(pd: *mut ibv_pd, kind: u32) -> *mut ibv_mw {
    with(|world| {
        if kind != IBV_MW_TYPE_2 {
            return null_mut();
        }
        let rkey = 1 << 31 | world.next_number() << 8;
        let window = leak(ibv_mw { context: null_mut(), pd, rkey });
        world.windows.insert(window.addr(), Window { pd: pd.addr(), rkey, binding: None });
        window
    })
}

pub unsafe extern "C" fn dealloc_mw(window: *mut ibv_mw) -> i32 {
    with(|world| world.windows.remove(&window.addr()).map_or(libc::EINVAL, |_| 0))
}

/// A request to bind, with the rkey that its window's structure had when it was posted.
#[derive(Clone, Copy)]
pub struct Bind {
    window: usize,
    former: u32,
    rkey: u32,
    region: usize,
    stretch: (usize, usize),
    access: u32,
}

impl Bind {
    pub fn new(ibv_binding { mw, rkey, bind_info: info }: ibv_binding) -> Self {
        // SAFETY: the stand-in never frees a structure.
        let former = unsafe { (*with_exposed_provenance::<ibv_mw>(mw.addr())).rkey };
        let stretch = (info.addr as usize, info.length as usize);
        Self { window: mw.addr(), former, rkey, region: info.mr.addr(), stretch, access: info.mw_access_flags }
    }
}

impl World {
    pub fn bind(
        &mut self,
        pair: usize,
        Bind { window, former, rkey, region, stretch: (start, len), access }: Bind,
    ) -> u32 {
        let covers = self
            .regions
            .get(&region)
            .is_some_and(|it| self.permits(it.pd, it.key, start as u64, len, IBV_ACCESS_MW_BIND));
        // One that has been freed before its turn.
        let Some(window) = self.windows.get_mut(&window) else { return IBV_WC_MW_BIND_ERR };
        if !covers || window.binding.is_some() || former != window.rkey || rkey == former || rkey >> 8 != former >> 8 {
            self.complain(self.pairs[&pair].card, "a window is bound wrongly");
            return IBV_WC_MW_BIND_ERR;
        }
        (window.rkey, window.binding) = (rkey, Some(Binding { pair, region, range: start..start + len, access }));
        IBV_WC_SUCCESS
    }

    pub fn invalidate(&mut self, pair: usize, rkey: u32) -> u32 {
        let window = self.windows.values_mut().find(|window| window.rkey == rkey);
        if window.and_then(|window| window.binding.take_if(|binding| binding.pair == pair)).is_none() {
            self.complain(self.pairs[&pair].card, "an rkey is invalidated that this pair has not bound");
            return IBV_WC_MW_BIND_ERR;
        }
        IBV_WC_SUCCESS
    }

    /// Whether the peer of `pair` has `access` to a stretch, through a registration or a window.
    pub fn permits_peer(&self, pair: usize, rkey: u32, start: u64, len: usize, access: u32) -> bool {
        let covers = |range: &Range<usize>| range.start <= start as usize && start as usize + len <= range.end;
        let mut bindings = self.windows.values().filter(|it| it.rkey == rkey).filter_map(|it| it.binding.as_ref());
        self.permits(self.pairs[&pair].pd, rkey, start, len, access)
            || bindings.any(|it| it.pair == pair && covers(&it.range) && it.access & access == access)
    }
}
