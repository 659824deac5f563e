//! The second copy of a region's state database, which other regions keep and cannot read.
//!
//! A copy is a series of *files* on the keeper's disk, each a series of encrypted [blocks](block). A block holds
//! the latest changes. The first blocks of a file also hold the whole database between them, and once they
//! have arrived the older files are deleted. So no change waits behind a large transfer.
//!
//! | Module | Job |
//! |---|---|
//! | [`sender`] | Sends this region's changes to one keeper |
//! | [`keeper`] | Stores the copies of other regions |
//! | [`download`] | Fetches this region's copy back, for a restore |

mod block;
mod download;
mod keeper;
mod sender;

pub(super) use self::block::CopyKey;
pub(super) use self::download::download;
pub(super) use self::keeper::Keeper;
pub(super) use self::sender::Sender;

/// The most bytes of a file in one call, which is half of the NATS payload limit.
const PIECE_BYTES: usize = 512 << 10;
