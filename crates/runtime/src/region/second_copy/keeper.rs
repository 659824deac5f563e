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
use crate::relay::calls::{ReadCopy, WriteCopy};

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

    /// The numbers of the files of the region's copy, in rising order.
    pub async fn list(&self, region: &RegionName) -> Result<Vec<u64>, ApiError> {
        self.in_folder_of(region, numbers).await
    }

    /// Reads a piece of a file. It is empty at the end of the file.
    pub async fn read(&self, region: &RegionName, call: ReadCopy) -> Result<Bytes, ApiError> {
        self.in_folder_of(region, move |folder| {
            let mut file = File::open(folder.join(call.file.to_string()))?;
            let mut piece = Vec::new();
            file.seek(SeekFrom::Start(call.offset))?;
            file.take(PIECE_BYTES as u64).read_to_end(&mut piece)?;
            Ok(piece.into())
        })
        .await
    }

    /// Writes a piece durably. A repeated call writes the same bytes again. The error is `conflict` if the
    /// piece does not continue the newest file, and the sender must then begin another.
    pub async fn write(&self, region: &RegionName, call: WriteCopy, piece: Bytes) -> Result<(), ApiError> {
        self.in_folder_of(region, move |folder| write(folder, &call, &piece)).await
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

fn numbers(folder: &Path) -> io::Result<Vec<u64>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    let mut numbers: Vec<u64> = names.iter().filter_map(|name| name.to_str()?.parse().ok()).collect();
    numbers.sort();
    Ok(numbers)
}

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
