//! Prepares a rank's folder, user, container and secrets, and starts its supervisor.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use backon::Retryable;
use nix::sys::sysinfo::sysinfo;
use nix::unistd::{AccessFlags, Gid, Uid, access};
use sunward_connection::QUICK_BACKOFF;
use sunward_domain::validation::Version;
use sunward_domain::{Bytes, NodeName, RegionName, folders};
use sunward_executor::{
    Account, AttemptFolder, Cgroups, Confinement, Container, ContainerEngine, GpuGrant, JobPaths, Launch,
    Namespace, Program, Resources, Site, Spawner, User, Volume,
};
use sunward_protocol::agent::{Limit, NodeSettings, RankOrder, RunOrder};
use sunward_protocol::api::ErrorCode;
use tokio::sync::watch;
use tokio::time::Instant;

use super::inventory::Devices;
use super::{NodeFolder, images};
use crate::relay::Relay;
use crate::relay::calls::{GetSecrets, SecretValues};

/// How long an attempt waits for the previous attempt to vacate the job's paths, on a node that cannot mount.
const PATHS_TIMEOUT: Duration = Duration::from_secs(2);

/// A rank's folder that has been created, and is still empty.
pub(super) struct CreatedFolder {
    /// The paths at which the job will see the folder.
    pub paths: JobPaths,
    pub user: Option<User>,
}

/// A rank that is ready to start. It holds secrets, so it is never written to disk.
pub(super) struct Prepared {
    paths: JobPaths,
    command: Vec<String>,
    confinement: Confinement,
    container: Option<Container>,
    secrets: BTreeMap<String, String>,
    /// The container's image by its digest, if it came from a registry.
    pub image: Option<String>,
}

/// The paths that the job has in every attempt.
pub(super) fn usual_paths(run: &RunOrder) -> JobPaths {
    JobPaths::of(run.continues.as_ref().unwrap_or(&run.attempt.job))
}

/// The folder in which the ranks' folders will be, as far as that is known before the first is created.
pub(super) fn jobs_folder(state: &NodeFolder, can_mount: bool) -> PathBuf {
    let usual = Path::new(folders::ROOT);
    if !can_mount && access(usual, AccessFlags::W_OK).is_ok() { usual.into() } else { state.attempts() }
}

fn dataset_paths(run: &RunOrder) -> impl Iterator<Item = PathBuf> {
    run.datasets.iter().map(|(_, path)| PathBuf::from(path)).filter(|path| path.is_absolute())
}

/// Creates the folder on a node that cannot mount: at the job's usual paths if possible, and otherwise in the
/// node's state folder. Returns the paths that the job will use.
async fn make_unmounted(run: &RunOrder, folder: &AttemptFolder) -> io::Result<JobPaths> {
    let paths = usual_paths(run);
    let started = Instant::now();
    let created = (|| async { folder.create_at(&paths) })
        .retry(QUICK_BACKOFF)
        .when(|error| error.kind() == io::ErrorKind::AlreadyExists && started.elapsed() < PATHS_TIMEOUT)
        .await;
    match created {
        Ok(()) => Ok(paths),
        Err(_) => folder.create_within_reach().map(|()| folder.paths()),
    }
}

/// Ensures that the job's user has an entry in the /etc/passwd that the job sees.
fn add_account(
    run: &RunOrder,
    folder: &AttemptFolder,
    CreatedFolder { paths, user }: &CreatedFolder,
    can_mount: bool,
) -> io::Result<()> {
    let home = paths.home();
    let name = user.as_ref().map_or(run.owner.user.as_str(), |user| &user.name);
    let (uid, gid) =
        user.as_ref().map_or((Uid::effective().into(), Gid::effective().into()), |user| (user.uid, user.gid));
    let account = Account { name, uid, gid, home: &home };
    match user {
        _ if run.spec.image.is_some() => account.write_files(&folder.paths(), true),
        None | Some(User { home: Some(_), .. }) => Ok(()),
        Some(_) if can_mount => account.write_files(&folder.paths(), false),
        Some(_) => {
            let registered = Account { gid: uid, home: Path::new("/nonexistent"), ..account }.register();
            registered
                .inspect_err(|error| tracing::warn!("jobs have no entry in /etc/passwd: {error}"))
                .or(Ok(()))
        }
    }
}

/// Everything on this node that is needed to start a rank's processes.
pub(super) struct Launcher {
    pub name: NodeName,
    pub region: RegionName,
    pub is_leased: bool,
    /// The `sunward` binary.
    pub program: PathBuf,
    pub spawner: RefCell<Spawner>,
    pub devices: Devices,
    pub cgroups: Option<Cgroups>,
    /// Whether the agent can give a job without a container its own mount namespace.
    pub can_mount: bool,
    /// The limit on open files that jobs get.
    pub descriptor_limit: u64,
    /// The network interface that has the node's address.
    pub interface: Option<String>,
    pub settings: watch::Receiver<Arc<NodeSettings>>,
    pub relay: Relay,
}

impl Launcher {
    pub(super) async fn make_folder(
        &self,
        run: &RunOrder,
        folder: &AttemptFolder,
    ) -> io::Result<CreatedFolder> {
        let paths = if self.can_mount || run.spec.image.is_some() {
            folder.create().map(|()| usual_paths(run))?
        } else {
            make_unmounted(run, folder).await?
        };
        let owner = run.owner.clone();
        let settings = self.settings.borrow().clone();
        let folder = folder.clone();
        let user =
            tokio::task::spawn_blocking(move || User::for_job(&owner, &settings.accounts, &folder.mark()))
                .await??;
        Ok(CreatedFolder { paths, user })
    }

    /// The limits that this node cannot enforce on a job without a container. An emulated node claims none.
    pub(super) fn unenforced_limits(&self) -> Vec<Limit> {
        if self.devices.are_emulated {
            return Vec::new();
        }
        let settings = self.settings.borrow();
        let has_card_files = self.devices.grant(&self.devices.sound()).card_files.is_some();
        let hides_gpus = self.can_mount && Uid::effective().is_root() && has_card_files && !settings.mig;
        let of_cgroups = self
            .cgroups
            .as_ref()
            .map_or(vec![Limit::Memory, Limit::Cpus], |cgroups| cgroups.unenforced.clone());
        (settings.gpus > 0 && !hides_gpus).then_some(Limit::Gpus).into_iter().chain(of_cgroups).collect()
    }

    /// Finishes preparing a rank whose files have been restored into `folder`. After this, the agent writes
    /// nothing more among the job's files. `tell_user` adds a line to the job's log.
    pub(super) async fn prepare(
        &self,
        order: &RankOrder,
        folder: &AttemptFolder,
        created: CreatedFolder,
        tell_user: impl Fn(&str),
    ) -> io::Result<Prepared> {
        let run = order.run.clone();
        let volumes = self.volumes(&run)?;
        let mut image = None;
        if let Some(tag) = &run.spec.image {
            let engine = ContainerEngine::find(self.settings.borrow().containers)?;
            image = Some((images::fetch(&engine, tag, &run, tell_user).await?, engine));
        }
        let program = self.program.clone();
        let gpus =
            if self.devices.are_emulated { GpuGrant::default() } else { self.devices.grant(&order.gpus) };
        let memory = self.memory_limit(&run);
        let folder = folder.clone();
        let can_mount = self.can_mount;
        let descriptor_limit = Some(self.descriptor_limit);
        let blocking_part = move || {
            folder.hand_over(created.user.as_ref())?;
            add_account(&run, &folder, &created, can_mount)?;
            let CreatedFolder { paths, user } = created;
            let command = sunward_executor::words_for(&run.spec.command, &folder.paths(), &paths)?;
            let by_digest = image.as_ref().and_then(|(image, _)| image.by_digest.clone());
            let mut container = None;
            let mut namespace = None;
            if let Some((image, engine)) = image {
                let resources = Resources { user: user.as_ref(), gpus: &gpus, memory, volumes };
                container =
                    Some(Container::new(engine, image.name, &program, &run, (&folder, &paths), resources)?);
            } else if can_mount {
                namespace = Some(Namespace::new((&folder, &paths), dataset_paths(&run), volumes, &gpus));
            }
            let confinement = Confinement { user, cgroup: None, namespace, descriptor_limit };
            let secrets = BTreeMap::new();
            io::Result::Ok(Prepared { paths, command, confinement, container, secrets, image: by_digest })
        };
        let prepared = tokio::task::spawn_blocking(blocking_part).await??;
        Ok(Prepared { secrets: self.secrets(&order.run).await?, ..prepared })
    }

    fn memory_limit(&self, run: &RunOrder) -> Bytes {
        let installed =
            sysinfo().ok().filter(|_| !self.devices.are_emulated).map(|machine| Bytes(machine.ram_total()));
        self.settings.borrow().memory_limit(run.shape, installed)
    }

    /// The job's mounts, and for a container, its datasets too.
    fn volumes(&self, run: &RunOrder) -> io::Result<Vec<Volume>> {
        let settings = self.settings.borrow();
        let is_in_container = run.spec.image.is_some();
        let mounts = run.spec.mounts.iter().map(|(name, target)| {
            let (source, is_writable) = settings
                .mounts
                .get(name)
                .cloned()
                .ok_or_else(|| io::Error::other(format!("the node offers no mount named {name}")))?;
            let problem = if !source.exists() {
                "does not exist; ask an operator to mount it"
            } else if !is_in_container && !self.can_mount && source != Path::new(target) {
                "cannot be mounted elsewhere on this node; ask for it at that path"
            } else {
                return Ok(Volume { source, target: target.into(), is_writable });
            };
            Err(io::Error::other(format!("the mount {name} is {}, which {problem}", source.display())))
        });
        let datasets = dataset_paths(run)
            .filter(|_| is_in_container)
            .map(|path| Ok(Volume { source: path.clone(), target: path, is_writable: false }));
        mounts.chain(datasets).collect()
    }

    async fn secrets(&self, run: &RunOrder) -> io::Result<BTreeMap<String, String>> {
        if run.spec.secrets.is_empty() {
            return Ok(BTreeMap::new());
        }
        let call = GetSecrets { owner: run.owner.clone(), attempt: run.attempt.clone() };
        let SecretValues(secrets) = (|| self.relay.call(&self.region, call.clone(), ()))
            .retry(QUICK_BACKOFF)
            .when(|error| error.code() == ErrorCode::Unavailable)
            .await
            .map_err(io::Error::other)?;
        match run.spec.secrets.iter().find(|(variable, _)| !secrets.contains_key(*variable)) {
            Some((_, name)) => Err(io::Error::other(format!("its team no longer has the secret {name}"))),
            None => Ok(secrets),
        }
    }

    /// Starts the rank's supervisor, and returns a pipe that closes when the supervisor exits.
    pub(super) fn start_supervisor(
        &self,
        order: &RankOrder,
        folder: &AttemptFolder,
        prepared: Prepared,
    ) -> io::Result<io::PipeReader> {
        let run = &order.run;
        let Prepared { paths, command, confinement, container, secrets, .. } = prepared;
        let settings = self.settings.borrow().clone();
        let site = Site { region: &self.region, settings: &settings, interface: self.interface.as_deref() };
        let gpus = self.devices.grant(&order.gpus);
        let env = sunward_executor::environment(order, &site, &gpus, &confinement, folder, &paths);
        // A container's limits are set by its engine.
        let cgroup = match &self.cgroups {
            Some(cgroups) if container.is_none() => Some(cgroups.create(
                &format!("{}-{}", self.name, run.attempt),
                run.shape.cpus,
                self.memory_limit(run),
            )?),
            _ => None,
        };
        let launch = Launch {
            version: Version,
            program: Program { command, env, folder: paths.work() },
            signal: run.spec.signal,
            grace: run.grace,
            log_limit: settings.log_limit.0,
            is_exclusive: run.permits.is_some(),
            is_on_leased_node: self.is_leased,
            confinement: Confinement { cgroup, ..confinement },
            container,
        };
        self.spawner.borrow_mut().supervise(folder, &launch, &secrets)
    }
}
