//! The provider that runs commands which the operator supplies.

use std::path::PathBuf;
use std::time::Duration;

use sunward_domain::reason::Refusal;
use sunward_domain::{Command, NodeName, topology};
use sunward_protocol::agent::Market;

use super::error::ProviderError;
use super::parse_leased_node;
use crate::command::{self, Failure};
use crate::lease_keys::LeaseLogins;

const BOOT_SCRIPT: &str = include_str!("boot.sh");
const COMMAND_TIMEOUT: Duration = Duration::from_secs(300);
/// The exit codes with which `create` says why it made no node: `EX_TEMPFAIL` and `EX_NOPERM` of sysexits.h.
const EXIT_SOLD_OUT: i32 = 75;
const EXIT_QUOTA: i32 = 77;

pub(crate) struct Scripts {
    pub spec: topology::Scripts,
    pub cluster: topology::Cluster,
    pub logins: LeaseLogins,
    pub folder: PathBuf,
}

impl Scripts {
    pub async fn create(&self, node: &NodeName) -> Result<(), ProviderError> {
        let login = self.logins.of(node).to_json();
        self.run(
            &self.spec.create,
            Some(node),
            &BOOT_SCRIPT.replace("@NODE@", node.as_str()).replace("@LOGIN@", &login),
        )
        .await
        .map(drop)
    }

    pub async fn delete(&self, node: &NodeName) -> Result<(), ProviderError> {
        self.run(&self.spec.delete, Some(node), "").await.map(drop)
    }

    pub async fn list(&self) -> Result<Vec<NodeName>, ProviderError> {
        let names = self.run(&self.spec.list, None, "").await?;
        names.split_whitespace().map(|name| Ok(parse_leased_node(&self.cluster, name)?)).collect()
    }

    /// The present price of a GPU-hour, or `None` if there is no command for it.
    pub async fn price(&self) -> Result<Option<f64>, ProviderError> {
        let Some(command) = &self.spec.price else { return Ok(None) };
        let output = self.run(command, None, "").await?;
        let gpus = f64::from(self.cluster.gpus_per_node.max(1));
        let is_free = self.cluster.usd_per_gpu_hour == Some(0.0);
        Ok(Some(parse_price(&output, gpus, is_free)?))
    }

    async fn run(
        &self,
        argv: &Command,
        node: Option<&NodeName>,
        input: &str,
    ) -> Result<String, ProviderError> {
        let cluster = &self.cluster;
        let variables = [
            ("SUNWARD_FLEET", Some(self.logins.fleet().to_owned())),
            ("SUNWARD_CLUSTER", Some(cluster.name.to_string())),
            ("SUNWARD_PURCHASE", Some(cluster.purchase.to_string())),
            ("SUNWARD_NODE", node.map(NodeName::to_string)),
            ("SUNWARD_GPUS", Some(cluster.gpus_per_node.to_string())),
            ("SUNWARD_CPUS", cluster.cpus_per_node.map(|cpus| cpus.milli().div_ceil(1000).to_string())),
            (
                "SUNWARD_MEMORY_MIB",
                cluster.memory_per_node.map(|memory| memory.0.div_ceil(1 << 20).to_string()),
            ),
        ];
        let mut command = command::of(argv);
        command
            .current_dir(&self.folder)
            .envs(&self.spec.env)
            .envs(variables.into_iter().filter_map(|(name, value)| Some((name, value?))));
        command::run(command, input, COMMAND_TIMEOUT).await.map_err(
            |Failure { how, error_output, code, .. }| {
                // The login is masked, because a tool's error may quote the boot script that it was given.
                let login = self.logins.of(node.unwrap_or(&cluster.name.node(0)));
                let creds = login.nats.creds.iter().flat_map(|creds| creds.lines());
                let secrets = creds.chain(login.lease_key.as_deref()).chain([login.nats.password.as_str()]);
                let error_output = secrets
                    .filter(|secret| secret.len() > 8)
                    .fold(error_output, |error_output, secret| error_output.replace(secret, "***"));
                let kind = match code {
                    Some(EXIT_SOLD_OUT) if *argv == self.spec.create => Refusal::SoldOut,
                    Some(EXIT_QUOTA) if *argv == self.spec.create => Refusal::Quota,
                    _ => Refusal::Fault,
                };
                let last_line = error_output.trim().lines().last().unwrap_or_default();
                ProviderError { kind, message: format!("{how}: {last_line:.500}") }
            },
        )
    }
}

/// The price of a GPU-hour, from the price of a node with this many GPUs. Only a cluster that `is_free` may cost 0,
/// because a script whose lookup has failed may print that, which would switch off every cap.
fn parse_price(output: &str, gpus: f64, is_free: bool) -> Result<f64, String> {
    let usd_per_gpu = output.trim().parse::<f64>().ok().map(|usd_per_node| usd_per_node / gpus);
    usd_per_gpu.filter(|usd| Market::PRICES.contains(usd) && (*usd > 0.0 || is_free)).ok_or_else(|| {
        format!("its command printed `{:.80}`, which is not a price such as 12.50", output.trim())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quote_is_a_positive_number_unless_the_cluster_is_free() {
        assert_eq!(parse_price("12.0\n", 8.0, false), Ok(1.5));
        assert_eq!(parse_price("0", 8.0, true), Ok(0.0));
        for output in ["0.00", "-1", "NaN", "inf", "None", ""] {
            assert!(parse_price(output, 8.0, false).is_err(), "{output}");
        }
    }
}
