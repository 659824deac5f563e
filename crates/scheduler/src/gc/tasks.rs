//! The work that the collector gives its driver, and the events that the driver reports back.

use sunward_domain::{Digest, FileSet, RegionName, TeamName};

use super::released::Released;
use super::sweep::Marks;
use crate::region::{Kept, KeptRequest};

/// Work for the driver. One task runs at a time, and the driver answers each with exactly one [`Event`].
#[derive(Debug)]
pub enum Task {
    /// Ask a region for one page of what it needs. The answer is [`Event::Kept`] or
    /// [`Event::RegionUnavailable`].
    ListKept(RegionName, KeptRequest),
    /// Read a file set's manifest from this region's store. The answer is [`Event::Manifest`].
    ReadManifest(TeamName, FileSet),
    /// List the store, and delete each object for which `Condemned::should_delete` is true. The answer is
    /// [`Event::SweepEnded`], whether or not the sweep succeeded.
    Sweep(Marks),
    /// Pass each chunk to `Condemned::release`. The answer is [`Event::Condemned`].
    Condemn(Vec<Released>),
    /// Delete each of the chunks for which `Condemned::should_delete_released` is true, and each of the logs
    /// that is not marked. The answer is [`Event::SweepEnded`].
    Delete(Vec<Released>, Marks),
}

#[derive(Debug)]
pub enum Event {
    Kept(Kept),
    /// The region did not answer, or answered with an error.
    RegionUnavailable,
    Manifest(ManifestRead),
    Condemned,
    SweepEnded,
    /// This may arrive at any time, and answers no task.
    Released(Released),
    /// The store has refused a write for want of room. This may arrive at any time too.
    StoreFull,
}

/// The result of reading a file set's manifest.
#[derive(Debug)]
pub enum ManifestRead {
    /// Every chunk of the file set, including the chunks of the manifest.
    Chunks(Vec<Digest>),
    /// The file set is not in this store. Regions also list file sets that are only in other stores.
    Missing,
    /// The manifest is in the store, but is damaged or in an unknown format.
    Unreadable,
    StoreUnavailable,
}
