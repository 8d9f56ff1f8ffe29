//! rfabric's `gni-sim` provider: a simulated Cray Aries network between the processes of one host.

pub mod ugni;
