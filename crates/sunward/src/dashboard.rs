//! `sunward dashboard`: serves the web dashboard, or prints a link to one.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
use sunward_client::{Client, read_client_file};
use sunward_dashboard::sign_in_url;
use tokio::net::TcpListener;

use crate::connect::find_client_file;
use crate::terminal::plain;

const DEFAULT_ADDRESS: &str = "127.0.0.1:7440";

#[derive(Args)]
pub struct Options {
    /// The address and port to listen on [default: 127.0.0.1:7440, unless your client file names a
    /// running dashboard]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// Serve every user whose client file is in this folder, each with their own permissions
    #[arg(long, value_name = "DIR")]
    clients: Option<PathBuf>,
    /// Print your sign-in link for the shared dashboard at this URL, and exit
    #[arg(long, value_name = "URL", conflicts_with_all = ["listen", "clients"])]
    link: Option<String>,
}

pub async fn run(Options { listen, clients, link }: Options) -> anyhow::Result<()> {
    if let Some(folder) = clients {
        let files =
            folder.read_dir().with_context(|| format!("--clients: cannot read {}", folder.display()))?;
        let users = files.flatten().filter(|file| read_client_file(&file.path()).is_ok()).count();
        ensure!(users > 0, "{} has no client file; give a region's folder under clients/", folder.display());
        let (listener, base) = open(listen).await?;
        note!(
            "Serving {users} logins at {base}. Each user gets a sign-in link from `sunward dashboard --link URL`."
        );
        return Ok(sunward_dashboard::serve(listener, vec![folder]).await?);
    }
    let path = find_client_file()?;
    let file = read_client_file(&path)?;
    let already_running = if listen.is_none() { file.dashboard_url.clone() } else { None };
    if let Some(url) = link.map(|base| sign_in_url(&base, &file)).or(already_running) {
        say!("{}", plain(&url));
        return Ok(());
    }
    ensure!(file.identity().is_some(), "{}: `subject_prefix` names no region and user", path.display());
    // Report a refused login now. An outage is not fatal: the page shows it, and recovers when it
    // ends.
    if let Some(error) = Client::connect(&file).await.err().filter(|error| !error.is_outage()) {
        return Err(error.into());
    }
    let (listener, base) = open(listen).await?;
    say!("{}", sign_in_url(&base, &file));
    note!("Do not share this link: it signs anyone in as you. Ctrl-C stops the dashboard.");
    Ok(sunward_dashboard::serve(listener, vec![path]).await?)
}

async fn open(address: Option<SocketAddr>) -> anyhow::Result<(TcpListener, String)> {
    let address = address.map_or_else(|| DEFAULT_ADDRESS.parse(), Ok)?;
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {address}; give --listen another address"))?;
    if !address.ip().is_loopback() {
        note!(
            "warning: the dashboard has no TLS, so sign-in links and pages are sent unencrypted; put it behind a TLS proxy"
        );
    }
    let base = format!("http://{}", listener.local_addr()?);
    Ok((listener, base))
}
