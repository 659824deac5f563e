//! A region's store, as its nodes and other regions reach it: through the relay, or directly where that is
//! allowed.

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

/// The state that all of a process's transfers share: a congestion window for each region, and open direct
/// stores.
pub(crate) struct RemoteStores {
    relay: Relay,
    windows: RefCell<HashMap<RegionName, Rc<Window>>>,
    direct_stores: RefCell<HashMap<StoreLocation, Rc<DirectStore>>>,
}

impl RemoteStores {
    pub fn new(relay: Relay) -> Self {
        Self { relay, windows: RefCell::default(), direct_stores: RefCell::default() }
    }

    /// Returns a handle to `team`'s chunks in `region`. `direct` is the region's `store` setting, if this
    /// agent may open that store itself.
    pub fn of(&self, region: &RegionName, team: &TeamName, direct: Option<&str>) -> RemoteStore {
        let direct_store = direct.map(|store| {
            let mut known = self.direct_stores.borrow_mut();
            known
                .entry(StoreLocation::of(region, store))
                .or_insert_with_key(|location| DirectStore::to(location.clone()).into())
                .clone()
        });
        RemoteStore {
            relay: self.relay.clone(),
            region: region.clone(),
            team: team.clone(),
            window: self.windows.borrow_mut().entry(region.clone()).or_default().clone(),
            direct_store,
            bytes_read: Cell::new(0),
        }
    }
}

/// One team's chunks in a region's store. Each call retries through an outage, so an interrupted transfer
/// resumes at the chunk that failed.
pub(crate) struct RemoteStore {
    relay: Relay,
    region: RegionName,
    team: TeamName,
    window: Rc<Window>,
    direct_store: Option<Rc<DirectStore>>,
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
                .run(self.relay.call(&self.region, call.clone(), request.clone()))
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
        if let Some(direct_store) = &self.direct_store
            && let Some(digest) = direct_store.put(&self.team, &chunk).await
        {
            // The region must confirm the write, because the path may lead elsewhere here, as an unmounted
            // folder does.
            if self.missing(&[digest]).await?.is_empty() {
                return Ok(());
            }
            direct_store.suspend("the region does not see what is written there");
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
        if let Some(direct_store) = &self.direct_store
            && let Some(chunk) = direct_store.get(&self.team, digest).await
        {
            self.count(&chunk);
            return Ok(chunk);
        }
        sunward_files::verified(self.get(digest).await?, digest)
    }
}
