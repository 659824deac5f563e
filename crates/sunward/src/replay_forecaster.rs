//! The forecaster that `simulate` and `reserve` give to a replay. The simulator's crate does not depend on the
//! forecaster's.

use std::collections::BTreeMap;

use sunward_domain::topology::Region;
use sunward_forecast::{Calendar, Device, Forecaster};
use sunward_simulator::Scenario;

/// The production forecaster, one for each of the scenario's regions.
pub fn learned_forecaster(scenario: &Scenario, seed: u64) -> sunward_simulator::Forecaster {
    let forecaster = |region: &Region| {
        (region.name.clone(), Forecaster::new(Calendar::of(region), Device::CPU, seed, None))
    };
    let mut forecasters: BTreeMap<_, _> = scenario.topology.regions.iter().map(forecaster).collect();
    Box::new(move |region, request| {
        forecasters.get_mut(region).map(|forecaster| forecaster.forecast(request))
    })
}
