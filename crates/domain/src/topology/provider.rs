//! Providers, which create and delete the nodes of a rented cluster.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Command;
use crate::validation::{Invalid, ensure};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum Provider {
    /// Each node is a process on the region's machine, with emulated GPUs.
    Local {
        /// A file that holds the number of nodes in stock, relative to the region's configuration folder. It
        /// lets you try a market that sells out. Default: no limit.
        stock: Option<PathBuf>,
    },
    /// Each node is a Kubernetes pod.
    Kubernetes(Kubernetes),
    /// Commands that the operator supplies create, delete and list the nodes.
    Command(Scripts),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Kubernetes {
    /// The container image of each node. It must have `sunward` on its path, and everything that the jobs
    /// need.
    pub image: String,
    /// The namespace to create pods in. Default: sunward.
    pub namespace: Option<String>,
    /// The API server's URL. Default: the Kubernetes cluster that the region runs in.
    pub server: Option<String>,
    /// A folder with the files `token` and `ca.crt`, relative to the region's configuration folder. Default:
    /// the pod's service account.
    pub credentials: Option<PathBuf>,
    /// The name of the Kubernetes resource for GPUs. Default: nvidia.com/gpu.
    pub gpu_resource: Option<String>,
    /// Labels for each pod, besides Sunward's own.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// Annotations for each pod. They add to the two that keep autoscalers from evicting it, or override them.
    #[serde(default)]
    pub annotations: BTreeMap<String, String>,
    /// Fields to merge into the pod's `spec`.
    #[serde(default)]
    pub pod: Map<String, Value>,
    /// Fields to merge into the pod's container.
    #[serde(default)]
    pub container: Map<String, Value>,
}

/// The commands that manage a cluster's nodes. Each runs in the region's configuration folder, with the
/// region's environment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Scripts {
    /// The command that creates the node `$SUNWARD_NODE`. It must make the node run the shell script that is
    /// passed on standard input. It should exit with 75 if the provider is sold out, and with 77 if a quota
    /// is used up.
    pub create: Command,
    /// The command that deletes the node `$SUNWARD_NODE`, if that node exists.
    pub delete: Command,
    /// The command that prints the name of each node that exists.
    pub list: Command,
    /// The command that prints the present price of one node, in US dollars an hour. Default: the price stays
    /// at the cluster's `usd_per_gpu_hour`.
    pub price: Option<Command>,
    /// Additional environment variables for the commands.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
}

impl Kubernetes {
    /// The names of the container's variables whose values come from Kubernetes Secrets, or `None` if it takes all of
    /// a Secret, whose names are unknown.
    pub fn secret_variables(&self) -> Option<Vec<String>> {
        let entries = |field| self.container.get(field).and_then(Value::as_array).into_iter().flatten();
        let secret = entries("env").filter(|variable| variable["valueFrom"]["secretKeyRef"].is_object());
        let names = secret.filter_map(|variable| variable["name"].as_str()).map(str::to_owned).collect();
        entries("envFrom").all(|source| source["secretRef"].is_null()).then_some(names)
    }
}

impl Provider {
    pub(super) fn check(&self, field: &str) -> Result<(), Invalid> {
        match self {
            Self::Local { .. } => Ok(()),
            Self::Kubernetes(Kubernetes { server, namespace, labels, .. }) => {
                ensure(
                    labels.keys().all(|name| !name.starts_with("sunward/")),
                    &format!("{field}.labels"),
                    "may not begin with sunward/, because Sunward finds its pods by those labels",
                )?;
                let is_secure = server.as_ref().is_none_or(|url| url.starts_with("https://"));
                ensure(is_secure, &format!("{field}.server"), "must begin with https://")?;
                let is_plain =
                    |name: &String| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
                ensure(
                    namespace.as_ref().is_none_or(is_plain),
                    &format!("{field}.namespace"),
                    "must be letters, digits and -",
                )
            }
            Self::Command(Scripts { create, delete, list, price, .. }) => {
                let required = [("create", create), ("delete", delete), ("list", list)];
                required.into_iter().chain(price.iter().map(|price| ("price", price))).try_for_each(
                    |(name, command)| {
                        ensure(!command.0.is_empty(), &format!("{field}.{name}"), "is empty; give a command")
                    },
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_secret_variables_of_a_pod_are_unknown_if_it_takes_a_whole_secret() {
        let of = |source: &str| {
            let env = r#"[{"name": "A", "value": "1"}, {"name": "B", "valueFrom": {"secretKeyRef": {}}}]"#;
            let pods = format!(
                r#"{{"image": "x", "container": {{"env": {env}, "envFrom": [{{"{source}": {{}}}}]}}}}"#
            );
            serde_json::from_str::<Kubernetes>(&pods).unwrap().secret_variables()
        };

        assert_eq!([of("configMapRef"), of("secretRef")], [Some(vec!["B".into()]), None]);
    }
}
