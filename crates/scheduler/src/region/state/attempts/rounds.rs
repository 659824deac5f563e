//! Orders snapshots of the saves that a job writes without telling Sunward. A *snapshot* is a local copy of
//! one rank's files, and a *round* is one snapshot on every rank.
//!
//! A rank discards its snapshot if its files changed between its report and the end of the snapshot. The
//! region gives the order after every report and before every snapshot, so the parts of a round show the gang
//! at one moment.

use sunward_domain::{Duration, Timestamp};
use sunward_protocol::agent::{Round, Settled};

use super::gang::Gang;

#[derive(Default)]
pub struct Rounds {
    latest: Option<Round>,
    signal: StopSignal,
}

/// The state of the stop signal, which waits so that the job's latest save can be taken first.
#[derive(Default, Clone, Copy, PartialEq)]
enum StopSignal {
    #[default]
    NotWanted,
    /// The signal waits until a round numbered higher than `serial` has been taken, or until `until` at the
    /// latest.
    Delayed {
        until: Timestamp,
        serial: u32,
    },
    Sent,
}

impl Rounds {
    pub fn latest(&self) -> Option<Round> {
        self.latest.clone()
    }

    /// The latest time at which the stop signal will be sent, or `None` if it is not being delayed.
    pub fn delays_signal_until(&self) -> Option<Timestamp> {
        if let StopSignal::Delayed { until, .. } = self.signal { Some(until) } else { None }
    }

    /// Begins a round if every rank's files have settled at a save that has no intact snapshot yet.
    pub(super) fn advance(&mut self, gang: Gang) {
        let Some(settled) = gang.settled().filter(|settled| gang.is_worth_a_commit(settled)) else { return };
        let is_running = gang.all(|status| status.exit.is_none() && status.asked == 0);
        if !is_running || self.signal == StopSignal::Sent || !self.is_over(gang) {
            return;
        }
        let has_failed =
            self.latest.as_ref().is_some_and(|round| !gang.all(|status| status.whole >= round.serial));
        if (has_failed || !self.has_ordered(&settled)) && !gang.is_one_rank_ahead(&settled) {
            let versions = settled.iter().map(|rank| rank.version).collect();
            self.latest = Some(Round { serial: gang.last_serial() + 1, versions });
        }
    }

    /// Delays the stop signal while there is a save to take, for at most `longest`.
    pub(super) fn prepare_signal(&mut self, gang: Gang, now: Timestamp, longest: Duration) {
        let latest = self.latest.as_ref().map_or(0, |round| round.serial);
        if self.signal == StopSignal::NotWanted {
            self.signal = StopSignal::Delayed { until: now + longest, serial: latest };
        }
        let StopSignal::Delayed { until, serial } = self.signal else { return };
        let can_take =
            gang.has_all_reports() && gang.all(|status| status.exit.is_none() && status.saves.is_some());
        let has_taken = latest > serial && gang.all(|status| status.whole >= latest);
        let has_nothing_to_take = gang.settled().is_some_and(|settled| {
            !gang.is_worth_a_commit(&settled) || (self.has_ordered(&settled) && self.is_over(gang))
        });
        if now >= until || !can_take || has_taken || has_nothing_to_take {
            self.signal = StopSignal::Sent;
        }
    }

    fn has_ordered(&self, settled: &[Settled]) -> bool {
        let versions = settled.iter().map(|rank| &rank.version);
        self.latest.as_ref().is_some_and(|round| round.versions.iter().eq(versions))
    }

    /// Whether every rank has taken its part of the latest round, or has failed to.
    fn is_over(&self, gang: Gang) -> bool {
        self.latest.as_ref().is_none_or(|round| gang.all(|status| status.taken >= round.serial))
    }
}
