//! Gathers what a rank is started with, beyond its files: its user, its container and its secrets.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use bytes::Bytes;
use sunward_client::Backoff;
use sunward_domain::api::ErrorCode;
use sunward_domain::document::Version;
use sunward_domain::wire::{RankOrder, RunOrder};
use sunward_executor::{
    AttemptFolder, Confinement, Container, ContainerEngine, Launch, Program, User, Volume,
};
use sunward_files::{CHECKPOINT, OUTPUT};

use super::Host;
use crate::relay::{Call, from_json};

/// Only ever in memory.
pub(super) struct Prepared {
    user: Option<User>,
    container: Option<Container>,
    secrets: BTreeMap<String, String>,
}

impl Host {
    /// Call it once the job's files are in `folder`. It is the last that the agent writes among them.
    pub(super) async fn prepare(&self, order: &RankOrder, folder: &AttemptFolder) -> io::Result<Prepared> {
        let (run, settings, program) =
            (order.run.clone(), self.settings.borrow().clone(), self.program.clone());
        let gpus = if self.devices.are_emulated { Vec::new() } else { self.devices.names(&order.gpus) };
        let (volumes, folder) = (self.volumes(&run)?, folder.clone());
        let slow_part = move || {
            [CHECKPOINT, OUTPUT]
                .iter()
                .try_for_each(|name| std::fs::create_dir_all(folder.files().join(name)))?;
            let user = User::for_job(&run.owner, &settings.accounts, &folder)?;
            folder.hand_over(user.as_ref())?;
            let Some(image) = &run.spec.image else { return Ok((user, None)) };
            let engine = ContainerEngine::find(settings.containers)?;
            engine
                .pull_if_absent(image)
                .map_err(|error| io::Error::other(format!("cannot pull {image}: {error}")))?;
            Container::new(engine, &program, &run, &folder, user.as_ref(), &gpus, volumes)
                .map(|container| (user, Some(container)))
        };
        let (user, container) = tokio::task::spawn_blocking(slow_part).await??;
        Ok(Prepared { user, container, secrets: self.secrets(&order.run).await? })
    }

    fn volumes(&self, run: &RunOrder) -> io::Result<Vec<Volume>> {
        let settings = self.settings.borrow();
        let mounts = run.spec.mounts.iter().map(|(name, target)| {
            let (source, is_writable) = settings
                .mounts
                .get(name)
                .cloned()
                .ok_or_else(|| io::Error::other(format!("the node offers no mount named {name}")))?;
            Ok(Volume { source, target: target.into(), is_writable })
        });
        let datasets =
            run.datasets.iter().map(|(_, place)| PathBuf::from(place)).filter(|place| place.is_absolute());
        mounts
            .chain(
                datasets.map(|place| Ok(Volume { source: place.clone(), target: place, is_writable: false })),
            )
            .collect()
    }

    async fn secrets(&self, run: &RunOrder) -> io::Result<BTreeMap<String, String>> {
        if run.spec.secrets.is_empty() {
            return Ok(BTreeMap::new());
        }
        let (call, mut backoff) =
            (Call::Secrets { owner: run.owner.clone(), attempt: run.attempt.clone() }, Backoff::default());
        let secrets: BTreeMap<String, String> = loop {
            match self.relay.call(&self.region, &call, Bytes::new()).await {
                Err(error) if error.code == ErrorCode::Unavailable => backoff.pause().await,
                // A reader's complaint might quote one.
                reply => {
                    break from_json(&reply.map_err(io::Error::other)?)
                        .map_err(|_| io::Error::other("its secrets came damaged"))?;
                }
            }
        };
        match run.spec.secrets.iter().find(|(variable, _)| !secrets.contains_key(*variable)) {
            Some((_, name)) => Err(io::Error::other(format!("its team no longer has the secret {name}"))),
            None => Ok(secrets),
        }
    }

    /// Returns a pipe that closes when the supervisor has ended.
    pub(super) fn start_supervisor(
        &self,
        order: &RankOrder,
        folder: &AttemptFolder,
        prepared: Prepared,
    ) -> io::Result<io::PipeReader> {
        let (run, Prepared { user, container, secrets }) = (&order.run, prepared);
        let within = |name: &str| folder.files().join(name);
        let gpus = self.devices.names(&order.gpus);
        let env = sunward_executor::environment(
            order,
            &self.region,
            &gpus,
            user.as_ref(),
            folder,
            &within(CHECKPOINT),
            &within(OUTPUT),
        );
        let cgroups = self.cgroups.as_ref().filter(|_| container.is_none());
        let cgroup = cgroups.map(|cgroups| {
            cgroups.create(&format!("{}-{}", self.name, run.attempt), run.shape.cpus, run.shape.memory)
        });
        let launch = Launch {
            version: Version,
            program: Program { command: run.spec.command.0.clone(), env, folder: folder.work() },
            signal: run.spec.signal,
            grace: run.grace,
            log_limit: self.settings.borrow().log_limit.0,
            is_exclusive: run.permits.is_some(),
            confinement: Confinement { user, cgroup: cgroup.transpose()? },
            container,
        };
        self.spawner.borrow_mut().supervise(folder, &launch, &secrets)
    }
}
