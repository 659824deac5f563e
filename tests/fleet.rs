//! A test harness that starts `sunward up`, and drives it through the command line as a user would.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

pub const SUNWARD: &str = env!("CARGO_BIN_EXE_sunward");
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// The default test topology. Tokyo owns two nodes, Oslo owns one, and Lima can only rent.
pub const TOPOLOGY: &str = r#"
[[region]]
name = "tokyo"
timezone = "Asia/Tokyo"
cluster = [{ name = "tokyo-a", purchase = "owned", gpu_model = "H100", gpus_per_node = 8, nodes = 2 }]

[[region]]
name = "oslo"
timezone = "Europe/Oslo"
cluster = [{ name = "oslo-a", purchase = "owned", gpu_model = "H100", gpus_per_node = 8, nodes = 1 }]

[[region]]
name = "lima"
timezone = "America/Lima"
cluster = [{ name = "lima-spot", purchase = "spot", gpu_model = "H100", gpus_per_node = 8, nodes = 2, usd_per_gpu_hour = 2, boot = "1s" }]
"#;

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize().unwrap()
}

/// Creates a folder that both the test and its jobs can reach. Jobs cannot see the host's /tmp, and
/// under root they run as other users, who may not be able to read the checkout.
pub fn shared_folder() -> TempDir {
    let parent = if nix::unistd::geteuid().is_root() { "/var/cache" } else { env!("CARGO_TARGET_TMPDIR") };
    tempfile::Builder::new().prefix("sunward-test-").tempdir_in(parent).unwrap()
}

/// Reports a skipped test, bypassing the harness's output capture. Under `make test-full` it fails
/// the test instead.
pub fn skip(why: &str) {
    assert!(std::env::var_os("SUNWARD_TEST_FULL").is_none(), "{why}");
    print_uncaptured(&format!("SKIPPED: {why}"));
}

/// Returns `has_it`, which is whether the machine has a capability that CI may lack. If not, the
/// test is reported as skipped, or fails under `make test-full`.
pub fn host_has(what: &str, has_it: bool) -> bool {
    assert!(has_it || std::env::var_os("SUNWARD_TEST_HOST").is_none(), "this test needs {what}");
    if !has_it {
        print_uncaptured(&format!("SKIPPED: a test needs {what}; run `make test-full`"));
    }
    has_it
}

/// Returns whether a program that CI installs is present, and reports a skipped test if not.
pub fn has_program(name: &str) -> bool {
    let is_there = Command::new(name).arg("--version").output().is_ok();
    if !is_there {
        skip(&format!("a test needs {name}; run scripts/install-page-tools.sh as root"));
    }
    is_there
}

pub fn is_root() -> bool {
    host_has("root", nix::unistd::geteuid().is_root())
}

pub fn can_mount() -> bool {
    let has_namespace =
        || Command::new("unshare").args(["--mount", "true"]).output().unwrap().status.success();
    is_root() && host_has("the right to mount", has_namespace())
}

/// Runs a bash script, asserts that it succeeds, and returns its trimmed output.
#[track_caller]
pub fn bash(script: &str) -> String {
    succeeded(Command::new("bash").args(["-euc", script]).stdin(Stdio::null()).output().unwrap())
        .trim()
        .into()
}

pub fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// Returns the folder of real traces and their checks. If none is configured, this reports a
/// skipped test.
pub fn traces() -> Option<PathBuf> {
    let folder = std::env::var_os("SUNWARD_TRACES").filter(|folder| !folder.is_empty());
    if folder.is_none() {
        print_uncaptured(
            "SKIPPED: the real traces are not in this repository; name their folder with TRACES=DIR",
        );
    }
    folder.map(PathBuf::from)
}

pub fn print_uncaptured(message: &str) {
    std::io::stderr().write_all(format!("\n*** {message} ***\n").as_bytes()).unwrap();
}

#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < WAIT_TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(40));
    }
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

#[track_caller]
pub fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{}\n{}{}", output.status, text(&output.stdout), text(&output.stderr));
    text(&output.stdout)
}

pub fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", pid.trim())).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Summarises each attempt's region and outcome, as in `tokyo migrated, oslo running`.
pub fn attempts_of(status: &Value) -> String {
    let attempt = |attempt: &Value| {
        format!(
            "{} {}",
            attempt["region"].as_str().unwrap(),
            attempt["outcome"].as_str().unwrap_or("running")
        )
    };
    status["attempts"].as_array().unwrap().iter().map(attempt).collect::<Vec<_>>().join(", ")
}

/// Returns the first of 20 free ports. They lie below the ranges that jobs and the kernel use, and
/// differ between test processes.
pub fn free_ports() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    loop {
        let block = (std::process::id() % 1000 * 37) as u16 + TAKEN.fetch_add(1, Ordering::Relaxed);
        let first = 10_000 + block % 550 * 20;
        if (first..first + 20).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok()) {
            return first;
        }
    }
}

pub struct Fleet {
    home: TempDir,
    pub port: u16,
    /// The client file for commands to use. With `None`, they discover the running `up`.
    pub client: Option<PathBuf>,
    pub more_flags: &'static str,
    up: Option<Child>,
}

impl Fleet {
    /// Starts the default fleet with the planner off, so that a job moves only when the test moves
    /// it.
    pub fn start() -> Self {
        Self::with_policy("planner.enabled = false")
    }

    pub fn with_policy(policy: &str) -> Self {
        Self::with_files(&[("topology.toml", TOPOLOGY), ("policy.toml", policy)])
    }

    pub fn with_files(files: &[(&str, &str)]) -> Self {
        let mut fleet = Self::unstarted(files);
        fleet.bring_up();
        fleet
    }

    pub fn unstarted(files: &[(&str, &str)]) -> Self {
        let fleet =
            Self { home: shared_folder(), port: free_ports(), client: None, more_flags: "", up: None };
        // Jobs write to this folder, and may run as other users.
        fs::set_permissions(fleet.home.path(), fs::Permissions::from_mode(0o777)).unwrap();
        files.iter().for_each(|(name, content)| fleet.write(name, content));
        fleet
    }

    pub fn bring_up(&mut self) {
        _ = fs::remove_file(self.path("fleet/client.json"));
        // Omit the files on a second `up`, which must remember them.
        let files = if self.path("fleet/sites").exists() {
            ""
        } else {
            "--topology topology.toml --policy policy.toml"
        };
        let mut up =
            self.command(&format!("up {files} --dir fleet --port {} {}", self.port, self.more_flags));
        up.env("AGENT_SECRET", "hunter2").stderr(fs::File::create(self.path("up.log")).unwrap());
        let mut up = up.spawn().unwrap();
        eventually("the fleet", || {
            assert!(up.try_wait().unwrap().is_none(), "{}", self.read("up.log"));
            self.path("fleet/client.json").exists().then_some(())
        });
        self.up = Some(up);
    }

    pub fn end_up(&mut self, signal: Signal) {
        if let Some(mut up) = self.up.take() {
            kill(Pid::from_raw(up.id() as i32), signal).unwrap();
            up.wait().unwrap();
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn write(&self, name: &str, content: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn write_program(&self, name: &str, content: &str) {
        self.write(name, content);
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// Builds a `sunward` command, splitting `words` at whitespace for its arguments.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(SUNWARD);
        command.args(words.split_whitespace()).current_dir(self.home.path()).stdin(Stdio::null());
        command.env("XDG_STATE_HOME", self.home.path()).env_remove("SUNWARD_CLIENT");
        command.envs(self.client.iter().map(|file| ("SUNWARD_CLIENT", file)));
        command
    }

    pub fn command_as(&self, client: &str, words: &str) -> Command {
        let mut command = self.command(words);
        command.env("SUNWARD_CLIENT", self.path(&format!("fleet/clients/{client}.json")));
        command
    }

    #[track_caller]
    pub fn ok(&self, words: &str) -> String {
        succeeded(self.command(words).output().unwrap())
    }

    /// Runs a command that must fail, and returns its standard error.
    #[track_caller]
    pub fn refused(&self, words: &str) -> String {
        let output = self.command(words).output().unwrap();
        assert!(!output.status.success(), "{}", text(&output.stdout));
        assert!(output.stdout.is_empty(), "{}", text(&output.stdout));
        text(&output.stderr)
    }

    /// Submits a bash script and returns the job's id. In the script, `$TEST` is a folder that is
    /// shared with the test.
    #[track_caller]
    pub fn submit(&self, flags: &str, script: &str) -> String {
        let mut command = self.command(&format!("submit {flags} --env TEST={}", self.home.path().display()));
        succeeded(command.args(["--", "bash", "-c", script]).output().unwrap()).trim().into()
    }

    pub fn status(&self, id: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("status {id} --json"))).unwrap()
    }

    pub fn attempts(&self, id: &str) -> String {
        attempts_of(&self.status(id))
    }

    /// Returns the exit code of `sunward wait`.
    #[track_caller]
    pub fn wait(&self, id: &str) -> i32 {
        let mut wait = self.command(&format!("wait {id}")).stderr(Stdio::null()).spawn().unwrap();
        eventually(&format!("{id} to end"), || wait.try_wait().unwrap()).code().unwrap()
    }

    pub fn logs(&self, id: &str) -> String {
        self.ok(&format!("logs {id}"))
    }

    #[track_caller]
    pub fn await_log(&self, id: &str, wanted: &str) {
        eventually(&format!("{id} to say {wanted:?}"), || self.logs(id).contains(wanted).then_some(()));
    }

    #[track_caller]
    pub fn await_file(&self, name: &str) -> String {
        eventually(name, || Some(self.read(name)).filter(|content| !content.is_empty()))
    }

    pub fn pids(&self) -> serde_json::Map<String, Value> {
        eventually("pids.json", || serde_json::from_str(&self.read("fleet/pids.json")).ok())
    }

    /// Sends a signal to the process that has this name in `pids.json`.
    /// After `SIGSTOP` it waits until every thread has stopped, because on a busy machine some keep running.
    pub fn signal(&self, process: &str, signal: Signal) {
        let pid = self.pids()[process].as_i64().unwrap() as i32;
        kill(Pid::from_raw(pid), signal).unwrap();
        if signal == Signal::SIGSTOP {
            eventually("the process to stop", || {
                fs::read_dir(format!("/proc/{pid}/task"))
                    .unwrap()
                    .filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("status")).ok())
                    .all(|status| status.contains("State:\tT"))
                    .then_some(())
            });
        }
    }

    pub fn reclaim_a_node(&self) {
        self.operate(&format!("reclaim {}", self.cluster(2)["leases"][0].as_str().unwrap()));
    }

    /// Preempts every job in Tokyo, by submitting a short job of a higher class that needs all its
    /// GPUs.
    pub fn preempt_tokyo(&self) {
        self.submit("--class development --nodes 2 --gpus 8", "true");
    }

    /// Fetches a job's files into the folder `out`, runs a bash script there, and returns the
    /// script's output.
    #[track_caller]
    pub fn in_fetched(&self, words: &str, script: &str) -> String {
        let out = self.path("out").display().to_string();
        bash(&format!("chmod -R u+w {out} 2>/dev/null || true; rm -rf {out}"));
        self.ok(&format!("fetch {words} --out out"));
        bash(&format!("cd {out}; {script}"))
    }

    /// Returns the status of the first cluster of the region with this index in the topology.
    pub fn cluster(&self, region: usize) -> Value {
        json(&self.ok("fleet --json"))["regions"][region]["clusters"][0].clone()
    }

    /// Runs a bash script as a job, asserts that it succeeds, and returns its log.
    #[track_caller]
    pub fn run(&self, flags: &str, script: &str) -> String {
        let id = self.submit(flags, script);
        assert_eq!(self.wait(&id), 0, "{}: {}", self.status(&id)["reason"], self.logs(&id));
        self.logs(&id)
    }

    /// Runs a command that must fail with the given client file, and returns its standard error.
    #[track_caller]
    pub fn refused_to(&self, client: &str, words: &str) -> String {
        let output = self.command_as(client, words).output().unwrap();
        assert!(!output.status.success(), "{}", text(&output.stdout));
        text(&output.stderr)
    }

    #[track_caller]
    pub fn operate(&self, words: &str) -> String {
        succeeded(self.command_as("operator", words).output().unwrap())
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for log in fs::read_dir(self.path("fleet/logs")).into_iter().flatten().flatten() {
                let content = fs::read_to_string(log.path()).unwrap_or_default();
                let is_trouble =
                    |line: &&str| ["WARN", "ERR", "panic", "error"].iter().any(|word| line.contains(word));
                content
                    .lines()
                    .filter(is_trouble)
                    .take(10)
                    .for_each(|line| eprintln!("{}: {line}", log.file_name().display()));
            }
        }
        self.end_up(Signal::SIGTERM);
    }
}
