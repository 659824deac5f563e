//! The systemd units of a site or a node, and the script that installs them.

use std::path::Path;

use super::files::Files;

pub(super) const SCRIPT: &str = "install.sh";
const INSTALL: &str = include_str!("../../../../deploy/systemd/install.sh");

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Service {
    Nats,
    Global,
    Region,
    Node,
}

impl Service {
    fn unit(self, name: &str) -> (String, &'static str) {
        match self {
            Self::Nats => {
                (format!("sunward-nats-{name}"), include_str!("../../../../deploy/systemd/nats.service"))
            }
            Self::Global => {
                ("sunward-global".into(), include_str!("../../../../deploy/systemd/global.service"))
            }
            Self::Region => {
                (format!("sunward-region-{name}"), include_str!("../../../../deploy/systemd/region.service"))
            }
            Self::Node => {
                (format!("sunward-node-{name}"), include_str!("../../../../deploy/systemd/node.service"))
            }
        }
    }
}

pub(super) fn add(files: &mut Files, folder: &Path, services: &[Service]) {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    for (unit, text) in services.iter().map(|service| service.unit(&name)) {
        files.add(folder.join(format!("{unit}.service")), text.replace("@NAME@", &name));
    }
    let reader = if services.contains(&Service::Node) { "root" } else { "sunward" };
    files.add(folder.join(SCRIPT), INSTALL.replace("@NAME@", &name).replace("@READER@", reader));
}
