//! The location of a region's store, and the means to open it.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, RetryConfig};
use sunward_domain::{Digest, RegionName, TeamName};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum StoreLocation {
    Folder(PathBuf),
    Bucket(String),
}

impl StoreLocation {
    /// The location of `region`'s store: a subfolder of `store` with the region's name, so that regions can
    /// share a folder or a bucket.
    pub fn of(region: &RegionName, store: &str) -> Self {
        if store.starts_with('/') {
            Self::Folder(PathBuf::from(store).join(region.as_str()))
        } else {
            Self::Bucket(format!("{}/{region}", store.trim_end_matches('/')))
        }
    }

    /// Opens the store. A folder must already exist, and a bucket's credentials come from the environment.
    pub fn open(&self) -> object_store::Result<Arc<dyn ObjectStore>> {
        match self {
            Self::Folder(folder) => Ok(Arc::new(
                LocalFileSystem::new_with_prefix(folder)?.with_fsync(true).with_automatic_cleanup(true),
            )),
            Self::Bucket(url) => open_bucket(url),
        }
    }
}

impl fmt::Display for StoreLocation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(f),
            Self::Bucket(url) => url.fmt(f),
        }
    }
}

fn open_bucket(url: &str) -> object_store::Result<Arc<dyn ObjectStore>> {
    sunward_connection::install_tls();
    let (scheme, location) = url.split_once("://").unwrap_or_default();
    let (bucket, path) = location.split_once('/').unwrap_or_default();
    // Few retries are needed here, because callers have their own retries and timeouts.
    let retry =
        RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(10), ..RetryConfig::default() };
    let objects: Box<dyn ObjectStore> = match scheme {
        "s3" => Box::new(AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry).build()?),
        "gs" => Box::new(
            GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket).with_retry(retry).build()?,
        ),
        _ => {
            Box::new(MicrosoftAzureBuilder::from_env().with_container_name(bucket).with_retry(retry).build()?)
        }
    };
    Ok(Arc::new(PrefixStore::new(objects, path)))
}

pub(crate) fn chunk_path(team: &TeamName, digest: Digest) -> Path {
    format!("v1/{team}/chunks/{:02x}/{digest}", digest.0[0]).into()
}
