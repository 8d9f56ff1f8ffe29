//! The fields of an `fi_info`, by their names in C.

use rfabric::raw::settings::parse_size;
use rfabric::raw::{
    AddressFormat, AvType, Caps, Code, EndpointType, FlagSet, Info, Mode, MrMode, OpFlags, Order, Progress, Protocol,
    ResourceManagement, Threading,
};

use crate::values::likeliest;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Number(u64),
    Text(String),
}

impl Value {
    pub fn number(&self) -> u64 {
        if let Self::Number(number) = self { *number } else { 0 }
    }
}

#[derive(Clone, Copy)]
pub enum Kind {
    /// Each bit asks for something.
    Flags(&'static [(&'static str, u64)]),
    /// Each bit is a duty that the application accepts, so it is the absent ones that ask for something.
    Duties(&'static [(&'static str, u64)]),
    Code(&'static [(&'static str, u32)]),
    /// A size or a count, with the most that its type holds.
    Limit(u64),
    Name,
}

trait Slot {
    const KIND: Kind;
    fn get(&self) -> Value;
    fn set(&mut self, value: &Value);
}

macro_rules! slots {
    ($($($type:ty),+: $kind:expr, $get:expr, $set:expr;)*) => {$($(
        impl Slot for $type {
            const KIND: Kind = $kind;
            fn get(&self) -> Value {
                Value::Number($get(*self))
            }
            fn set(&mut self, value: &Value) {
                *self = $set(value.number());
            }
        }
    )+)*};
}

slots! {
    Caps, OpFlags, Order: Kind::Flags(Self::NAMES), Self::raw, Self::from_raw;
    Mode, MrMode: Kind::Duties(Self::NAMES), Self::raw, Self::from_raw;
    AddressFormat, AvType, EndpointType, Progress, Protocol, ResourceManagement, Threading:
        Kind::Code(Self::NAMES), |code: Self| code.0.into(), |number| Self(number as u32);
    u32, usize: Kind::Limit(Self::MAX as u64), |number| number as u64, |number| number as Self;
    u64: Kind::Limit(Self::MAX), u64::from, u64::from;
}

impl Slot for Option<String> {
    const KIND: Kind = Kind::Name;

    fn get(&self) -> Value {
        Value::Text(self.clone().unwrap_or_default())
    }

    fn set(&mut self, value: &Value) {
        *self = if let Value::Text(text) = value { Some(text.clone()) } else { None };
    }
}

pub struct Field {
    pub name: &'static str,
    pub kind: Kind,
    pub get: fn(&Info) -> Value,
    pub set: fn(&mut Info, &Value),
}

const fn kind_of<S: Slot>(_: fn(&Info) -> &S) -> Kind {
    S::KIND
}

macro_rules! field {
    ($name:expr, $($path:ident).+) => {
        Field {
            name: $name,
            kind: kind_of(|info| &info.$($path).+),
            get: |info| info.$($path).+.get(),
            set: |info, value| Slot::set(&mut info.$($path).+, value),
        }
    };
}

macro_rules! fields {
    ($($part:ident as $name:literal: $($field:ident),*;)*) => {
        &[
            field!("caps", caps),
            field!("mode", mode),
            field!("addr_format", addr_format),
            field!("ep_attr.type", endpoint.kind),
            $($(field!(concat!($name, ".", stringify!($field)), $part.$field),)*)*
        ]
    };
}

pub static FIELDS: &[Field] = fields! {
    endpoint as "ep_attr": protocol, protocol_version, max_msg_size, max_order_raw_size, max_order_war_size,
        max_order_waw_size, mem_tag_format, tx_ctx_cnt, rx_ctx_cnt, auth_key_size;
    tx as "tx_attr": caps, op_flags, msg_order, comp_order, inject_size, size, iov_limit, rma_iov_limit;
    rx as "rx_attr": caps, op_flags, msg_order, comp_order, size, iov_limit;
    domain as "domain_attr": name, threading, control_progress, data_progress, resource_mgmt, av_type, mr_mode,
        mr_key_size, cq_data_size, cq_cnt, ep_cnt, tx_ctx_cnt, rx_ctx_cnt, max_ep_tx_ctx, max_ep_rx_ctx,
        max_ep_stx_ctx, max_ep_srx_ctx, cntr_cnt, mr_iov_limit, caps, auth_key_size, mr_cnt;
    fabric as "fabric_attr": name;
};

impl Field {
    /// The field with this name, or with this last part if no other has it.
    pub fn named(text: &str) -> Result<&'static Self, String> {
        let name = text.trim().to_ascii_lowercase().replace("->", ".");
        let ends: Vec<_> = FIELDS.iter().filter(|field| field.name.ends_with(&format!(".{name}"))).collect();
        match (FIELDS.iter().find(|field| field.name == name), &ends[..]) {
            (Some(field), _) | (None, &[field]) => Ok(field),
            (None, []) => Err(match likeliest(&name, FIELDS.iter().flat_map(Field::spellings)) {
                Some(known) => format!("\"{text}\" is no field; did you mean {known}?"),
                None => format!("\"{text}\" is no field; `rfabric info --verbose` shows them all"),
            }),
            _ => Err(format!("\"{text}\" may be {}", Vec::from_iter(ends.iter().map(|it| it.name)).join(" or "))),
        }
    }

    fn spellings(&self) -> impl Iterator<Item = &'static str> {
        [self.name].into_iter().chain(self.name.split_once('.').map(|(_, last)| last))
    }

    pub fn parse(&self, text: &str) -> Result<Value, String> {
        let text = text.trim();
        Ok(Value::Number(match self.kind {
            Kind::Name => return Ok(Value::Text(text.to_owned())),
            Kind::Code(names) => self.look_up(text, names)?.into(),
            Kind::Flags(names) | Kind::Duties(names) => {
                let is_flag = |word: &&str| !["", "0", "none"].contains(&&*word.to_ascii_lowercase());
                let mut words = text.split(['|', ',', ' ']).filter(is_flag);
                words.try_fold(0, |bits, word| self.look_up(word, names).map(|bit| bits | bit))?
            }
            Kind::Limit(most) => parse_size(text)
                .filter(|&number| number <= most)
                .ok_or_else(|| format!("{} takes a number up to {most}, such as 64 or 4k", self.name))?,
        }))
    }

    /// A name can be given in any letter case and without its prefix: `rdm` is `FI_EP_RDM`.
    fn look_up<T: Copy>(&self, word: &str, names: &[(&str, T)]) -> Result<T, String> {
        let upper = word.to_ascii_uppercase();
        let fitting = names.iter().filter(|(name, _)| *name == upper || name.ends_with(&format!("_{upper}")));
        fitting.min_by_key(|(name, _)| name.len()).map(|(_, value)| *value).ok_or_else(|| {
            let names: Vec<_> = names.iter().map(|(name, _)| *name).collect();
            format!("\"{word}\" is no value of {}; it takes {}", self.name, names.join(", "))
        })
    }

    pub fn to_json(&self, value: &Value) -> serde_json::Value {
        match (self.kind, value) {
            (_, Value::Text(text)) => text.as_str().into(),
            (Kind::Flags(names) | Kind::Duties(names), Value::Number(bits)) => {
                names.iter().filter(|(_, bit)| bits & bit != 0).map(|(name, _)| *name).collect()
            }
            (Kind::Code(names), &Value::Number(number)) => {
                let named = names.iter().find(|(_, code)| u64::from(*code) == number);
                named.map_or(number.into(), |(name, _)| (*name).into())
            }
            (_, &Value::Number(number)) => number.into(),
        }
    }

    pub fn show(&self, value: &Value) -> String {
        match self.to_json(value) {
            serde_json::Value::String(text) => text,
            serde_json::Value::Array(names) if names.is_empty() => "none".to_owned(),
            serde_json::Value::Array(names) => {
                Vec::from_iter(names.iter().filter_map(|name| name.as_str())).join(" | ")
            }
            number => number.to_string(),
        }
    }
}
