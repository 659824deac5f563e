//! The rules by which a sweep keeps or deletes each object of a store.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use sunward_domain::{Digest, FileSet, JobId, TeamName};

/// What an object in a store is, as its path shows.
#[derive(Debug, Clone, Copy)]
pub enum Object<'a> {
    Chunk {
        team: &'a str,
        digest: &'a str,
    },
    LogPage {
        job: &'a str,
    },
    /// An object of a kind that this version does not write. It is never deleted.
    Unknown,
}

/// The objects that some region needs, which a sweep must keep.
#[derive(Debug, Default)]
pub struct Marks(HashSet<u64>);

#[derive(Hash)]
enum Mark<'a> {
    FileSet { team: &'a str, root: Digest, bytes: u64 },
    Chunk { team: &'a str, digest: &'a str },
    AllChunks { team: &'a str },
    Logs { job: &'a str },
}

impl Marks {
    pub fn keep_chunk(&mut self, team: &TeamName, digest: Digest) {
        self.add(Mark::Chunk { team: team.as_str(), digest: &digest.to_string() });
    }

    pub fn keep_logs(&mut self, job: &JobId) {
        self.add(Mark::Logs { job: &job.to_string() });
    }

    pub(super) fn keep_team(&mut self, team: &TeamName) {
        self.add(Mark::AllChunks { team: team.as_str() });
    }

    /// Records that a region has listed a file set, and returns whether it is new in this round.
    pub(super) fn add_file_set(&mut self, team: &TeamName, files: FileSet) -> bool {
        self.add(Mark::FileSet { team: team.as_str(), root: files.root, bytes: files.bytes })
    }

    pub fn keeps(&self, object: Object) -> bool {
        match object {
            Object::Chunk { team, digest } => {
                self.has(Mark::Chunk { team, digest }) || self.has(Mark::AllChunks { team })
            }
            Object::LogPage { job } => self.has(Mark::Logs { job }),
            Object::Unknown => true,
        }
    }

    fn add(&mut self, mark: Mark) -> bool {
        self.0.insert(fingerprint(mark))
    }

    fn has(&self, mark: Mark) -> bool {
        self.0.contains(&fingerprint(mark))
    }
}

/// The objects that the last sweep found unmarked, and that nobody has accessed since. The next sweep deletes
/// those that are still unmarked.
///
/// One sweep is not enough, because an upload or a copy writes its chunks before any job refers to them.
/// Objects are identified by a `path`, which may be any value that is unique within the store.
#[derive(Default)]
pub struct Condemned {
    unmarked: HashSet<u64>,
    /// The chunks that the quick round in progress may delete.
    released: HashSet<u64>,
}

impl Condemned {
    /// Records an access to an object, which then survives the next sweep. The driver must call this for
    /// every read, write and existence check, and must not answer one between [`Self::should_delete`] and the
    /// deletion.
    pub fn spare(&mut self, path: impl Hash) {
        let key = fingerprint(path);
        self.unmarked.remove(&key);
        self.released.remove(&key);
    }

    pub fn release(&mut self, path: impl Hash) {
        self.released.insert(fingerprint(path));
    }

    /// Decides whether a quick round deletes a chunk that it has released.
    pub fn should_delete_released(&mut self, path: impl Hash, object: Object, marks: &Marks) -> bool {
        self.released.remove(&fingerprint(path)) && !marks.keeps(object)
    }

    /// Decides whether this sweep deletes an object. An object that is unmarked for the first time is
    /// condemned.
    pub fn should_delete(&mut self, path: impl Hash, object: Object, marks: &Marks) -> bool {
        let key = fingerprint(path);
        let was_condemned = self.unmarked.remove(&key);
        if marks.keeps(object) {
            return false;
        }
        if !was_condemned {
            self.unmarked.insert(key);
        }
        was_condemned
    }
}

/// An eight-byte hash that represents a value in a set, because a store may have millions of objects.
fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
