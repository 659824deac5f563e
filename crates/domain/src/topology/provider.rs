//! Where a rented cluster's nodes come from.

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
    /// Processes on the region's machine, with emulated GPUs.
    Local {},
    /// A node is a pod.
    Kubernetes(Kubernetes),
    /// Programs of the operator's.
    Command(Scripts),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Kubernetes {
    /// It must have `sunward` on its path, and whatever the jobs need.
    pub image: String,
    /// Default: sunward.
    pub namespace: Option<String>,
    /// The API server's URL. Default: the cluster that the region runs in.
    pub server: Option<String>,
    /// A folder with `token` and `ca.crt`, relative to the region's. Default: the pod's service account.
    pub credentials: Option<PathBuf>,
    /// Default: nvidia.com/gpu.
    pub gpu_resource: Option<String>,
    /// Merged into the pod's `spec`.
    #[serde(default)]
    pub pod: Map<String, Value>,
    /// Merged into its container.
    #[serde(default)]
    pub container: Map<String, Value>,
}

/// Each runs in the region's folder, with the region's environment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Scripts {
    /// Makes `$SUNWARD_NODE`, and has it run the shell script that comes on standard input.
    pub create: Command,
    /// Deletes `$SUNWARD_NODE`, if it exists.
    pub delete: Command,
    /// Prints the name of each node that exists.
    pub list: Command,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
}

impl Provider {
    pub(super) fn check(&self, field: &str) -> Result<(), Invalid> {
        match self {
            Self::Local {} => Ok(()),
            Self::Kubernetes(Kubernetes { server, namespace, .. }) => {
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
            Self::Command(Scripts { create, delete, list, .. }) => {
                [("create", create), ("delete", delete), ("list", list)].iter().try_for_each(
                    |(name, command)| {
                        ensure(!command.0.is_empty(), &format!("{field}.{name}"), "is empty; give a command")
                    },
                )
            }
        }
    }
}
