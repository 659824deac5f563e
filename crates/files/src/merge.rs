//! Joins the parts of a gang into one file set.

use std::collections::BTreeMap;

use sunward_domain::FileSet;

use crate::manifest::{Entry, Manifest};
use crate::{Error, OUTPUT, Store, verify};

/// Applies each rank's changes and deletions to `base`, from which all of them started.
///
/// Two different changes to one checkpoint file are a conflict. Among outputs, where losing a result
/// would be worse, the later rank's file is kept beside the first as `NAME.rank-N`.
pub async fn merge(
    store: &impl Store,
    base: Option<FileSet>,
    parts: &[(u16, FileSet)],
) -> Result<FileSet, Error> {
    let merged = match parts {
        [(_, only)] => *only,
        _ => merge_many(store, base, parts).await?.save(store).await?,
    };
    verify(store, merged).await.map(|()| merged)
}

async fn merge_many(
    store: &impl Store,
    base: Option<FileSet>,
    parts: &[(u16, FileSet)],
) -> Result<Manifest, Error> {
    let mut merged = match base {
        Some(files) => Manifest::load(store, files).await?.0,
        None => Manifest::default(),
    };
    let mut changes = Changes::default();
    for (rank, files) in parts {
        let (part, _) = Manifest::load(store, *files).await?;
        let deleted =
            merged.0.keys().filter(|path| !part.0.contains_key(*path)).map(|path| (path.clone(), None));
        let written = part.0.iter().filter(|(path, entry)| merged.0.get(*path) != Some(entry));
        let written = written.map(|(path, entry)| (path.clone(), Some(entry.clone())));
        deleted.chain(written).try_for_each(|(path, entry)| changes.add(&merged, *rank, path, entry))?;
    }
    for (path, (_, entry)) in changes.0 {
        match entry {
            Some(entry) => merged.0.insert(path, entry),
            None => merged.0.remove(&path),
        };
    }
    // One rank may have deleted a folder in which another wrote.
    merged.check().map(|()| merged)
}

/// The new entry for each changed path, `None` if deleted, and the first rank to change it.
#[derive(Default)]
struct Changes(BTreeMap<String, (u16, Option<Entry>)>);

impl Changes {
    fn add(&mut self, base: &Manifest, rank: u16, path: String, entry: Option<Entry>) -> Result<(), Error> {
        let Some((first_rank, first)) = self.0.get(&path) else {
            self.0.insert(path, (rank, entry));
            return Ok(());
        };
        let is_output = path.strip_prefix(OUTPUT).is_some_and(|rest| rest.starts_with('/'));
        match (first, &entry) {
            (None, None) => Ok(()),
            (Some(first), Some(second)) if first.is_like(second) => Ok(()),
            (_, None) if is_output => Ok(()),
            (_, Some(Entry::File { .. } | Entry::Link { .. })) if is_output => {
                // An earlier attempt may have been given the same name.
                let names = std::iter::successors(Some(path), |name| Some(format!("{name}.rank-{rank}")));
                let unused =
                    names.skip(1).find(|name| !base.0.contains_key(name)).expect("names never run out");
                self.add(base, rank, unused, entry)
            }
            _ => Err(Error::Conflict { ranks: (*first_rank, rank), path }),
        }
    }
}
