//! The shared objects of this process, as the dynamic linker has mapped them: what each needs and imports.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::{NonNull, with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicUsize, Ordering};

use libc::{Elf64_Rela, Elf64_Sym, dl_phdr_info};

// Tags of the dynamic section, from the ELF specification and its GNU extensions.
const DT_NEEDED: i64 = 1;
const DT_PLTRELSZ: i64 = 2;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_RELA: i64 = 7;
const DT_RELASZ: i64 = 8;
const DT_JMPREL: i64 = 23;
const DT_VERSYM: i64 = 0x6fff_fff0;
const DT_VERNEED: i64 = 0x6fff_fffe;

/// The bits of a symbol's version index that are its number.
const VERSION_NUMBER: u16 = 0x7fff;

#[repr(C)]
struct Dyn {
    tag: i64,
    value: usize,
}

/// The versions that are needed of one file. The offsets count from this entry.
#[repr(C)]
struct Verneed {
    _version: u16,
    count: u16,
    _file: u32,
    first: u32,
    next: u32,
}

#[repr(C)]
struct Vernaux {
    _hash: u32,
    _flags: u16,
    number: u16,
    name: u32,
    next: u32,
}

/// The start of glibc's `struct link_map`.
#[repr(C)]
struct LinkMap {
    _base: usize,
    _name: *const c_char,
    dynamic: *const Dyn,
}

/// An object that stays loaded for as long as this value is used.
#[derive(Clone)]
pub struct Image {
    /// Its file, or nothing for the program.
    pub name: CString,
    base: usize,
    dynamic: *const Dyn,
    /// What the linker has made read-only after relocating it.
    relro: Range<usize>,
}

/// A word of an object in which the linker has put a function's address.
pub struct Import<'a> {
    pub name: &'a CStr,
    /// The function's address in the object itself, if it defines it.
    pub own: Option<usize>,
    image: &'a Image,
    symbol: usize,
    slot: usize,
}

/// Shows each object to `visit`, in the order of loading. None is unloaded meanwhile, and `visit` must load none.
pub fn for_each(mut visit: &mut dyn FnMut(&Image)) {
    unsafe extern "C" fn one(info: *mut dl_phdr_info, _size: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the linker describes a mapped object, and `visit` is what `for_each` passed.
        unsafe {
            let (info, visit) = (&*info, &mut *visit.cast::<&mut dyn FnMut(&Image)>());
            let (base, headers) =
                (info.dlpi_addr as usize, std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()));
            let segment = |kind| {
                let header = headers.iter().find(|header| header.p_type == kind)?;
                Some(base + header.p_vaddr as usize..base + (header.p_vaddr + header.p_memsz) as usize)
            };
            if let Some(dynamic) = segment(libc::PT_DYNAMIC) {
                let relro = segment(libc::PT_GNU_RELRO).map_or(0..0, |relro| page_of(relro.start)..page_of(relro.end));
                let name = CStr::from_ptr(info.dlpi_name).to_owned();
                visit(&Image { name, base, dynamic: with_exposed_provenance(dynamic.start), relro });
            }
        }
        0
    }
    // SAFETY: the callback gets its own kind of argument, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(one), (&raw mut visit).cast()) };
}

fn page_of(address: usize) -> usize {
    address - address % rustix::param::page_size()
}

impl Image {
    /// # Safety
    ///
    /// `handle` is from `dlopen`, and stays open while the result is used.
    pub unsafe fn of(handle: NonNull<c_void>) -> Option<Self> {
        let (mut map, mut found) = (std::ptr::null::<LinkMap>(), None);
        // SAFETY: the caller vouches for the handle, and this request writes one pointer to its link map.
        let dynamic = unsafe {
            libc::dlinfo(handle.as_ptr(), libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
            map.as_ref()?.dynamic
        };
        for_each(&mut |image| {
            if image.dynamic == dynamic {
                found = Some(image.clone());
            }
        });
        found
    }

    /// Whether it is linked against the library of this name.
    pub fn needs(&self, soname: &CStr) -> bool {
        self.values(DT_NEEDED).any(|offset| self.string(offset) == Some(soname))
    }

    /// Every place where it holds the address of a symbol.
    pub fn imports(&self) -> impl Iterator<Item = Import<'_>> {
        let relocations = [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)].into_iter().filter_map(|(start, size)| {
            let count = self.values(size).next()? / size_of::<Elf64_Rela>();
            // SAFETY: the table is mapped, and has this size.
            Some(unsafe { std::slice::from_raw_parts(self.table::<Elf64_Rela>(start)?, count) })
        });
        relocations.flatten().filter(|it| it.r_info >> 32 != 0 && it.r_addend == 0).filter_map(|relocation| {
            let symbol = (relocation.r_info >> 32) as usize;
            // SAFETY: a relocation's symbol is in the table.
            let entry = unsafe { &*self.table::<Elf64_Sym>(DT_SYMTAB)?.add(symbol) };
            Some(Import {
                name: self.string(entry.st_name as usize)?,
                own: (entry.st_shndx != 0).then_some(self.base + entry.st_value as usize),
                image: self,
                symbol,
                slot: self.base + relocation.r_offset as usize,
            })
        })
    }

    fn values(&self, tag: i64) -> impl Iterator<Item = usize> {
        // SAFETY: the section is mapped, and ends in an entry whose tag is zero.
        let entries = (0..).map(|index| unsafe { &*self.dynamic.add(index) }).take_while(|entry| entry.tag != 0);
        entries.filter(move |entry| entry.tag == tag).map(|entry| entry.value)
    }

    fn table<T>(&self, tag: i64) -> Option<*const T> {
        // The linker turns some of these offsets into addresses, and leaves others.
        let value = self.values(tag).next()?;
        Some(with_exposed_provenance(if value < self.base { self.base + value } else { value }))
    }

    fn string(&self, offset: usize) -> Option<&CStr> {
        // SAFETY: every offset comes from the object's own tables, and its strings end in a zero byte.
        Some(unsafe { CStr::from_ptr(self.table::<c_char>(DT_STRTAB)?.add(offset)) })
    }
}

impl<'a> Import<'a> {
    /// The symbol version that is asked of another object.
    pub fn version(&self) -> Option<&'a CStr> {
        // SAFETY: the first table has an entry for each symbol, and the lists' offsets and counts stay within the second.
        unsafe {
            let number = self.image.table::<u16>(DT_VERSYM)?.add(self.symbol).read() & VERSION_NUMBER;
            let mut file = self.image.table::<Verneed>(DT_VERNEED)?;
            loop {
                let mut version = file.byte_add((*file).first as usize).cast::<Vernaux>();
                for _ in 0..(*file).count {
                    if (*version).number & VERSION_NUMBER == number {
                        return self.image.string((*version).name as usize);
                    }
                    version = version.byte_add((*version).next as usize);
                }
                if (*file).next == 0 {
                    return None;
                }
                file = file.byte_add((*file).next as usize);
            }
        }
    }

    /// Makes the object call `function` from now on, and gives the one that it called before.
    ///
    /// # Safety
    ///
    /// The symbol is a function, and `function` can stand in for it. No other thread binds this object meanwhile.
    pub unsafe fn bind(&self, function: usize) -> std::io::Result<usize> {
        let protect = |rights| {
            let page = with_exposed_provenance_mut(page_of(self.slot));
            // SAFETY: the page is the object's data, and stays readable.
            match self.image.relro.contains(&self.slot) && unsafe { libc::mprotect(page, 1, rights) } != 0 {
                true => Err(std::io::Error::last_os_error()),
                false => Ok(()),
            }
        };
        protect(libc::PROT_READ | libc::PROT_WRITE)?;
        // SAFETY: the slot is an aligned word that is now writable, and others only read it.
        let former =
            unsafe { AtomicUsize::from_ptr(with_exposed_provenance_mut(self.slot)) }.swap(function, Ordering::SeqCst);
        protect(libc::PROT_READ).map(|()| former)
    }
}
