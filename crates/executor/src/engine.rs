//! A node's container engine, Docker or Podman, and the images that it has.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::Command;

use serde::{Deserialize, Serialize};
use sunward_domain::topology::Engine;

use crate::find_program;
use crate::folders::output_of;

/// Phrases by which the engines and the registries say that an image is unknown or denied.
const REFUSALS: [&str; 10] = [
    "access denied",
    "authentication required",
    "denied:",
    "invalid reference",
    "manifest unknown",
    "name unknown",
    "no matching manifest",
    "not found",
    "short-name",
    "unauthorized",
];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ContainerEngine {
    pub(crate) program: PathBuf,
    pub(crate) is_podman: bool,
}

/// An image that the node has.
pub struct LocalImage {
    /// The image's name by its digest, or `None` if it did not come from a registry.
    pub by_digest: Option<String>,
}

pub struct PullError {
    pub message: String,
    /// Whether the image is unknown or denied, so that another try would fail too.
    pub is_refusal: bool,
}

impl ContainerEngine {
    pub fn find(wanted: Engine) -> io::Result<Self> {
        let names: &[&str] = match wanted {
            Engine::Auto => &["docker", "podman"],
            Engine::Docker => &["docker"],
            Engine::Podman => &["podman"],
            Engine::None => &[],
        };
        let found = names
            .iter()
            .find_map(|name| Some(Self { program: find_program(name)?, is_podman: *name == "podman" }));
        found.ok_or_else(|| io::Error::other("the node has no container engine; ask an operator to install Docker or Podman, or to set `containers`"))
    }

    /// The variables of the agent's environment that a container engine needs.
    pub(crate) fn environment() -> impl Iterator<Item = (OsString, OsString)> {
        let prefixes = ["PATH", "HOME", "TMPDIR", "XDG_", "DBUS_", "DOCKER_", "CONTAINER", "REGISTRY_"];
        std::env::vars_os()
            .filter(move |(name, _)| prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)))
    }

    pub fn run(&self, arguments: &[&str]) -> io::Result<String> {
        output_of(Command::new(&self.program).args(arguments))
    }

    /// Looks `image` up among those that the node has.
    pub fn local_image(&self, image: &str) -> Option<LocalImage> {
        let digests =
            self.run(&["image", "inspect", "--format", "{{range .RepoDigests}}{{println .}}{{end}}", image]);
        Some(LocalImage { by_digest: by_digest(image, &digests.ok()?) })
    }

    pub fn pull(&self, image: &str) -> Result<(), PullError> {
        self.run(&["pull", "--quiet", image]).map(drop).map_err(|error| {
            let message = error.to_string();
            let is_refusal = REFUSALS.iter().any(|phrase| message.to_lowercase().contains(phrase));
            PullError { message, is_refusal }
        })
    }
}

/// Chooses the name of `image` from `digests`, which has one for each repository that the image is known in.
///
/// Either name may leave out Docker Hub. Podman lists even an image that was built here, under `localhost/`.
fn by_digest(image: &str, digests: &str) -> Option<String> {
    let short = |name: &str| name.trim_start_matches("docker.io/").trim_start_matches("library/").to_owned();
    let is_of_image = |name: &&str| {
        let repository = name.split_once("@sha256:").map(|(repository, _)| short(repository));
        let rest = repository.and_then(|repository| Some(short(image).strip_prefix(&repository)?.to_owned()));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with([':', '@']))
    };
    digests.lines().filter(|name| !name.starts_with("localhost/")).find(is_of_image).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_is_pinned_in_the_repository_that_the_job_named() {
        let digests =
            "mirror.test/torch@sha256:1\ndocker.io/library/torch@sha256:2\nlocalhost/own@sha256:3\n";

        assert_eq!(by_digest("torch:2.9", digests).unwrap(), "docker.io/library/torch@sha256:2");
        assert_eq!(by_digest("mirror.test/torch", digests).unwrap(), "mirror.test/torch@sha256:1");
        assert_eq!([by_digest("torchvision", digests), by_digest("localhost/own", digests)], [None, None]);
    }
}
