//! The rules that exclude paths of a working directory from an upload or from a job's results.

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
/// Names that are never uploaded: Git's folder, and the folder in which a local fleet keeps its credentials.
pub(crate) const NEVER_UPLOADED: [&str; 2] = [".git", ".sunward"];
/// The names of environment and cache folders. They are excluded from results because a job recreates them
/// wherever it runs.
const ENVIRONMENT_FOLDERS: [&str; 9] = [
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
/// Names of entries that mark the folder containing them as an environment or a cache.
const ENVIRONMENT_MARKERS: [&str; 3] = ["pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"];

/// The ignore patterns that apply in one folder. Patterns from the folder's own ignore file take precedence
/// over those from its ancestors.
#[derive(Clone, Default)]
pub(crate) struct Patterns(Option<Arc<Level>>);

/// The patterns of one ignore file, linked to those of the enclosing folders.
struct Level {
    patterns: Arc<Gitignore>,
    above: Patterns,
}

impl Patterns {
    fn with(self, patterns: Arc<Gitignore>) -> Self {
        Self(Some(Arc::new(Level { patterns, above: self })))
    }

    /// Whether the patterns exclude `path`. Returns `Some(false)` if a `!` line re-includes the path, and
    /// `None` if no line matches it.
    fn ignores(&self, path: &Path, is_folder: bool) -> Option<bool> {
        let mut levels = std::iter::successors(self.0.as_ref(), |level| level.above.0.as_ref());
        levels.find_map(|level| match level.patterns.matched(path, is_folder) {
            Match::None => None,
            found => Some(found.is_ignore()),
        })
    }
}

/// The ignore rules of one folder tree, either for an upload or for a job's results.
pub(crate) struct IgnoreRules {
    root: PathBuf,
    is_upload: bool,
    /// The names of the ignore files to look for in each folder. Only the first one that exists is read.
    files: &'static [&'static str],
    /// The patterns that come from ignore files outside the root.
    pub outer: Patterns,
    /// The text and compiled patterns of each folder's ignore file. They are cached because a running job's
    /// folders are scanned repeatedly.
    compiled: HashMap<String, (Vec<u8>, Arc<Gitignore>)>,
}

impl IgnoreRules {
    /// The rules for uploading `root`, an absolute path. Git's ignore files apply unless `root` has a
    /// `.sunwardignore`.
    pub fn for_upload(root: &Path) -> Self {
        let own = Self { is_upload: true, ..Self::for_results(root) };
        if root.join(OWN_FILE).exists() {
            return own;
        }
        Self { files: &[OWN_FILE, GIT_FILE], outer: of_repository(root), ..own }
    }

    /// The rules for a job's results. Git's ignore files never apply, because they typically list exactly the
    /// files that a run produces.
    pub fn for_results(root: &Path) -> Self {
        Self {
            root: root.into(),
            is_upload: false,
            files: &[OWN_FILE],
            outer: Patterns::default(),
            compiled: HashMap::new(),
        }
    }

    /// Returns the patterns that apply inside the folder at `place`: `outer`, plus the folder's own ignore
    /// file if one is among its entries' `names`.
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
        self.verdict(patterns, place, is_folder).unwrap_or(by_default)
    }

    /// Whether a folder is excluded from results because its entries' `names` mark it as an environment or a
    /// cache. A pattern that matches the folder overrides this rule.
    pub fn ignores_for_content(&self, patterns: &Patterns, place: &str, names: &[String]) -> bool {
        let is_marked = names.iter().any(|name| ENVIRONMENT_MARKERS.contains(&name.as_str()));
        !self.is_upload && is_marked && self.verdict(patterns, place, true).is_none()
    }

    /// The patterns' verdict on `place`, or `None` if no pattern matches it.
    fn verdict(&self, patterns: &Patterns, place: &str, is_folder: bool) -> Option<bool> {
        if patterns.0.is_none() { None } else { patterns.ignores(&self.root.join(place), is_folder) }
    }
}

pub(crate) fn is_environment_or_cache(name: &str) -> bool {
    ENVIRONMENT_FOLDERS.contains(&name)
}

/// Compiles the text of an ignore file in `folder`. Invalid lines are skipped, as Git skips them.
fn compile(folder: &Path, text: &[u8]) -> Arc<Gitignore> {
    let mut builder = GitignoreBuilder::new(folder);
    for line in sunward_formats::document::decode(text).0.lines() {
        _ = builder.add_line(None, line);
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty()).into()
}

/// The Git ignore patterns that reach `root` from outside it: the user's global excludes, the repository's
/// `info/exclude`, and each `.gitignore` between the repository's top and `root`.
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
