//! Which paths of a working directory are left out of an upload, or out of a job's results.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::cursor::Cursor;
use crate::names;

const OWN_FILE: &str = ".sunwardignore";
const GIT_FILE: &str = ".gitignore";
const MAX_FILE_BYTES: u64 = 1 << 20;
/// Version control, and the folder in which a local fleet keeps its credentials.
pub(crate) const NEVER_UPLOADED: [&str; 2] = [".git", ".sunward"];
/// Environments and caches, which a job makes again wherever it runs.
const NOT_RESULTS: [&str; 9] = [
    ".venv",
    "node_modules",
    "__pycache__",
    ".cache",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
    ".ipynb_checkpoints",
    ".tox",
];
/// A folder that holds one of these is an environment or a cache, whatever its name.
const MARKS_OF_NO_RESULT: [&str; 3] = ["pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"];

/// The patterns that hold in one folder: those of its own file, and then those of the folders above.
#[derive(Clone, Default)]
pub(crate) struct Patterns(Option<Arc<Level>>);

struct Level {
    patterns: Arc<Gitignore>,
    above: Patterns,
}

impl Patterns {
    fn with(self, patterns: Arc<Gitignore>) -> Self {
        Self(Some(Arc::new(Level { patterns, above: self })))
    }

    /// `Some(false)` if a `!` line takes the path back in, and `None` if no line names it.
    fn ignores(&self, path: &Path, is_folder: bool) -> Option<bool> {
        let mut levels = std::iter::successors(self.0.as_ref(), |level| level.above.0.as_ref());
        levels.find_map(|level| match level.patterns.matched(path, is_folder) {
            Match::None => None,
            found => Some(found.is_ignore()),
        })
    }
}

pub(crate) struct IgnoreRules {
    root: PathBuf,
    is_upload: bool,
    /// The files that are read in each folder. The first that is there counts.
    files: &'static [&'static str],
    /// The patterns that hold from above the root.
    pub outer: Patterns,
    /// Each folder's file as it was last read, since a running job's folders are scanned again and again.
    compiled: HashMap<String, (Vec<u8>, Arc<Gitignore>)>,
}

impl IgnoreRules {
    /// Git's rules hold unless `root`, which is absolute, has a `.sunwardignore`.
    pub fn for_upload(root: &Path) -> Self {
        let own = Self { is_upload: true, ..Self::for_results(root) };
        if root.join(OWN_FILE).exists() {
            return own;
        }
        Self { files: &[OWN_FILE, GIT_FILE], outer: of_repository(root), ..own }
    }

    /// Git's rules never hold here, since they are written to name exactly what a run produces.
    pub fn for_results(root: &Path) -> Self {
        let (outer, compiled) = (Patterns::default(), HashMap::new());
        Self { root: root.into(), is_upload: false, files: &[OWN_FILE], outer, compiled }
    }

    /// The patterns that hold inside the folder at `place`, which has entries of these `names`.
    pub fn enter(&mut self, cursor: &mut Cursor, place: &str, names: &[String], outer: Patterns) -> Patterns {
        let Some(file) = self.files.iter().find(|file| names.iter().any(|name| name == *file)) else {
            return outer;
        };
        let mut text = Vec::new();
        _ = cursor
            .file(&names::join(place, file))
            .and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut text));
        if self.compiled.get(place).is_none_or(|(known, _)| *known != text) {
            let patterns = compile(&self.root.join(place), &text);
            self.compiled.insert(place.into(), (text, patterns));
        }
        outer.with(self.compiled[place].1.clone())
    }

    pub fn ignores(&self, patterns: &Patterns, place: &str, is_folder: bool) -> bool {
        let (_, name) = names::split(place);
        if self.is_upload && NEVER_UPLOADED.contains(&name) {
            return true;
        }
        let by_default = !self.is_upload && is_folder && is_environment_or_cache(name);
        self.named(patterns, place, is_folder).unwrap_or(by_default)
    }

    /// Whether a folder that no pattern names is left out for what it holds.
    pub fn ignores_for_content(&self, patterns: &Patterns, place: &str, names: &[String]) -> bool {
        let is_marked = names.iter().any(|name| MARKS_OF_NO_RESULT.contains(&name.as_str()));
        !self.is_upload && is_marked && self.named(patterns, place, true).is_none()
    }

    fn named(&self, patterns: &Patterns, place: &str, is_folder: bool) -> Option<bool> {
        patterns.0.as_ref().and_then(|_| patterns.ignores(&self.root.join(place), is_folder))
    }
}

pub(crate) fn is_environment_or_cache(name: &str) -> bool {
    NOT_RESULTS.contains(&name)
}

/// A line that is no pattern is passed over, as git does.
fn compile(folder: &Path, text: &[u8]) -> Arc<Gitignore> {
    let mut builder = GitignoreBuilder::new(folder);
    for line in sunward_formats::document::decode(text).0.lines() {
        _ = builder.add_line(None, line);
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty()).into()
}

/// What git ignores in `root` by files outside it: the user's own, the repository's, and those of the folders between.
fn of_repository(root: &Path) -> Patterns {
    let Some(top) = root.ancestors().find(|folder| folder.join(".git").exists()) else {
        return Patterns::default();
    };
    let mut between: Vec<_> = root.ancestors().skip(1).take_while(|folder| folder.starts_with(top)).collect();
    between.reverse();
    let shared =
        ignore::gitignore::gitconfig_excludes_path().into_iter().chain([top.join(".git/info/exclude")]);
    let files = shared
        .map(|file| (top, file))
        .chain(between.into_iter().map(|folder| (folder, folder.join(GIT_FILE))));
    files
        .filter_map(|(folder, file)| Some(compile(folder, &std::fs::read(file).ok()?)))
        .fold(Patterns::default(), Patterns::with)
}
