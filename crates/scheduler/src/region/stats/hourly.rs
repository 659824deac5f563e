//! A sum of runs, as the GPUs that are in use in each coming hour.

use sunward_domain::demand::HORIZON;

/// The load is kept as its change from each hour to the next, so that adding a run takes the same time however
/// long the run is.
#[derive(Clone)]
pub struct HourlyLoad([f64; HORIZON + 2]);

impl Default for HourlyLoad {
    fn default() -> Self {
        Self([0.0; _])
    }
}

impl HourlyLoad {
    /// Adds a run of `hours` that starts `from` hours ahead, or now if that is past.
    pub fn add(&mut self, gpus: f64, from: f64, hours: f64) {
        self.step(from.max(0.0), gpus);
        self.step(from.max(0.0) + hours, -gpus);
    }

    fn step(&mut self, at: f64, gpus: f64) {
        let at = at.min(HORIZON as f64);
        self.0[at as usize] += gpus * (1.0 - at.fract());
        self.0[at as usize + 1] += gpus * at.fract();
    }

    /// The mean number of GPUs in use, for each hour of the horizon.
    pub fn hours(&self) -> impl Iterator<Item = f64> {
        self.0[..HORIZON].iter().scan(0.0, |gpus, change| {
            *gpus += change;
            Some(gpus.max(0.0))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_counts_in_each_hour_by_the_part_that_it_covers() {
        let mut load = HourlyLoad::default();
        load.add(8.0, 0.5, 2.25);
        load.add(1.0, -3.0, 1000.0);

        assert_eq!(load.hours().take(4).collect::<Vec<_>>(), [5.0, 9.0, 7.0, 1.0]);
    }
}
