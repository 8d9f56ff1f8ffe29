//! The provider, through the core's objects.

mod atomics;
mod crowds;
mod faults;
mod offers;
mod paths;
mod regions;
mod report_e;
mod stale_pages;
mod strangers;
#[path = "../support/mod.rs"]
mod support;

use fabric_core::*;
use prov_gni_sim::ugni::{FaultPlan, Resource};
use prov_gni_sim::{CachePolicy, Config, GniSim, Knob};
use support::pages::Pages;
use support::process::{Helper, listen, role, say};
use support::side::*;
