//! How a region's nodes run jobs: Unix accounts, container engines, variables, mounts and secrets.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Cluster, Region, Topology};
use crate::validation::{Invalid, check_variable, ensure};
use crate::{Command, Duration, Owner, RegionName, SecretName, TeamName};

keywords!(Engine, "a container engine", {
    /// Docker if the node has it, and otherwise Podman.
    Auto => "auto",
    Docker => "docker",
    Podman => "podman",
    None => "none",
});

keywords!(Cloud, "a cloud", {
    Aws => "aws",
    Gcp => "gcp",
    Azure => "azure",
});

/// A folder on a cluster's nodes that jobs may mount.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    pub path: PathBuf,
    #[serde(default)]
    pub writable: bool,
}

/// The Unix accounts that jobs run as. Each key is `TEAM.USER`, `TEAM` or `*`, and the most specific one
/// applies. In an account name, `{user}` and `{team}` are replaced with the job's user and team.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Accounts(BTreeMap<String, String>);

impl Accounts {
    /// The name of the account for an owner's jobs, and whether the operator wrote it without placeholders.
    pub fn of(&self, Owner { team, user }: &Owner) -> Option<(String, bool)> {
        let written = [format!("{team}.{user}"), team.to_string(), "*".into()]
            .iter()
            .find_map(|key| self.0.get(key))?;
        let name = written.replace("{user}", user.as_str()).replace("{team}", team.as_str());
        let is_literal = name == *written;
        Some((name, is_literal))
    }

    /// Whether every job runs as a real account.
    pub fn covers_everyone(&self) -> bool {
        self.0.contains_key("*")
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The `TEAM` and `TEAM.USER` keys of the table.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str).filter(|key| *key != "*")
    }

    pub(super) fn check(&self, field: &str) -> Result<(), Invalid> {
        let is_name = |text: &str| text.parse::<TeamName>().is_ok_and(|name| name.as_str() == text);
        let is_key = |key: &String| key == "*" || key.splitn(2, '.').all(is_name);
        ensure(
            self.0.keys().all(is_key),
            field,
            r#"must have keys of the form "team.user", "team" or "*", in lower case"#,
        )
    }
}

/// A secret that jobs may receive in an environment variable. The topology holds only its name. Its value is
/// a file in each region that has the secret.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Secret {
    pub name: SecretName,
    /// The teams whose jobs may use the secret.
    pub teams: Vec<TeamName>,
    /// The regions that have the secret. Default: all regions.
    pub regions: Option<Vec<RegionName>>,
}

impl Secret {
    pub fn is_in(&self, region: &RegionName) -> bool {
        self.regions.as_ref().is_none_or(|regions| regions.contains(region))
    }

    pub(super) fn check(&self, topology: &Topology) -> Result<(), Invalid> {
        let field = |name: &str| format!("secret {}: {name}", self.name);
        ensure(!self.teams.is_empty(), &field("teams"), "must name at least one team")?;
        self.regions
            .iter()
            .flatten()
            .try_for_each(|region| topology.check_region_name(region, &field("regions")))
    }
}

impl Region {
    pub(super) fn check_hosting(&self) -> Result<(), Invalid> {
        let field = |name: &str| format!("region {}: {name}", self.name);
        let is_bucket = |url: &String| {
            let place = ["s3://", "gs://", "az://"].iter().find_map(|scheme| url.strip_prefix(scheme));
            place.is_some_and(|place| {
                place.starts_with(|c: char| c.is_ascii_alphanumeric()) && !place.contains(['@', '?'])
            })
        };
        ensure(
            self.store.as_ref().is_none_or(|place| is_bucket(place) || place.starts_with('/')),
            &field("store"),
            "must be s3://BUCKET/PATH, gs://BUCKET/PATH or az://CONTAINER/PATH, with no login, or an absolute path",
        )?;
        self.accounts.check(&field("accounts"))?;
        let mut names = BTreeSet::new();
        for name in self.clusters.iter().flat_map(|cluster| cluster.node_names.iter().flatten()) {
            ensure(names.insert(name), &field("node_names"), format!("has {name} twice; rename one"))?;
        }
        self.clusters.iter().try_for_each(|cluster| {
            self.check_direct(cluster.direct_store, &format!("cluster {}: direct_store", cluster.name))?;
            cluster.check_hosting(self)
        })
    }

    pub(super) fn check_direct(&self, is_direct: bool, field: &str) -> Result<(), Invalid> {
        let problem =
            format!("needs a bucket or a shared folder; give region {} a `store`, or remove it", self.name);
        ensure(!is_direct || self.store.is_some(), field, problem)
    }
}

impl Cluster {
    fn check_hosting(&self, region: &Region) -> Result<(), Invalid> {
        let field = |name: &str| format!("cluster {}: {name}", self.name);
        let is_rented = self.purchase.is_rented();
        if let Some(provider) = &self.provider {
            ensure(
                is_rented,
                &field("provider"),
                "applies only if `purchase` is spot or on-demand; the price may be 0",
            )?;
            provider.check(&field("provider"))?;
        }
        if let Some(names) = &self.node_names {
            ensure(
                !is_rented,
                &field("node_names"),
                "does not apply to a rented cluster, whose nodes are numbered; remove it",
            )?;
            let problem =
                format!("has {} names, and `nodes` is {}; make them agree", names.len(), self.nodes);
            ensure(names.len() == self.nodes as usize, &field("node_names"), problem)?;
            for name in names {
                let stem = name.stem_and_number().map_or(name.as_str(), |(stem, _)| stem);
                let clashes = |other: &Self| {
                    other.name.as_str() == name.as_str()
                        || (other.name.as_str() == stem && other.name != self.name)
                };
                let problem = format!(
                    "has {name}, which could be confused with a site, a cluster or another cluster's node; rename it"
                );
                let is_a_site = [region.name.as_str(), "hub", "global"].contains(&name.as_str());
                ensure(!is_a_site && !region.clusters.iter().any(clashes), &field("node_names"), problem)?;
            }
        }
        self.env.iter().try_for_each(|(name, value)| check_variable(&field("env"), name, value))?;
        let env_bytes: usize = self.env.iter().map(|(name, value)| name.len() + value.len()).sum();
        ensure(env_bytes <= 32 << 10, &field("env"), "may take at most 32 KiB")?;
        let is_blank = |command: &Command| {
            command.0.is_empty() || command.shell_script().is_some_and(|script| script.trim().is_empty())
        };
        ensure(
            !self.health_check.as_ref().is_some_and(is_blank),
            &field("health_check"),
            "is empty; give a command",
        )?;
        ensure(
            self.health_check_every
                .is_none_or(|every| self.health_check.is_some() && every >= Duration::seconds(1)),
            &field("health_check_every"),
            "needs a `health_check`, and must be at least 1s",
        )?;
        if let Some(xid) = self.xids.ignore.iter().find(|xid| self.xids.quarantine.contains(xid)) {
            let problem = format!("has {xid} in both `ignore` and `quarantine`; keep one");
            return Err(Invalid { field: field("xids"), problem });
        }
        self.mounts.iter().try_for_each(|(name, Mount { path, .. })| {
            let is_valid_path = path.is_absolute() && !path.to_string_lossy().contains(':');
            ensure(is_valid_path, &field(&format!("mounts.{name}")), "needs an absolute path with no colon")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_account_applies() {
        let accounts: Accounts =
            serde_json::from_str(r#"{"a.b": "one", "a": "svc-{team}", "*": "{user}"}"#).unwrap();
        let of = |team: &str, user: &str| {
            accounts.of(&Owner { team: team.parse().unwrap(), user: user.parse().unwrap() }).unwrap()
        };

        assert_eq!(
            [of("a", "b"), of("a", "c"), of("d", "b")],
            [("one".into(), true), ("svc-a".into(), false), ("b".into(), false)]
        );
    }
}
