//! A region's store, as its nodes and other regions reach it: through the relay, or directly where that is
//! allowed.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use bytes::Bytes;
use sunward_domain::{Digest, RegionName, TeamName};
use sunward_files::{DIGESTS_PER_QUERY, Error, Store};
use sunward_protocol::api::{ApiError, ErrorCode};
use sunward_scheduler::gc::Released;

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
            residency: None,
            window: self.windows.borrow_mut().entry(region.clone()).or_default().clone(),
            direct_store,
            bytes_read: Cell::new(0),
            sent: RefCell::default(),
            refusal: RefCell::default(),
        }
    }
}

/// One team's chunks in a region's store. Each call retries through an outage, so an interrupted transfer
/// resumes at the chunk that failed.
pub(crate) struct RemoteStore {
    relay: Relay,
    region: RegionName,
    team: TeamName,
    residency: Option<String>,
    window: Rc<Window>,
    direct_store: Option<Rc<DirectStore>>,
    bytes_read: Cell<u64>,
    /// The digest and size of each chunk that has been sent since [`Self::take_sent`].
    sent: RefCell<Vec<(Digest, u64)>>,
    /// Why the region refuses a call that is being repeated.
    refusal: RefCell<Option<String>>,
}

/// Converts the failure of a call to an error that is retried.
pub(crate) fn unavailable(error: CallError) -> Error {
    match error {
        CallError::Refused(refusal) => Error::Refused(refusal.message),
        failure => Error::Unavailable(ApiError::from(failure).message),
    }
}

impl RemoteStore {
    /// The same store, for a job with this residency.
    pub fn within(self, residency: Option<String>) -> Self {
        Self { residency, ..self }
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.get()
    }

    pub fn bytes_sent(&self) -> u64 {
        self.sent.borrow().iter().map(|(_, bytes)| bytes).sum()
    }

    pub fn take_sent(&self) -> Vec<Digest> {
        self.sent.take().into_iter().map(|(digest, _)| digest).collect()
    }

    pub fn refusal(&self) -> Option<String> {
        self.refusal.borrow().clone()
    }

    /// Tells the region that the chunks since [`Self::take_sent`] will belong to no file set.
    pub async fn release_sent(&self) {
        for chunks in self.take_sent().chunks(DIGESTS_PER_QUERY) {
            let released =
                Released { chunks: chunks.into(), is_urgent: true, ..Released::nothing(self.team.clone()) };
            _ = self.relay.call(&self.region, calls::Release, released).await;
        }
    }

    /// Makes a call, and repeats it for as long as `convert` turns its error into one that is retried.
    async fn call<C: Rpc<Request: Clone> + Clone>(
        &self,
        call: C,
        request: C::Request,
        convert: impl Fn(CallError) -> Error,
    ) -> Result<C::Reply, Error> {
        let once = async || {
            let calling = self.window.run(self.relay.call(&self.region, call.clone(), request.clone()));
            calling.await.map_err(&convert).inspect_err(|error| {
                self.refusal.replace(if let Error::Refused(why) = error { Some(why.clone()) } else { None });
            })
        };
        let result = retry_forever(once).await;
        self.refusal.take();
        result
    }

    async fn send(&self, chunk: Bytes) -> Result<(), Error> {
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

    fn count(&self, read: &Bytes) {
        self.bytes_read.update(|bytes| bytes + read.len() as u64);
    }
}

impl Store for RemoteStore {
    async fn missing(&self, digests: &[Digest]) -> Result<Vec<Digest>, Error> {
        self.call(calls::MissingChunks { team: self.team.clone() }, digests.to_vec(), unavailable).await
    }

    async fn put(&self, chunk: Bytes) -> Result<(), Error> {
        let sent = (sunward_files::digest(&chunk), chunk.len() as u64);
        self.send(chunk).await.inspect(|()| self.sent.borrow_mut().push(sent))
    }

    async fn get(&self, digest: Digest) -> Result<Bytes, Error> {
        let convert = |error: CallError| match error.code() {
            ErrorCode::NotFound => Error::Missing(digest),
            _ => unavailable(error),
        };
        let chunk = self
            .call(
                calls::GetChunk { team: self.team.clone(), digest, residency: self.residency.clone() },
                (),
                convert,
            )
            .await?;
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
