//! The provider that runs each node as a Kubernetes pod. It needs only four calls of the Kubernetes API.

use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::{Certificate, Method, StatusCode};
use serde_json::{Map, Value, json};
use sunward_domain::reason::Refusal;
use sunward_domain::{NodeName, topology};

use super::error::ProviderError;
use super::parse_leased_node;
use crate::lease_keys::LeaseLogins;
use crate::{AgentConfig, Error, with_causes};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const TIMEOUT: Duration = Duration::from_secs(30);
const NODE_LABEL: &str = "sunward/node";
/// How long an evicted pod's jobs have to save and upload, in seconds.
const EVICTION_GRACE: u32 = 300;
/// The grace of a pod that the region deletes, in seconds. The region has no use for anything that still runs there.
const DELETION_GRACE: u32 = 5;

pub(crate) struct Kubernetes {
    spec: topology::Kubernetes,
    cluster: topology::Cluster,
    logins: LeaseLogins,
    http: reqwest::Client,
    /// The API URL of the namespace.
    url: String,
    /// The file with the bearer token. It is read for each call, because Kubernetes rotates the token.
    token: PathBuf,
}

impl Kubernetes {
    pub fn open(
        spec: topology::Kubernetes,
        cluster: &topology::Cluster,
        logins: LeaseLogins,
        site: &Path,
    ) -> Result<Self, Error> {
        let credentials =
            spec.credentials.as_ref().map_or(SERVICE_ACCOUNT.into(), |folder| site.join(folder));
        let unusable = |problem: String| {
            Error::Config(format!(
                "`cluster {}: provider`: {}: {problem}; outside Kubernetes, give `server` and `credentials`",
                cluster.name,
                credentials.join("ca.crt").display()
            ))
        };
        let pem = std::fs::read(credentials.join("ca.crt")).map_err(|error| unusable(error.to_string()))?;
        sunward_connection::install_tls();
        let http = Certificate::from_pem_bundle(&pem)
            .and_then(|roots| reqwest::Client::builder().tls_certs_only(roots).timeout(TIMEOUT).build());
        let server = spec.server.as_deref().unwrap_or("https://kubernetes.default.svc").trim_end_matches('/');
        Ok(Self {
            http: http.map_err(|error| unusable(with_causes(error)))?,
            url: format!("{server}/api/v1/namespaces/{}", spec.namespace.as_deref().unwrap_or("sunward")),
            token: credentials.join("token"),
            cluster: cluster.clone(),
            spec,
            logins,
        })
    }

    /// Creates the pod, and then the Secret with its login. The pod owns the Secret, so Kubernetes deletes the two
    /// together.
    pub async fn create(&self, node: &NodeName) -> Result<(), ProviderError> {
        let created = self.call(Method::POST, "pods", Some(self.pod(node)), Some(StatusCode::CONFLICT)).await;
        let pod = created.map_err(|message| {
            // The API gives a used-up ResourceQuota the same status as a missing permission.
            let is_quota = message.contains("is forbidden: exceeded quota");
            ProviderError { kind: if is_quota { Refusal::Quota } else { Refusal::Fault }, message }
        })?;
        // A pod that already existed has its Secret too.
        let Some(uid) = pod["metadata"]["uid"].as_str() else { return Ok(()) };
        let name = self.name(node);
        let owners = json!([{"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid}]);
        let secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": name, "ownerReferences": owners},
            "stringData": {AgentConfig::AGENT: self.logins.of(node).to_json()},
        });
        let path = format!("secrets/{name}?fieldManager=sunward&force=true");
        Ok(self.call(Method::PATCH, &path, Some(secret), None).await.map(drop)?)
    }

    pub async fn delete(&self, node: &NodeName) -> Result<(), String> {
        self.call(
            Method::DELETE,
            &format!("pods/{}?gracePeriodSeconds={DELETION_GRACE}", self.name(node)),
            None,
            Some(StatusCode::NOT_FOUND),
        )
        .await
        .map(drop)
    }

    /// Lists the cluster's pods. A pod that has terminated counts as a dead node, and is deleted.
    pub async fn list(&self) -> Result<Vec<NodeName>, String> {
        let query = format!(
            "pods?labelSelector=sunward/fleet%3D{},sunward/cluster%3D{}",
            self.logins.fleet(),
            self.cluster.name
        );
        let listing = self.call(Method::GET, &query, None, None).await?;
        let mut nodes = Vec::new();
        for pod in listing["items"].as_array().ok_or("the answer is not a list of pods")? {
            let node = parse_leased_node(
                &self.cluster,
                pod["metadata"]["labels"][NODE_LABEL].as_str().unwrap_or_default(),
            )?;
            let has_ended = matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
            if !has_ended || self.delete(&node).await.is_err() {
                nodes.push(node);
            }
        }
        Ok(nodes)
    }

    /// The name of a node's pod, and of its Secret.
    fn name(&self, node: &NodeName) -> String {
        format!("sunward-{}-{}", self.logins.fleet(), node.as_str().replace('_', "-"))
    }

    fn pod(&self, node: &NodeName) -> Value {
        let Self { spec, cluster, .. } = self;
        let gpu_resource = spec.gpu_resource.as_deref().unwrap_or("nvidia.com/gpu");
        let resources = [
            (gpu_resource, (cluster.gpus_per_node > 0).then(|| cluster.gpus_per_node.to_string())),
            ("cpu", cluster.cpus_per_node.map(|cpus| format!("{}m", cpus.milli()))),
            ("memory", cluster.memory_per_node.map(|memory| memory.0.to_string())),
        ];
        let limits: Map<_, _> =
            resources.into_iter().filter_map(|(name, amount)| Some((name.into(), amount?.into()))).collect();
        let mut container = json!({
            "name": "node",
            "image": spec.image,
            // With `--no-cgroup`, jobs stay in the pod's cgroup and under its limits.
            "command": ["sunward", "node", "--site", "/etc/sunward", "--dir", "/var/lib/sunward", "--name", node, "--no-cgroup"],
            "resources": {"limits": limits},
            // The agent is root so that it can run each job as a user who cannot read the agent's login.
            "securityContext": {"runAsUser": 0, "allowPrivilegeEscalation": false},
            "volumeMounts": [
                {"name": "login", "mountPath": "/etc/sunward", "readOnly": true},
                {"name": "state", "mountPath": "/var/lib/sunward"},
                // An agent in a pod cannot mount, so it creates jobs' folders directly at their usual paths.
                {"name": "state", "subPath": "jobs", "mountPath": sunward_domain::folders::ROOT},
                {"name": "shared-memory", "mountPath": "/dev/shm"},
            ],
        });
        merge(&mut container, &spec.container);
        let mut pod = json!({
            "containers": [container],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": EVICTION_GRACE,
            "tolerations": [{"key": gpu_resource, "operator": "Exists", "effect": "NoSchedule"}],
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            // With a shared process namespace, the pod's pause process reaps orphans.
            "shareProcessNamespace": true,
            "volumes": [
                {"name": "login", "secret": {"secretName": self.name(node), "defaultMode": 0o400}},
                {"name": "state", "emptyDir": {}},
                {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
            ],
        });
        merge(&mut pod, &spec.pod);
        let mut metadata = json!({
            "name": self.name(node),
            "labels": {"sunward/fleet": self.logins.fleet(), "sunward/cluster": cluster.name, NODE_LABEL: node},
            // An autoscaler would otherwise evict a busy node in order to pack its machines.
            "annotations": {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"},
        });
        for (field, entries) in [("labels", &spec.labels), ("annotations", &spec.annotations)] {
            entries.iter().for_each(|(name, value)| metadata[field][name] = value.as_str().into());
        }
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod})
    }

    /// Calls the API. The status `already_done` means that the change was made earlier, and counts as a
    /// success.
    async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
        already_done: Option<StatusCode>,
    ) -> Result<Value, String> {
        let token = tokio::fs::read_to_string(&self.token)
            .await
            .map_err(|error| format!("{}: {error}", self.token.display()))?;
        let kind = if method == Method::PATCH { "application/apply-patch+yaml" } else { "application/json" };
        let request = self
            .http
            .request(method, format!("{}/{path}", self.url))
            .bearer_auth(token.trim())
            .header("Content-Type", kind);
        let response = request
            .body(body.map(|body| body.to_string()).unwrap_or_default())
            .send()
            .await
            .map_err(with_causes)?;
        let status = response.status();
        let answer: Value =
            response.json().await.map_err(|error| format!("{status}: {}", with_causes(error)))?;
        if status.is_success() || Some(status) == already_done {
            Ok(answer)
        } else {
            Err(format!("{status}: {:.500}", answer["message"].as_str().unwrap_or_default()))
        }
    }
}

/// Applies `changes` to a JSON object. Objects are merged, arrays are concatenated, and other values are
/// replaced.
fn merge(into: &mut Value, changes: &Map<String, Value>) {
    for (key, change) in changes {
        match (&mut into[key], change) {
            (table @ Value::Object(_), Value::Object(changes)) => merge(table, changes),
            (Value::Array(list), Value::Array(more)) => list.extend(more.iter().cloned()),
            (value, change) => *value = change.clone(),
        }
    }
}
