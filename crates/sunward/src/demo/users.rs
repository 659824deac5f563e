//! The demo's daytime demand: short development jobs that fill each region during its office hours.

use chrono::{NaiveTime, Timelike};
use sunward_client::Client;
use sunward_domain::demand::DemandClock;
use sunward_domain::topology::Region;
use sunward_domain::{Class, Command, GpuRequest, Gpus, JobSpec, Timestamp};

use super::now;

const OFFICE_HOURS: std::ops::Range<u32> = 9..17;
const HISTORY_HOURS: i64 = 14 * 24;
const GPUS: u64 = 8;
/// The fraction of a demo hour for which each job runs, so that it ends before the next one
/// arrives.
const SHARE_OF_HOUR: f64 = 0.9;

/// The simulated users of every region.
pub(super) struct Users<'a> {
    pub clock: DemandClock,
    pub regions: &'a [Region],
}

impl Users<'_> {
    pub fn local_time(&self, region: &Region, time: Timestamp) -> NaiveTime {
        self.clock.calendar(time).utc().with_timezone(&region.timezone).time()
    }

    fn are_at_work(&self, region: &Region, hour: i64) -> bool {
        OFFICE_HOURS.contains(&self.local_time(region, self.clock.start_of(hour)).hour())
    }

    /// Returns the hours until the region's office hours begin. A morning less than four hours away
    /// is skipped, because a job would barely have started by then.
    pub fn hours_until_morning(&self, region: &Region) -> u32 {
        let hours = (OFFICE_HOURS.start + 24 - self.local_time(region, now()).hour()) % 24;
        if hours < 4 { hours + 24 } else { hours }
    }

    /// Returns a jobs file with these users' jobs in the two weeks before `now`.
    pub fn history(&self, now: Timestamp) -> String {
        let seconds = (self.clock.hour * SHARE_OF_HOUR).to_std().as_secs_f64();
        let mut file = "id,submit,region,team,class,nodes,gpus_per_node,runtime_s,time_limit_s,deadline,residency,checkpoint_gb,data_gb\n".to_owned();
        for hour in self.clock.hour_at(now) - HISTORY_HOURS..=self.clock.hour_at(now) {
            for Region { name, .. } in self.regions.iter().filter(|region| self.are_at_work(region, hour)) {
                file += &format!(
                    "{name}{hour},{},{name},research,development,1,{GPUS},{seconds},60,,,0,0\n",
                    self.clock.start_of(hour)
                );
            }
        }
        file
    }

    /// Submits a job in each office hour of each region, forever. `clients` must be in the same
    /// order as the regions.
    pub async fn work(&self, clients: &[Client]) -> anyhow::Result<std::convert::Infallible> {
        let job = JobSpec {
            name: Some("notebook".into()),
            command: Command(vec![
                "sleep".into(),
                (self.clock.hour * SHARE_OF_HOUR).to_std().as_secs_f64().to_string(),
            ]),
            gpus: GpuRequest { amount: Gpus::whole(GPUS), models: None },
            class: Class::Development,
            time: Some(self.clock.hour),
            ..JobSpec::default()
        };
        loop {
            let hour = self.clock.hour_at(now()) + 1;
            tokio::time::sleep((self.clock.start_of(hour) + self.clock.hour * 0.02 - now()).to_std()).await;
            for (_, client) in
                self.regions.iter().zip(clients).filter(|(region, _)| self.are_at_work(region, hour))
            {
                client.submit(job.clone(), None).await?;
            }
        }
    }
}
