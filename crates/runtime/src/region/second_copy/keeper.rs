//! The files in which this region keeps the second copies of other regions.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use sunward_domain::RegionName;
use sunward_files::make_private_folder;
use sunward_protocol::api::{ApiError, ErrorCode};

use super::PIECE_BYTES;
use crate::region::storage::meter::disk_of;
use crate::relay::calls::{ListCopy, ReadCopy, WriteCopy};
use crate::relay::{Call, Rpc};

/// The copies' folder within the state folder. It has a subfolder for each region.
const FOLDER: &str = "copies/v1";
/// The free space below which no copy is written, so that this region's own database keeps its room.
const LEAST_FREE_BYTES: u64 = 8 << 20;

pub(crate) struct Keeper {
    folder: PathBuf,
}

impl Keeper {
    pub fn new(state: &Path) -> Self {
        Self { folder: state.join(FOLDER) }
    }

    /// Answers a call about the copy of `region`, which is the caller.
    pub async fn answer(&self, region: &RegionName, call: Call, body: Bytes) -> Result<Bytes, ApiError> {
        match call {
            Call::ListCopy => {
                ListCopy.answer(body, async |_, ()| self.in_folder_of(region, numbers).await).await
            }
            Call::ReadCopy(call) => {
                call.answer(body, async |call, ()| {
                    self.in_folder_of(region, move |folder| read(folder, &call)).await
                })
                .await
            }
            Call::WriteCopy(call) => {
                call.answer(body, async |call, piece: Bytes| {
                    self.in_folder_of(region, move |folder| write(folder, &call, &piece)).await
                })
                .await
            }
            _ => Err(ErrorCode::InvalidRequest.because("the call is not about a second copy")),
        }
    }

    async fn in_folder_of<T: Send + 'static>(
        &self,
        region: &RegionName,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T, ApiError> {
        let folder = self.folder.join(region.as_str());
        let done =
            tokio::task::spawn_blocking(move || make_private_folder(&folder).and_then(|()| work(&folder)));
        done.await.expect("a panic ends the process").map_err(|error| match error.kind() {
            ErrorKind::NotFound => ErrorCode::Conflict.because("the copy has changed"),
            _ => ErrorCode::Unavailable.because(format!("its disk failed: {error}")),
        })
    }
}

/// The numbers of the copy's files, in rising order.
fn numbers(folder: &Path) -> io::Result<Vec<u64>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    let mut numbers: Vec<u64> = names.iter().filter_map(|name| name.to_str()?.parse().ok()).collect();
    numbers.sort();
    Ok(numbers)
}

/// Reads a piece of a file. It is empty at the end of the file.
fn read(folder: &Path, call: &ReadCopy) -> io::Result<Bytes> {
    let mut file = File::open(folder.join(call.file.to_string()))?;
    let mut piece = Vec::new();
    file.seek(SeekFrom::Start(call.offset))?;
    file.take(PIECE_BYTES as u64).read_to_end(&mut piece)?;
    Ok(piece.into())
}

/// Writes a piece durably. A repeated call writes the same bytes again. The error is `NotFound` if the piece does
/// not continue the newest file, and the sender must then begin another.
fn write(folder: &Path, call: &WriteCopy, piece: &[u8]) -> io::Result<()> {
    let numbers = numbers(folder)?;
    let path = |number: u64| folder.join(number.to_string());
    if numbers.last() > Some(&call.file) {
        return Err(ErrorKind::NotFound.into());
    }
    if disk_of(folder).is_some_and(|disk| disk.free < LEAST_FREE_BYTES) {
        return Err(ErrorKind::StorageFull.into());
    }
    let file = File::options().write(true).create(call.offset == 0).truncate(false).open(path(call.file))?;
    if file.metadata()?.len() < call.offset {
        return Err(ErrorKind::NotFound.into());
    }
    file.write_all_at(piece, call.offset)?;
    file.sync_data()?;
    if call.offset == 0 {
        File::open(folder)?.sync_all()?;
    }
    let is_replaced =
        |number: &u64| call.replaces_from.is_some_and(|first| (first..call.file).contains(number));
    numbers.into_iter().filter(is_replaced).try_for_each(|number| fs::remove_file(path(number)))
}
