use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use sunward_domain::FileSet;
use tempfile::TempDir;

use crate::manifest::{Content, Entry, Manifest};
use crate::*;

struct Bench(TempDir);

impl Bench {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn store(&self, name: &str) -> FolderStore {
        FolderStore::open(self.path(name)).unwrap()
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    async fn snapshot(&self, name: &str, selection: Selection) -> FileSet {
        snapshot(&self.path(name), selection, &self.store("store")).await.unwrap().unwrap()
    }

    async fn texts(&self, files: FileSet) -> BTreeMap<String, String> {
        let mut texts = BTreeMap::new();
        for (path, entry) in Manifest::load(&self.store("store"), files).await.unwrap().0.0 {
            if let Some(content) = entry.content() {
                let chunk = self.store("store").get(content.chunks[0]).await.unwrap();
                texts.insert(path, String::from_utf8(chunk.into()).unwrap());
            }
        }
        texts
    }

    /// Two ranks that start from the same checkpoint.
    async fn gang(&self) -> FileSet {
        self.write("base/checkpoint/old", "old");
        self.write("base/checkpoint/config", "same");
        self.write("base/output/result.rank-1", "earlier");
        let base = self.snapshot("base", Selection::Everything).await;
        for rank in ["0", "1"] {
            restore(&self.store("store"), base, None, &self.path(rank)).await.unwrap();
        }
        base
    }

    async fn merge(&self, base: FileSet) -> Result<FileSet, Error> {
        let parts = [
            (0, self.snapshot("0", Selection::Everything).await),
            (1, self.snapshot("1", Selection::Everything).await),
        ];
        merge(&self.store("store"), Some(base), &parts).await
    }
}

fn texts<const N: usize>(pairs: [(&str, &str); N]) -> BTreeMap<String, String> {
    pairs.map(|(path, text)| (path.into(), text.into())).into()
}

#[tokio::test]
async fn empty_folders_links_modes_and_times_arrive_the_same() {
    let bench = Bench::new();
    let large: Vec<u8> = (0..2 * CHUNK_BYTES + 7).map(|index| (index % 251) as u8).collect();
    bench.write("from/checkpoint/weights", &large);
    bench.write("from/checkpoint/nothing", "");
    bench.write("from/checkpoint/a b/run.sh", "#!/bin/sh");
    fs::set_permissions(bench.path("from/checkpoint/a b/run.sh"), fs::Permissions::from_mode(0o750)).unwrap();
    fs::create_dir(bench.path("from/checkpoint/empty")).unwrap();
    symlink("weights", bench.path("from/checkpoint/latest")).unwrap();
    symlink("/nowhere", bench.path("from/checkpoint/dangling")).unwrap();

    let files = bench.snapshot("from", Selection::Everything).await;
    copy(&bench.store("store"), &bench.store("far"), files).await.unwrap();
    restore(&bench.store("far"), files, None, &bench.path("to")).await.unwrap();

    assert_eq!(bench.snapshot("to", Selection::Everything).await, files);
    assert_eq!(fs::read(bench.path("to/checkpoint/latest")).unwrap(), large);
    assert_eq!(fs::read_link(bench.path("to/checkpoint/dangling")).unwrap(), PathBuf::from("/nowhere"));
    assert_eq!(
        fs::metadata(bench.path("to/checkpoint/a b/run.sh")).unwrap().permissions().mode() & 0o777,
        0o750
    );
    assert!(bench.path("to/checkpoint/empty").is_dir());
}

#[tokio::test]
async fn no_path_in_a_manifest_reaches_outside_its_folder() {
    let bench = Bench::new();
    let file =
        Entry::File { content: Content { mode: 0o644, bytes: 0, chunks: Vec::new() }, modified_ms: None };
    let outside = bench.path("escaped").to_str().unwrap().to_owned();
    for path in ["../escaped", &outside, "folder/../../escaped", "link/escaped", "", "folder//escaped"] {
        let link = Entry::Link { target: "..".into() };
        let entries = [("folder".into(), Entry::Folder), ("link".into(), link), (path.into(), file.clone())];
        let files = Manifest(entries.into()).save(&bench.store("store")).await.unwrap();

        let restored = restore(&bench.store("store"), files, None, &bench.path("to")).await;

        assert!(matches!(restored, Err(Error::BadManifest(_))), "{path}: {restored:?}");
        assert!(!bench.path("escaped").exists() && !bench.path("to").exists());
    }
}

#[tokio::test]
async fn a_damaged_chunk_is_neither_restored_nor_copied() {
    let bench = Bench::new();
    bench.write("from/checkpoint/weights", "good");
    let files = bench.snapshot("from", Selection::Everything).await;
    bench.write(&format!("store/{}", digest(b"good")), "evil");

    assert!(matches!(
        restore(&bench.store("store"), files, None, &bench.path("to")).await,
        Err(Error::Damaged(_))
    ));
    assert!(matches!(copy(&bench.store("store"), &bench.store("far"), files).await, Err(Error::Damaged(_))));
    assert!(matches!(verify(&bench.store("far"), files).await, Err(Error::Missing(_))));
}

#[tokio::test]
async fn only_missing_chunks_move() {
    let bench = Bench::new();
    bench.write("from/checkpoint/frozen", "frozen");
    copy(&bench.store("store"), &bench.store("far"), bench.snapshot("from", Selection::Everything).await)
        .await
        .unwrap();
    bench.write("from/checkpoint/head", "trained");
    let files = bench.snapshot("from", Selection::Everything).await;
    fs::remove_file(bench.path(&format!("store/{}", digest(b"frozen")))).unwrap();

    copy(&bench.store("store"), &bench.store("far"), files).await.unwrap();

    verify(&bench.store("far"), files).await.unwrap();
}

#[tokio::test]
async fn a_gang_commits_every_ranks_changes_and_deletions() {
    let bench = Bench::new();
    let base = bench.gang().await;
    fs::remove_file(bench.path("0/checkpoint/old")).unwrap();
    for rank in ["0", "1"] {
        bench.write(&format!("{rank}/checkpoint/shard-{rank}"), rank);
        bench.write(&format!("{rank}/checkpoint/step"), "7");
        bench.write(&format!("{rank}/output/result"), rank);
    }

    let merged = bench.merge(base).await.unwrap();

    let expected = [
        ("checkpoint/config", "same"),
        ("checkpoint/shard-0", "0"),
        ("checkpoint/shard-1", "1"),
        ("checkpoint/step", "7"),
        ("output/result", "0"),
        ("output/result.rank-1", "earlier"),
        ("output/result.rank-1.rank-1", "1"),
    ];
    assert_eq!(bench.texts(merged).await, texts(expected));
}

#[tokio::test]
async fn two_different_changes_to_one_path_fail_the_commit() {
    let bench = Bench::new();
    let base = bench.gang().await;
    bench.write("0/checkpoint/step", "7");
    bench.write("1/checkpoint/step", "8");

    let conflict = bench.merge(base).await.unwrap_err();

    assert!(matches!(conflict, Error::Conflict { path, ranks: (0, 1) } if path == "checkpoint/step"));
}

#[tokio::test]
async fn a_workdir_leaves_out_what_is_ignored_and_any_credentials() {
    let bench = Bench::new();
    for name in ["train.py", ".env.example", "data/big", ".git/HEAD", ".sunward/client.json"] {
        bench.write(&format!("work/{name}"), "x");
    }
    bench.write("work/.sunwardignore", "data/");

    let files = bench.snapshot("work", Selection::Workdir).await;

    assert_eq!(
        bench.texts(files).await,
        texts([(".env.example", "x"), (".sunwardignore", "data/"), ("train.py", "x")])
    );
}

#[tokio::test]
async fn an_output_whose_name_is_not_text_is_kept_under_a_near_one() {
    use std::os::unix::ffi::OsStrExt;
    let bench = Bench::new();
    bench.write("job/output/x", "kept");
    fs::rename(
        bench.path("job/output/x"),
        bench.path("job/output").join(std::ffi::OsStr::from_bytes(b"caf\xe9")),
    )
    .unwrap();

    let files = bench.snapshot("job", Selection::Outputs).await;

    assert_eq!(bench.texts(files).await, texts([("output/caf\\xe9", "kept")]));
}

/// Keeps how many bytes it was told to expect, and how many have passed.
struct Counting(FolderStore, Cell<(u64, u64)>);

impl Store for Counting {
    async fn missing(&self, digests: &[Digest]) -> Result<Vec<Digest>, Error> {
        self.0.missing(digests).await
    }

    async fn put(&self, chunk: Bytes) -> Result<(), Error> {
        self.0.put(chunk).await
    }

    async fn get(&self, digest: Digest) -> Result<Bytes, Error> {
        self.0.get(digest).await
    }

    fn report(&self, progress: Progress) {
        self.1.update(|(total, done)| match progress {
            Progress::Began { bytes } => (bytes, 0),
            Progress::Advanced { bytes } => (total, done + bytes),
        });
    }
}

#[tokio::test]
async fn progress_reaches_its_total_even_when_chunks_repeat_or_only_a_part_is_restored() {
    let bench = Bench::new();
    let store = Counting(bench.store("store"), Cell::default());
    bench.write("job/checkpoint/zeros", vec![0; 3 << 20]);
    bench.write("job/output/result", "12345");

    let files = snapshot(&bench.path("job"), Selection::Everything, &store).await.unwrap().unwrap();
    assert_eq!(store.1.get(), (files.bytes, files.bytes));

    restore(&store, files, Some(OUTPUT), &bench.path("to")).await.unwrap();
    assert_eq!(store.1.get(), (5, 5));
}
