//! Where each region keeps a second copy of its data.

use super::{Region, Topology};
use crate::{Duration, RegionName};

/// The number of regions that keep a copy. With two, the loss of one does not stop the copying.
const KEEPERS: usize = 2;

impl Topology {
    /// The regions that keep a copy of the state database of `region`, nearest first. If the nearest are
    /// outside one of its jurisdictions, the nearest within that jurisdiction is added.
    pub fn keepers_of(&self, region: &Region) -> Vec<&RegionName> {
        // Among equals, the regions that follow this one come first, which spreads the copies over the fleet.
        let is_other = |other: &&Region| other.name != region.name;
        let following = self.regions.iter().cycle().skip_while(is_other).skip(1);
        let mut others: Vec<_> = following.take_while(is_other).map(|other| &other.name).collect();
        others.sort_by_key(|other| {
            self.link(&region.name, other).and_then(|link| link.latency).unwrap_or(Duration::LONGEST)
        });
        let nearest_within =
            |residency: &String| others.iter().position(|other| self.may_send(Some(residency), other));
        let needed: Vec<_> = region.jurisdictions.iter().filter_map(nearest_within).collect();
        let is_keeper = |rank: &usize| *rank < KEEPERS || needed.contains(rank);
        (0..others.len()).filter(is_keeper).map(|rank| others[rank]).collect()
    }

    /// The jurisdictions that contain both the region `to` and the hub, through which data reaches it.
    pub fn jurisdictions_of_route(&self, to: &RegionName) -> Vec<String> {
        let of_region = self.region(to).into_iter().flat_map(|region| &region.jurisdictions);
        of_region.filter(|name| lists(&self.hub.jurisdictions, name)).cloned().collect()
    }

    /// Whether the data of a job with this residency may be sent to the region `to`.
    pub fn may_send(&self, residency: Option<&String>, to: &RegionName) -> bool {
        residency.is_none_or(|residency| lists(&self.jurisdictions_of_route(to), residency))
    }

    /// The jurisdictions of `region` whose jobs get no second copy, because no keeper may lawfully receive them.
    pub fn jurisdictions_without_keeper<'a>(&self, region: &'a Region) -> Vec<&'a String> {
        let keepers = self.keepers_of(region);
        let has_none =
            |residency: &&String| !keepers.iter().any(|keeper| self.may_send(Some(residency), keeper));
        region.jurisdictions.iter().filter(has_none).collect()
    }

    /// What the loss of the region's machine would destroy for want of a second copy, and how to prevent it.
    /// `None` if every job has a place for a copy.
    pub fn gap_in_second_copy(&self, region: &Region) -> Option<(String, &'static str)> {
        let name = &region.name;
        let loss = match (&region.standby, &region.store) {
            (Some(_), _) => return None,
            (None, Some(_)) => "return them to the last backup",
            (None, None) => "lose them",
        };
        let outside: Vec<_> = self.jurisdictions_without_keeper(region).into_iter().cloned().collect();
        let (jobs, fix) = match outside.is_empty() {
            _ if self.regions.len() == 1 => {
                ("its jobs".into(), "add a region, or give this one a `store` and a `standby`")
            }
            false => (
                format!("its jobs with the residency {}", outside.join(" or ")),
                "list that jurisdiction for the hub and another region, or give this region a `store` and a `standby`",
            ),
            true => return None,
        };
        Some((
            format!("{name} has no place for a second copy of {jobs}, so the loss of its disk would {loss}"),
            fix,
        ))
    }
}

fn lists(jurisdictions: &[String], name: &str) -> bool {
    jurisdictions.iter().any(|listed| listed.eq_ignore_ascii_case(name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn fleet(hub: &[&str]) -> Topology {
        let region = |name: &str, jurisdictions: &[&str]| json!({"name": name, "timezone": "UTC", "jurisdictions": jurisdictions});
        let regions =
            [region("oslo", &["eu"]), region("lima", &[]), region("tokyo", &[]), region("rome", &["EU"])];
        serde_json::from_value(json!({"hub": {"jurisdictions": hub}, "region": regions})).unwrap()
    }

    fn keepers(topology: &Topology, index: usize) -> Vec<&str> {
        topology.keepers_of(&topology.regions[index]).into_iter().map(RegionName::as_str).collect()
    }

    #[test]
    fn a_region_has_two_keepers_and_one_more_if_its_jurisdiction_needs_it() {
        let topology = fleet(&["eu"]);

        assert_eq!(keepers(&topology, 0), ["lima", "tokyo", "rome"]);
        assert_eq!(keepers(&topology, 2), ["rome", "oslo"]);
        assert_eq!(topology.gap_in_second_copy(&topology.regions[0]), None);
    }

    #[test]
    fn a_hub_outside_the_jurisdiction_leaves_no_lawful_place() {
        let topology = fleet(&["us"]);

        assert_eq!(keepers(&topology, 0), ["lima", "tokyo"]);
        let (gap, _) = topology.gap_in_second_copy(&topology.regions[0]).unwrap();
        assert!(gap.contains("its jobs with the residency eu"), "{gap}");
    }
}
