//! What this workspace declares, in the probe's terms.

use fabric_core::*;

use crate::probe::{Declarations, Field, Struct, unqualified};

pub fn declarations() -> Declarations {
    let abi = fabric_abi::declare::declared();
    let mut ours = Declarations::default();
    for layout in abi.structs {
        let fields = layout.fields.iter().map(|field| Field {
            name: field.name.into(),
            offset: field.offset,
            size: field.size,
            type_name: unqualified(field.type_name),
        });
        let described = Struct { size: layout.size, align: layout.align, fields: fields.collect() };
        ours.structs.insert(layout.name.into(), described);
    }
    let abi_constants = abi.constants.into_iter().map(|(name, value)| (name.into(), value as u64));
    for (name, value) in abi_constants.chain(core_constants()) {
        let earlier = ours.constants.insert(name.clone(), value);
        assert!(earlier.is_none_or(|earlier| earlier == value), "{name} has two values");
    }
    ours
}

fn core_constants() -> Vec<(String, u64)> {
    macro_rules! names {
        ($($type:ident)*) => {
            [$($type::NAMES.iter().map(|&(name, value)| (name, value.into())).collect()),*]
        };
    }
    let tables: [Vec<(&str, u64)>; _] = names!(
        Access AtomicFlags AvFlags BindFlags Caps CompletionFlags InfoFlags Mode MrFlags MrMode
        OpFlags Order QueueFlags AddressFormat AtomicOp AvType CounterEvents Datatype
        EndpointOption EndpointType Progress Protocol ResourceManagement Threading WaitCondition
        WaitObject
    );
    let errors = ErrorKind::ALL.iter().map(|kind| (kind.name(), kind.errno() as u64));
    let addresses = [("FI_ADDR_UNSPEC", Addr::UNSPEC.0), ("FI_ADDR_NOTAVAIL", Addr::UNSPEC.0)];
    let all = tables.into_iter().flatten().chain(errors).chain(addresses);
    all.map(|(name, value)| (name.into(), value)).collect()
}
