//! Readers for the files that people write or export: TOML, YAML and JSON documents, CSV tables, carbon
//! intensities, jobs files, and the histories of other schedulers.

pub mod carbon;
pub mod document;
pub mod import;
pub mod jobs;
pub mod table;
