//! Transfers that wait for a counter.

use super::Endpoint;
use super::rules::Kind;
use super::transfers::{Report, check_rma, check_special_receive};
use crate::provider::Trigger;
use crate::{Caps, Context, Counter, Error, ErrorKind, Fault, OpFlags, Result, Threshold, Transfer};

impl Endpoint {
    /// Starts a transfer once a counter's successes have reached `threshold`. Until then,
    /// [`cancel`](Self::cancel) can stop it.
    ///
    /// # Safety
    ///
    /// As for the call that would start the transfer now.
    pub unsafe fn trigger(&self, transfer: Transfer<'_>, threshold: Threshold<'_>) -> Result<()> {
        let trigger = self.domain().trigger(threshold, None);
        // SAFETY: the caller's promise is the one that is needed.
        let posted = trigger.and_then(|trigger| unsafe { self.put_off(transfer, trigger, Report::AsBound) });
        posted.map_err(self.0.node.in_call("fi_trigger"))
    }

    /// Starts a transfer once a counter's successes and failures have together reached `threshold`,
    /// unless [`Domain::cancel_work`](crate::Domain::cancel_work) is first given its `id`. Only
    /// `completion` counts it, and only a failure is reported, unless it has [`OpFlags::COMPLETION`].
    ///
    /// # Safety
    ///
    /// As for the call that would start the transfer now; and no other work gets `id` while it runs.
    pub unsafe fn defer(
        &self,
        transfer: Transfer<'_>,
        threshold: Threshold<'_>,
        completion: Option<&Counter>,
        id: Context,
    ) -> Result<()> {
        let trigger = self.domain().trigger(threshold, Some((id, completion)));
        // SAFETY: the caller's promise is the one that is needed.
        let posted = trigger.and_then(|trigger| unsafe { self.put_off(transfer, trigger, Report::OnRequest) });
        posted.map_err(self.0.node.in_call("fi_control"))
    }

    /// Fails unless the endpoint has [`Caps::TRIGGER`].
    pub fn check_can_trigger(&self) -> Result<()> {
        let fault = || {
            let fault = Fault::flags(
                ErrorKind::BadFlags,
                "flag",
                OpFlags::TRIGGER,
                "needs a capability that the endpoint lacks",
            );
            self.0.node.in_call("fi_trigger")(fault.remedy("add FI_TRIGGER to the caps in the hints").into())
        };
        if self.0.info.caps.contains(Caps::TRIGGER) || self.0.setup.lock().habits.caps.contains(Caps::TRIGGER) {
            return Ok(());
        }
        if !crate::tolerance::with_room(|| self.could_have("fi_trigger", Caps::TRIGGER)) {
            return Err(fault());
        }
        self.0.setup.lock().habits.caps |= Caps::TRIGGER;
        Ok(())
    }

    unsafe fn put_off(&self, mut transfer: Transfer<'_>, trigger: Trigger, report: Report) -> Result<()> {
        self.rules(Kind::Send)?;
        self.check_can_trigger()?;
        // The source is read only once the trigger is met, when an inject's would be gone.
        let unfit = OpFlags::INJECT | OpFlags::PEEK | OpFlags::CLAIM | OpFlags::DISCARD | OpFlags::MULTI_RECV;
        let fit = |flags: OpFlags| match flags & unfit {
            none if none.is_empty() => Ok(flags - OpFlags::TRIGGER),
            stray => Err(Error::from(Fault::flags(ErrorKind::BadFlags, "flag", stray, "does not go with FI_TRIGGER"))),
        };
        let reads = matches!(transfer, Transfer::Read(_));
        match &mut transfer {
            Transfer::Send(message) => {
                let (kind, mut flags) = (Kind::of_send(message.tag), fit(message.flags)?);
                let rule = &self.rules_for(kind, &mut flags)?[kind];
                message.flags = report.apply(flags, rule);
                rule.faults(&message.buffers, message.flags).into_result()?;
            }
            Transfer::Receive(receive) => {
                let (kind, mut flags) = (Kind::of_receive(receive.tag), fit(receive.flags)?);
                let rule = &self.rules_for(kind, &mut flags)?[kind];
                receive.flags = report.apply(flags, rule);
                check_special_receive(rule, receive)?;
            }
            Transfer::Read(rma) | Transfer::Write(rma) => {
                let (kind, mut flags) = (if reads { Kind::Read } else { Kind::Write }, fit(rma.flags)?);
                let rules = self.rules_for(kind, &mut flags)?;
                rma.flags = report.apply(flags, &rules[kind]);
                check_rma(rules, &rules[kind], rma)?;
            }
            Transfer::Atomic(atomic) => {
                atomic.flags = fit(atomic.flags)?;
                self.check_atomic(atomic, report)?;
            }
        }
        // SAFETY: the public callers pass their promise on.
        unsafe { self.0.inner.defer(&transfer, trigger) }
    }
}
