//! Transfers that are only [tolerated](crate::tolerance). The first changes the endpoint's rules, so that the
//! next costs what a valid one does.

use super::rules::{Kind, Rule, Rules};
use super::{Endpoint, confirm};
use crate::{Caps, ErrorKind, Fault, Info, OpFlags, Result, tolerance};

/// What a program has been seen to do on an endpoint.
#[derive(Default)]
pub(super) struct Habits {
    /// What it uses without having asked.
    pub(super) caps: Caps,
    /// The flags that it passes to no purpose, by kind of transfer.
    pub(super) ignored: [OpFlags; Kind::COUNT],
}

impl Kind {
    pub(super) fn call(self) -> &'static str {
        ["fi_send", "fi_tsend", "fi_recv", "fi_trecv", "fi_read", "fi_write", "fi_atomic", "fi_fetch_atomic"]
            [self as usize]
    }

    pub(super) fn is_receive(self) -> bool {
        matches!(self, Self::Receive | Self::TaggedReceive)
    }

    /// The flags that cannot be ignored.
    fn essential(self) -> OpFlags {
        match self {
            Self::Receive => {
                OpFlags::AUTH_KEY | OpFlags::PEEK | OpFlags::CLAIM | OpFlags::DISCARD | OpFlags::MULTI_RECV
            }
            Self::TaggedReceive => OpFlags::AUTH_KEY,
            Self::Read => OpFlags::FENCE,
            _ => OpFlags::FENCE | OpFlags::REMOTE_CQ_DATA,
        }
    }

    /// The capabilities that these flags need.
    fn needs(self, flags: OpFlags) -> Caps {
        let mut caps = Caps::empty();
        caps.set(Caps::FENCE, flags.contains(OpFlags::FENCE) && !self.is_receive());
        caps.set(Caps::MULTI_RECV, flags.contains(OpFlags::MULTI_RECV) && self == Self::Receive);
        caps
    }
}

impl Endpoint {
    /// The rules for a transfer with these `flags`, which lose those that are ignored.
    #[inline(always)]
    pub(super) fn rules_for(&self, kind: Kind, flags: &mut OpFlags) -> Result<&Rules> {
        let mut rules = self.rules(kind)?;
        if !(rules[kind].flags.contains(*flags) & rules[kind].missing.is_empty()) {
            *flags = self.tolerate_with_room(kind, &rules[kind], *flags)?;
            rules = self.rules(kind)?;
        }
        let rule = &rules[kind];
        *flags = rule.pass(*flags) | (*flags - rule.flags);
        Ok(rules)
    }

    #[cold]
    fn tolerate_with_room(&self, kind: Kind, rule: &Rule, flags: OpFlags) -> Result<OpFlags> {
        tolerance::with_room(|| self.tolerate(kind, rule, flags))
    }

    /// Changes the rules so that they allow as much of the transfer as can work, and gives its flags.
    fn tolerate(&self, kind: Kind, rule: &Rule, mut flags: OpFlags) -> Result<OpFlags> {
        if !tolerance::is_granted() || rule.elsewhere.is_some() {
            return Ok(flags);
        }
        // No region is persistent, so there is no later moment.
        if !kind.is_receive() && flags.contains(OpFlags::COMMIT_COMPLETE) {
            let fault = Fault::flags(ErrorKind::BadFlags, "flag", OpFlags::COMMIT_COMPLETE, "needs persistent memory");
            tolerance::excuse(kind.call(), fault, "it stands for FI_DELIVERY_COMPLETE");
            flags = (flags - OpFlags::COMMIT_COMPLETE) | OpFlags::DELIVERY_COMPLETE;
        }
        let stray = flags - rule.flags;
        let (missing, ignored) = (rule.missing | kind.needs(stray), stray - kind.essential());
        let gains = !missing.is_empty() && self.could_have(kind.call(), missing);
        if gains || !ignored.is_empty() {
            tolerance::excuse(kind.call(), Fault::stray_flags("flag", ignored, OpFlags::empty()), "it is ignored");
            let mut setup = self.0.setup.lock();
            setup.habits.caps |= if gains { missing } else { Caps::empty() };
            setup.habits.ignored[kind as usize] |= ignored;
            let bindings = self.bindings(&setup.bound);
            self.set_rules(&mut setup, &bindings);
        }
        Ok(flags)
    }

    /// Whether the lack of these capabilities is tolerated, which it is if the provider has them.
    pub(super) fn could_have(&self, call: &str, caps: Caps) -> bool {
        let wider = Info { caps: self.0.info.caps | caps, ..self.0.info.clone() };
        tolerance::is_granted()
            && confirm(self.domain(), &wider).is_ok()
            && tolerance::excuse(call, Rule::lacks_capability(caps), "the endpoint gains it").is_none()
    }
}
