//! A region's store as nodes and other regions see it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use bytes::Bytes;
use sunward_domain::{Digest, RegionName, TeamName};
use sunward_files::{Error, Store};
use sunward_protocol::api::{ApiError, ErrorCode};

use crate::direct_store::DirectStore;
use crate::objects::StoreLocation;
use crate::relay::{CallError, Relay, Rpc, calls};
use crate::retry::retry_forever;
use crate::window::Window;

/// What all of a process's transfers share.
pub(crate) struct RemoteStores {
    relay: Relay,
    windows: RefCell<HashMap<RegionName, Rc<Window>>>,
    shortcuts: RefCell<HashMap<StoreLocation, Rc<DirectStore>>>,
}

impl RemoteStores {
    pub fn new(relay: Relay) -> Self {
        Self { relay, windows: RefCell::default(), shortcuts: RefCell::default() }
    }

    /// `direct` is the region's `store`, if this agent may open it.
    pub fn of(&self, region: &RegionName, team: &TeamName, direct: Option<&str>) -> RemoteStore {
        let shortcut = direct.map(|store| {
            let mut known = self.shortcuts.borrow_mut();
            known
                .entry(StoreLocation::of(region, store))
                .or_insert_with_key(|place| DirectStore::to(place.clone()).into())
                .clone()
        });
        RemoteStore {
            relay: self.relay.clone(),
            region: region.clone(),
            team: team.clone(),
            window: self.windows.borrow_mut().entry(region.clone()).or_default().clone(),
            shortcut,
            bytes_read: Cell::new(0),
        }
    }
}

/// One team's chunks. Each call waits out an outage, so a transfer goes on from the chunk at which it was cut.
pub(crate) struct RemoteStore {
    relay: Relay,
    region: RegionName,
    team: TeamName,
    window: Rc<Window>,
    shortcut: Option<Rc<DirectStore>>,
    bytes_read: Cell<u64>,
}

pub(crate) fn unavailable(error: CallError) -> Error {
    Error::Unavailable(ApiError::from(error).message)
}

impl RemoteStore {
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.get()
    }

    /// Makes a call, and repeats it for as long as `convert` turns its error into [`Error::Unavailable`].
    async fn call<C: Rpc<Request: Clone> + Clone>(
        &self,
        call: C,
        request: C::Request,
        convert: impl Fn(CallError) -> Error,
    ) -> Result<C::Reply, Error> {
        let once = async || {
            self.window
                .pass(self.relay.call(&self.region, call.clone(), request.clone()))
                .await
                .map_err(&convert)
        };
        retry_forever(once).await
    }

    fn count(&self, read: &Bytes) {
        self.bytes_read.update(|bytes| bytes + read.len() as u64);
    }
}

impl Store for RemoteStore {
    async fn missing(&self, digests: &[Digest]) -> Result<Vec<Digest>, Error> {
        self.call(calls::MissingChunks { team: self.team.clone() }, digests.to_vec(), unavailable).await
    }

    async fn put(&self, chunk: Bytes) -> Result<(), Error> {
        if let Some(shortcut) = &self.shortcut
            && let Some(digest) = shortcut.put(&self.team, &chunk).await
        {
            // The same name may lead elsewhere from here, as a folder does that is not mounted.
            if self.missing(&[digest]).await?.is_empty() {
                return Ok(());
            }
            shortcut.avoid("the region does not see what is written there");
        }
        self.call(calls::PutChunk { team: self.team.clone() }, chunk, unavailable).await
    }

    async fn get(&self, digest: Digest) -> Result<Bytes, Error> {
        let convert = |error: CallError| match error.code() {
            ErrorCode::NotFound => Error::Missing(digest),
            _ => unavailable(error),
        };
        let chunk = self.call(calls::GetChunk { team: self.team.clone(), digest }, (), convert).await?;
        self.count(&chunk);
        Ok(chunk)
    }

    async fn get_verified(&self, digest: Digest) -> Result<Bytes, Error> {
        if let Some(shortcut) = &self.shortcut
            && let Some(chunk) = shortcut.get(&self.team, digest).await
        {
            self.count(&chunk);
            return Ok(chunk);
        }
        sunward_files::verified(self.get(digest).await?, digest)
    }
}
