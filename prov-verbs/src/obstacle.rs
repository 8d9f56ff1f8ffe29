//! Refusing a suspension for an endpoint whose address is a queue pair's number.
//!
//! No device gives a number back. Only the command that checkpoints a whole job can tell peers the new one.

use std::sync::Arc;

use fabric_core::suspension::{self, Member, Stage, Status, job};
use fabric_core::{ErrorKind, Fault, Result};

use crate::name::PairName;

/// While it lives, a suspension fails before it has disturbed anything.
pub(crate) struct Obstacle {
    name: PairName,
    /// Whether it gives way to a checkpoint of the whole job.
    can_renumber: bool,
}

impl Obstacle {
    pub fn raise(name: PairName, can_renumber: bool) -> Result<Arc<Self>> {
        let obstacle = Arc::new(Self { name, can_renumber });
        suspension::enrol(&suspension::admit()?, Stage::Obstacle, Arc::<Self>::downgrade(&obstacle));
        Ok(obstacle)
    }

    fn is_in_the_way(&self) -> bool {
        !(self.can_renumber && job::is_pausing())
    }
}

impl Member for Obstacle {
    fn suspend(&self) -> Result<Option<String>> {
        if !self.is_in_the_way() {
            return Ok(None);
        }
        let reason = format!("the verbs endpoint at {} cannot be suspended", self.name);
        let fault = Fault::new(ErrorKind::Unsupported, reason).cause("a queue pair's number cannot be had again");
        let remedy = if self.can_renumber { "use rfabric checkpoint" } else { "close it first" };
        Err(fault.remedy(format!("{remedy}, or give the port an IP address and ask for FI_SOCKADDR")).into())
    }

    fn resume(&self) -> Result<()> {
        Ok(())
    }

    fn describe(&self, status: &mut Status) {
        if self.is_in_the_way() {
            status.blockers.push(format!("the verbs endpoint at {}, which cannot be suspended", self.name));
        }
    }
}
