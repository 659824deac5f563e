//! Compares the files of secrets in each region's folders with the topology.

use std::collections::BTreeSet;

use sunward_runtime::AgentConfig;

use super::FleetSpec;

/// Describes each file that is no longer used, and each that only one of a region's two machines has.
pub(super) fn warnings(spec: &FleetSpec) -> Vec<String> {
    let folder = |site: &str| spec.site(site).join(AgentConfig::SECRETS);
    let files = |site: &str| -> BTreeSet<String> {
        let entries = std::fs::read_dir(folder(site)).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into()).collect()
    };
    let topology = &spec.topology.value;
    let mut warnings = Vec::new();
    for region in &topology.regions {
        let secrets = topology.secrets.iter().filter(|secret| secret.is_in(&region.name));
        let webhooks = spec.policy.value.webhooks.iter().map(|webhook| webhook.name.as_str());
        let used: BTreeSet<_> = secrets.map(|secret| secret.name.as_str()).chain(webhooks).collect();
        let standby = region.standby.as_ref().map(|_| region.standby_site());
        let sites: Vec<_> = std::iter::once(region.name.to_string()).chain(standby).collect();
        for site in &sites {
            for name in files(site) {
                let file = folder(site).join(&name);
                if !used.contains(name.as_str()) {
                    warnings.push(format!("{} has no secret {name}; delete {}", region.name, file.display()));
                } else if let Some(other) = sites.iter().find(|other| !folder(other).join(&name).exists()) {
                    warnings.push(format!(
                        "{other} lacks the secret {name}; copy {} to its folder, or delete it",
                        file.display()
                    ));
                }
            }
        }
    }
    warnings
}
