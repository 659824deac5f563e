//! Checks that a site's NATS server and agent are running on this machine.

use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use sunward_runtime::diagnostics::Findings;

use crate::init::NATS_CONFIG;

const CHECK: &str = "services";
const FIX: &str = "run this folder's install.sh, or see why it stopped with `journalctl -u 'sunward-*'`";

pub(super) fn check_server(findings: &mut Findings, site: &Path) {
    let config = match fs::read_to_string(site.join(NATS_CONFIG)) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            return findings.fault(CHECK, format!("{NATS_CONFIG} cannot be read: {error}"), "try as root");
        }
        config => config.unwrap_or_default(),
    };
    let listen = config
        .lines()
        .find_map(|line| line.strip_prefix("listen: ")?.trim_matches('"').parse::<SocketAddr>().ok());
    match listen.map(|address| (address, TcpStream::connect_timeout(&address, Duration::from_secs(2)))) {
        Some((address, Ok(_))) => findings.ok(CHECK, format!("its NATS server listens on {address}")),
        Some((address, Err(_))) => {
            findings.fault(CHECK, format!("its NATS server does not listen on {address}"), FIX)
        }
        None => {}
    }
}

pub(super) fn check_agent(findings: &mut Findings, site: &Path, command: &str) {
    let runs_it = |process: &Path| {
        let line = fs::read(process.join("cmdline")).unwrap_or_default();
        let words: Vec<_> = line.split(|byte| *byte == 0).collect();
        let is_the_site = |word: &&[u8]| {
            let path = Path::new(OsStr::from_bytes(word.strip_prefix(b"--site=").unwrap_or(word)));
            process
                .join("cwd")
                .join(path)
                .canonicalize()
                .is_ok_and(|path| site.canonicalize().is_ok_and(|site| site == path))
        };
        words.get(1) == Some(&command.as_bytes()) && words.iter().any(is_the_site)
    };
    if fs::read_dir("/proc").into_iter().flatten().flatten().any(|entry| runs_it(&entry.path())) {
        findings.ok(CHECK, format!("`sunward {command}` is running"));
    } else {
        findings.fault(CHECK, format!("`sunward {command}` is not running here with this folder"), FIX);
    }
}
