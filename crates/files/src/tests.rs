use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use sunward_domain::FileSet;
use tempfile::TempDir;

use crate::format::{load_manifest, save_manifest};
use crate::manifest::{Entry, Folder, Manifest};
use crate::*;

/// A temporary folder that contains a test's stores and its ranks' folders.
struct Fixture(TempDir);

impl Fixture {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn store(&self, name: &str) -> FolderStore {
        FolderStore::open(self.path(name)).unwrap()
    }

    /// Runs a bash script in the folder `name`, and returns what it prints.
    #[track_caller]
    fn bash(&self, name: &str, script: &str) -> String {
        fs::create_dir_all(self.path(name)).unwrap();
        let output =
            Command::new("bash").args(["-ec", script]).current_dir(self.path(name)).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout.escape_ascii().to_string()
    }

    /// Creates and restores the folder `name`, as a node agent does before it starts a rank.
    async fn start(&self, name: &str, inputs: Option<FileSet>, from: Option<FileSet>, rank: u16) -> JobFiles {
        self.bash(name, "mkdir files");
        let job = JobFiles::new(&self.path(name), inputs);
        job.restore(&self.store("store"), from, rank, None).await.unwrap();
        self.bash(name, "mkdir -p files/checkpoint files/output");
        job
    }

    async fn snapshot(&self, job: &JobFiles) -> Snapshot {
        let store = self.store("store");
        job.snapshot(job.scan(Selection::Everything).await.unwrap(), &store, &store).await.unwrap()
    }

    /// Runs `script` as one rank, and stores its files.
    async fn attempt(&self, name: &str, from: Option<FileSet>, rank: u16, script: &str) -> FileSet {
        let job = self.start(name, None, from, rank).await;
        self.bash(name, script);
        let snapshot = self.snapshot(&job).await;
        assert_eq!(snapshot.unstored, []);
        snapshot.files
    }

    /// Runs a script on each rank, and merges their files.
    async fn gang(
        &self,
        from: Option<FileSet>,
        scripts: [&str; 2],
        conflicts: Conflicts,
    ) -> Result<FileSet, Error> {
        let mut parts = Vec::new();
        for (script, rank) in scripts.into_iter().zip(0..) {
            _ = fs::remove_dir_all(self.path("rank"));
            parts.push((rank, self.attempt("rank", from, rank, &format!("cd files; {script}")).await));
        }
        merge(&self.store("store"), from, &parts, conflicts).await
    }

    /// The path and content of each file in `files`, formatted as `a=1, b=2`.
    async fn texts(&self, files: FileSet) -> String {
        let mut texts = Vec::new();
        for (path, entry) in load_manifest(&self.store("store"), files).await.unwrap().entries {
            if let Some(content) = entry.content() {
                let chunk = self.store("store").get(content.chunks[0]).await.unwrap();
                texts.push(format!("{path}={}", str::from_utf8(&chunk).unwrap().trim().replace('\n', "+")));
            }
        }
        texts.join(", ")
    }

    async fn upload(&self, name: &str) -> Upload {
        upload(&self.path(name), &self.store("store")).await.unwrap()
    }
}

#[tokio::test]
async fn a_tree_arrives_with_its_names_links_modes_times_and_holes() {
    let fixture = Fixture::new();
    let make = r"cd files/checkpoint; mkdir -p empty 'a b/c'; head -c 1100000 /dev/urandom > big; ln big 'a b/same'
        touch nothing $'r\xff' 'r\xff' $'new\nline' $(printf '\x88\x9f%.0s' {1..127}); chmod 750 nothing
        ln -s big latest; ln -s /nowhere dangling; ln -s $'caf\xe9' latin
        printf x > sparse; truncate -s 100M sparse; printf y >> sparse; touch -d 1960-01-01 'r\xff'
        touch -d '2001-02-03 04:05:06.123456789' empty 'a b'; chmod 500 'a b'; chmod 1777 empty";
    let describe = r"cd files/checkpoint; find . -mindepth 1 -printf '%p %y %m %n %l %T@\n' | LC_ALL=C sort
        sha256sum big sparse; chmod -R u+w .";
    let files = fixture.attempt("from", None, 0, make).await;

    fixture.start("to", None, Some(files), 0).await;

    assert_eq!(fixture.bash("to", describe), fixture.bash("from", describe));
    assert!(fixture.path("to/files/checkpoint/sparse").metadata().unwrap().blocks() < 100);
}

#[tokio::test]
async fn a_path_longer_than_the_kernel_takes_is_kept_and_one_past_our_limit_is_named() {
    let fixture = Fixture::new();
    let descend = |levels| {
        format!(
            "cd files/output; name=$(printf 'd%.0s' {{1..200}}); for _ in {{1..{levels}}}; do mkdir -p $name; cd $name; done"
        )
    };
    let job = fixture.start("from", None, None, 0).await;
    fixture.bash("from", &format!("{}; echo kept > file", descend(30)));
    fixture.bash("from", &format!("{}; echo lost > file", descend(90)));

    let snapshot = fixture.snapshot(&job).await;
    fixture.start("to", None, Some(snapshot.files), 0).await;

    assert_eq!(fixture.bash("to", &format!("{}; cat file", descend(30))), "kept\\n");
    assert!(matches!(&snapshot.unstored[..], [file] if file.to_string().ends_with("longer than 16 KiB")));
}

#[tokio::test]
async fn no_path_in_a_manifest_reaches_outside_its_folder() {
    let fixture = Fixture::new();
    let outside = format!("output/{}", fixture.path("escaped").display());
    let paths = [
        "output/../../escaped",
        &outside,
        "output/link/escaped",
        "",
        "output//escaped",
        "output/..\x002fescaped",
    ];
    for path in paths {
        let folder = Entry::Folder(Folder::default());
        let link = Entry::Link { target: "..".into(), modified: None };
        let entries =
            [("output".into(), folder.clone()), ("output/link".into(), link), (path.into(), folder)].into();
        let files = save_manifest(Manifest { entries, ..Manifest::default() }, &fixture.store("store"))
            .await
            .unwrap();

        let restored =
            download(&fixture.store("store"), files, OUTPUT, &[(WORKDIR, "workdir")], &fixture.path("to"))
                .await
                .map(drop);

        assert!(matches!(restored, Err(Error::BadManifest(_))), "{path}: {restored:?}");
        assert!(!fixture.path("escaped").exists());
        assert!(!fixture.path("to").exists());
    }
}

#[tokio::test]
async fn a_name_that_is_too_long_for_a_disk_is_restored_under_a_shorter_one() {
    let fixture = Fixture::new();
    let names =
        ["output".to_owned(), format!("output/{}a", "x".repeat(300)), format!("output/{}b", "x".repeat(300))];
    let entries = names.map(|name| (name, Entry::Folder(Folder::default()))).into();
    let files =
        save_manifest(Manifest { entries, ..Manifest::default() }, &fixture.store("store")).await.unwrap();

    download(&fixture.store("store"), files, OUTPUT, &[(WORKDIR, "workdir")], &fixture.path("to"))
        .await
        .unwrap();

    assert_eq!(fixture.path("to").read_dir().unwrap().count(), 2);
}

#[tokio::test]
async fn a_damaged_chunk_is_neither_restored_nor_copied() {
    let fixture = Fixture::new();
    let files = fixture.attempt("from", None, 0, "printf good > files/checkpoint/weights").await;
    fs::write(fixture.path(&format!("store/{}", digest(b"good"))), "evil").unwrap();

    let restored =
        download(&fixture.store("store"), files, CHECKPOINT, &[(WORKDIR, "workdir")], &fixture.path("to"))
            .await
            .map(drop);

    assert!(matches!(restored, Err(Error::Damaged(_))));
    assert!(matches!(
        copy(&fixture.store("store"), &fixture.store("far"), files).await,
        Err(Error::Damaged(_))
    ));
    assert!(matches!(verify(&fixture.store("far"), files).await, Err(Error::Missing(_))));
}

#[tokio::test]
async fn only_missing_chunks_move_and_a_restored_file_is_read_again_only_if_it_changes() {
    let fixture = Fixture::new();
    let first = fixture
        .attempt("first", None, 0, "cd files/checkpoint; printf frozen > frozen; printf old > head")
        .await;
    copy(&fixture.store("store"), &fixture.store("far"), first).await.unwrap();
    let job = fixture.start("second", None, Some(first), 0).await;
    fs::remove_file(fixture.path(&format!("store/{}", digest(b"frozen")))).unwrap();
    fixture.bash("second", "printf new > files/checkpoint/head");

    let files = fixture.snapshot(&job).await.files;
    copy(&fixture.store("store"), &fixture.store("far"), files).await.unwrap();

    assert!(verify(&fixture.store("store"), files).await.is_err());
    download(&fixture.store("far"), files, CHECKPOINT, &[(WORKDIR, "workdir")], &fixture.path("to"))
        .await
        .unwrap();
    assert_eq!(fixture.bash("to", "cat frozen head"), "frozennew");
}

#[tokio::test]
async fn changes_to_the_working_directory_are_kept_except_environments_and_ignored_paths() {
    let fixture = Fixture::new();
    let project =
        "mkdir -p src old; echo code > src/train.py; echo a > config; echo b > old/gone; echo c > same
        echo outputs > .gitignore; printf 'scratch\r\n!.cache\r\n' > .sunwardignore";
    fixture.bash("project", project);
    let inputs = Some(fixture.upload("project").await.files);
    let job = fixture.start("first", inputs, None, 0).await;
    let work = "cd work; mkdir -p outputs src/__pycache__ env scratch .cache; rm -r old; echo z > config; echo c > same
        for file in outputs/model src/__pycache__/x env/pyvenv.cfg scratch/x .cache/kept; do echo new > $file; done";
    fixture.bash("first", work);

    let files = fixture.snapshot(&job).await.files;
    fixture.start("second", inputs, Some(files), 0).await;

    assert_eq!(
        fixture.texts(files).await,
        "workdir/.cache/kept=new, workdir/config=z, workdir/outputs/model=new"
    );
    assert_eq!(
        fixture.bash("second/work", "echo * src/*; cat config"),
        "config outputs same src src/train.py\\nz\\n"
    );
    fixture.bash("second/work", "[ outputs/model -nt src/train.py ]");
    let fetched =
        download(&fixture.store("store"), files, OUTPUT, &[(WORKDIR, "workdir")], &fixture.path("fetched"))
            .await
            .unwrap();
    assert_eq!(fetched.ignored, ["env", "scratch", "src/__pycache__"]);
}

#[tokio::test]
async fn a_download_makes_links_to_the_jobs_folders_relative_and_keeps_an_output_named_workdir() {
    let fixture = Fixture::new();
    let script = "echo model > work/best; mkdir files/output/workdir; cd files/output; echo w > w
        ln -s /sunward/a-1/files/output/w workdir/final; ln -s /sunward/a-1/work/best best";
    let files = fixture.attempt("job", None, 0, script).await;

    let fetched =
        download(&fixture.store("store"), files, OUTPUT, &[(WORKDIR, "workdir")], &fixture.path("to"))
            .await
            .unwrap();

    assert_eq!(fetched.beside, [(WORKDIR, "workdir-2".into())]);
    assert_eq!(fixture.bash("to", "cat workdir/final best"), "w\\nmodel\\n");
}

#[tokio::test]
async fn a_gang_commits_every_ranks_changes_and_deletions() {
    let fixture = Fixture::new();
    let before = "cd files; mkdir checkpoint/{old,used}; for file in old/a used/a config; do echo 1 > checkpoint/$file; done";
    let base = fixture.attempt("base", None, 0, before).await;
    let scripts = [
        "cd checkpoint; rm -r old used; echo 0 > shard-0; echo 7 > step",
        "cd checkpoint; echo 1 > used/b; echo 1 > shard-1; echo 7 > step",
    ];

    let merged = fixture.gang(Some(base), scripts, Conflicts::Refuse).await.unwrap();

    let expected = ["config=1", "shard-0=0", "shard-1=1", "step=7", "used/b=1"];
    assert_eq!(fixture.texts(merged).await, expected.map(|text| format!("checkpoint/{text}")).join(", "));
}

#[tokio::test]
async fn two_different_changes_to_one_checkpoint_file_fail_a_commit_that_refuses_them() {
    let fixture = Fixture::new();
    let scripts = ["echo 7 > checkpoint/step", "echo 8 > checkpoint/step"];

    let conflict = fixture.gang(None, scripts, Conflicts::Refuse).await.unwrap_err();
    let both = fixture.gang(None, scripts, Conflicts::KeepBoth).await.unwrap();

    assert!(matches!(conflict, Error::Conflict { path, ranks: (0, 1) } if path == "checkpoint/step"));
    assert_eq!(fixture.texts(both).await, "checkpoint/step=7, checkpoint/step.rank-1=8");
}

#[tokio::test]
async fn each_rank_gets_its_own_version_of_an_output_back_however_often_the_gang_resumes() {
    let fixture = Fixture::new();
    let mut files = None;
    for attempt in 1..=3 {
        let [first, second] = ["a", "b"].map(|rank| format!("echo {rank}{attempt} >> output/metrics"));
        files = Some(fixture.gang(files, [&first, &second], Conflicts::Refuse).await.unwrap());
    }

    assert_eq!(
        fixture.texts(files.unwrap()).await,
        "output/metrics=a1+a2+a3, output/metrics.rank-1=b1+b2+b3"
    );
}

#[tokio::test]
async fn a_file_and_a_folder_of_one_name_are_both_kept_under_names_that_a_disk_takes() {
    let fixture = Fixture::new();
    let long = "n".repeat(255);
    let file = format!("echo f >> output/{long}");
    let folder = format!("mkdir -p output/{long}; echo d >> output/{long}/in");
    for (scripts, name) in [([&*file, &*folder], "one"), ([&*folder, &*file], "other")] {
        let first = fixture.gang(None, scripts, Conflicts::Refuse).await.unwrap();
        let second = fixture.gang(Some(first), scripts, Conflicts::Refuse).await.unwrap();

        download(&fixture.store("store"), second, OUTPUT, &[(WORKDIR, "workdir")], &fixture.path(name))
            .await
            .unwrap();

        assert_eq!(fixture.bash(name, "ls | wc -l; grep -rh . | sort | xargs"), "2\\nd d f f\\n");
    }
}

#[tokio::test]
async fn an_upload_follows_gits_rules_unless_it_has_its_own_and_never_holds_credentials() {
    let fixture = Fixture::new();
    let repository = "mkdir -p .git/info job/{data,.venv,.sunward}; echo .env > .gitignore; echo notes > .git/info/exclude
        cd job; echo .venv/ > .gitignore; for file in train.py .env notes data/big .venv/x .sunward/client.json; do echo x > $file; done";
    fixture.bash("repository", repository);

    let by_git = fixture.upload("repository/job").await;
    fixture.bash("repository/job", "echo data/ > .sunwardignore");
    let by_its_own = fixture.upload("repository/job").await;

    assert_eq!(fixture.texts(by_git.files).await, ".gitignore=.venv/, data/big=x, train.py=x");
    assert_eq!(by_git.ignored, [".env", ".venv", "notes"]);
    assert_eq!(by_its_own.ignored, ["data"]);
}

#[tokio::test]
async fn an_upload_names_each_link_that_will_dangle() {
    let fixture = Fixture::new();
    let links = "mkdir src data; touch src/a; echo data > .gitignore; ln -s src good; ln -s ../good/a src/chained
        ln -s .. out; ln -s $PWD/src absolute; ln -s data ignored; ln -s loop loop; ln -s ../project/src around";
    fixture.bash("project", links);
    symlink(OsStr::from_bytes(b"caf\xe9"), fixture.path("project/latin")).unwrap();

    let dangling: BTreeMap<_, _> = fixture.upload("project").await.dangling.into_iter().collect();

    assert_eq!(
        dangling.keys().collect::<Vec<_>>(),
        ["absolute", "around", "ignored", "latin", "loop", "out"]
    );
    assert_eq!(dangling["latin"], "caf\\xe9");
}

/// A store that records the progress of a transfer, as the total bytes and the bytes done.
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
    let fixture = Fixture::new();
    let store = Counting(fixture.store("store"), Cell::default());
    fixture.bash(
        "job",
        "mkdir checkpoint output; head -c 3M /dev/zero > checkpoint/zeros; printf 12345 > output/result",
    );

    let files = upload(&fixture.path("job"), &store).await.unwrap().files;
    assert_eq!(store.1.get(), (files.bytes, files.bytes));

    download(&store, files, OUTPUT, &[(WORKDIR, "workdir")], &fixture.path("to")).await.unwrap();
    assert_eq!(store.1.get(), (5, 5));
}
