//! Refusing a suspension for an endpoint whose address is a queue pair's number.
//!
//! No device gives a number back. A new one could be told only to peers that have kept theirs, and
//! in a job that is suspended as a whole none has.

use std::sync::Arc;

use fabric_core::suspension::{self, Member, Stage, Status};
use fabric_core::{ErrorKind, Fault, Result};

use crate::name::PairName;

/// While it lives, a suspension fails before it has disturbed anything.
pub(crate) struct Obstacle(PairName);

impl Obstacle {
    pub fn raise(name: PairName) -> Result<Arc<Self>> {
        let obstacle = Arc::new(Self(name));
        suspension::enrol(&suspension::admit()?, Stage::Obstacle, Arc::<Self>::downgrade(&obstacle));
        Ok(obstacle)
    }
}

impl Member for Obstacle {
    fn suspend(&self) -> Result<Option<String>> {
        let reason = format!("the verbs endpoint at {} cannot be suspended", self.0);
        let fault = Fault::new(ErrorKind::Unsupported, reason).cause("a queue pair's number cannot be had again");
        Err(fault.remedy("close it first, or give the port an IP address and ask for FI_SOCKADDR").into())
    }

    fn resume(&self) -> Result<()> {
        Ok(())
    }

    fn describe(&self, status: &mut Status) {
        status.blockers.push(format!("the verbs endpoint at {}, which cannot be suspended", self.0));
    }
}
