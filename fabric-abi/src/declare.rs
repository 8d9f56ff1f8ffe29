//! The macro that declares C items, and its record of them.
//!
//! Declaring an item also lists it, so none can escape the test against the real headers.

/// A struct, as the compiler laid it out.
#[derive(Debug)]
pub struct Layout {
    pub name: &'static str,
    pub size: usize,
    pub align: usize,
    pub fields: Vec<Field>,
}

/// One field of a [`Layout`].
#[derive(Debug)]
pub struct Field {
    pub name: &'static str,
    pub offset: usize,
    pub size: usize,
    pub type_name: &'static str,
}

/// What one module declares, or all of them.
#[derive(Debug, Default)]
pub struct Declared {
    pub structs: Vec<Layout>,
    pub constants: Vec<(&'static str, i128)>,
}

/// Declares a module's constants, in groups of one type, and its structs.
macro_rules! c_items {
    ($(
        #[doc = $doc:literal]
        $(const $kind:ty { $($constant:ident = $value:expr,)+ })?
        $(struct $name:ident { $($field:ident: $type:ty,)+ })?
    )+) => {
        $(
            c_items!(@item $doc $(const $kind { $($constant = $value,)+ })?
                $(struct $name { $($field: $type,)+ })?);
        )+

        pub(crate) fn record(all: &mut $crate::declare::Declared) {$(
            $($(all.constants.push((stringify!($constant), $constant as i128));)+)?
            $(all.structs.push($crate::declare::Layout {
                name: stringify!($name),
                size: size_of::<$name>(),
                align: align_of::<$name>(),
                fields: vec![$($crate::declare::Field {
                    name: stringify!($field),
                    offset: std::mem::offset_of!($name, $field),
                    size: size_of::<$type>(),
                    type_name: std::any::type_name::<$type>(),
                }),+],
            });)?
        )+}
    };
    (@item $doc:literal const $kind:ty { $($constant:ident = $value:expr,)+ }) => {
        $(#[doc = $doc] pub const $constant: $kind = $value;)+
    };
    (@item $doc:literal struct $name:ident { $($field:ident: $type:ty,)+ }) => {
        #[doc = $doc]
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $name {
            $(#[allow(missing_docs)] pub $field: $type,)+
        }
    };
}

/// Every struct and constant of this crate.
pub fn declared() -> Declared {
    let mut all = Declared::default();
    crate::address_vector::record(&mut all);
    crate::atomic::record(&mut all);
    crate::attributes::record(&mut all);
    crate::collective::record(&mut all);
    crate::domain::record(&mut all);
    crate::endpoint::record(&mut all);
    crate::logging::record(&mut all);
    crate::memory::record(&mut all);
    crate::message::record(&mut all);
    crate::object::record(&mut all);
    crate::queue::record(&mut all);
    crate::rma::record(&mut all);
    crate::trigger::record(&mut all);
    crate::xpu::record(&mut all);
    all
}
