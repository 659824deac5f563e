//! The garbage collector of each region's store. This module carries out the collectors' tasks.

use std::collections::BTreeMap;

use sunward_domain::{Duration, RegionName};
use sunward_protocol::agent::Address;
use sunward_scheduler::gc::{self, Collector, ManifestRead, Task};
use sunward_scheduler::region::Record;
use sunward_scheduler::{Input, Machine};

use super::events::{Event, EventQueue, GcStep};
use super::network::Network;
use super::stores::Stores;

/// The time from the end of marking until the sweep lists the store. Jobs can save and commit in between.
const SWEEP_DELAY: Duration = Duration::seconds(10);

#[derive(Default)]
pub(super) struct Collectors(BTreeMap<RegionName, Collector>);

impl Collectors {
    /// Whether the region runs a collector.
    pub fn has(&self, region: &RegionName) -> bool {
        self.0.contains_key(region)
    }

    pub fn insert(&mut self, region: RegionName, collector: Collector) {
        self.0.insert(region, collector);
    }

    /// Gives a region's collector an input, and schedules the step that follows from it. `skew` is how far the
    /// region's clock is ahead of true time. Returns the records to store.
    pub fn feed(
        &mut self,
        region: &RegionName,
        skew: Duration,
        input: Input<gc::Event>,
        stores: &mut Stores,
        network: &mut Network,
        events: &mut EventQueue,
    ) -> Vec<Record> {
        let mut records = Vec::new();
        let Some(collector) = self.0.get_mut(region) else { return records };
        let now = events.now() + skew;
        let mut effects = collector.handle(now, input);
        while let Some(task) = effects.tasks.pop() {
            records.append(&mut effects.records);
            match task {
                Task::ReadManifest(team, files) => {
                    // A simulated file set is a single chunk.
                    let read = if stores.access(region, &team, files) {
                        ManifestRead::Chunks(vec![files.root])
                    } else {
                        ManifestRead::Missing
                    };
                    effects = collector.handle(now, Input::Event(gc::Event::Manifest(read)));
                }
                Task::ListKept(callee, request) => {
                    let delay = network
                        .draw_delay(&Address::Region(region.clone()), &Address::Region(callee.clone()));
                    events
                        .schedule_in(delay, Event::Gc(region.clone(), GcStep::Call(callee, request).into()));
                }
                Task::Condemn(released) => {
                    stores.condemn(region, &released);
                    effects = collector.handle(now, Input::Event(gc::Event::Condemned));
                }
                Task::Delete(released, marks) => events.schedule_in(
                    SWEEP_DELAY,
                    Event::Gc(region.clone(), GcStep::Delete(released, marks).into()),
                ),
                Task::Sweep(marks) => {
                    events.schedule_in(SWEEP_DELAY, Event::Gc(region.clone(), GcStep::Sweep(marks).into()))
                }
            }
        }
        if let Some(next_round) = effects.wake_at {
            events.schedule(next_round - skew, Event::Gc(region.clone(), GcStep::Tick.into()));
        }
        records.extend(effects.records);
        records
    }
}
