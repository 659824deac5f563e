//! Tests of the commands' output on a terminal and in a pipe.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use nix::fcntl::{F_SETFD, F_SETFL, FdFlag, OFlag, fcntl};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use unicode_width::UnicodeWidthStr;

use crate::fleet::*;

const ROWS: u16 = 12;
const JOBS: &str = "submit,runtime_s,gpus\n2027-01-04 09:00,60,1\n";

/// A command whose output and errors go to a pseudo-terminal.
struct OnTerminal {
    child: Child,
    master: File,
    shown: Vec<u8>,
}

impl OnTerminal {
    fn start(mut command: Command, columns: u16, variables: &[(&str, &str)]) -> Self {
        let size = nix::pty::Winsize { ws_row: ROWS, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        let terminal = nix::pty::openpty(Some(&size), None).unwrap();
        fcntl(&terminal.master, F_SETFD(FdFlag::FD_CLOEXEC)).unwrap();
        fcntl(&terminal.master, F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        command.env_remove("NO_COLOR").env_remove("COLUMNS").env_remove("LINES").env("TERM", "xterm");
        command
            .envs(variables.iter().copied())
            .stdout(terminal.slave.try_clone().unwrap())
            .stderr(terminal.slave);
        Self { child: command.spawn().unwrap(), master: terminal.master.into(), shown: Vec::new() }
    }

    fn read(&mut self) -> String {
        _ = self.master.read_to_end(&mut self.shown);
        text(&self.shown).replace("\r\n", "\n")
    }

    /// Waits until the latest complete frame contains `wanted`, and returns that frame.
    #[track_caller]
    fn await_frame(&mut self, wanted: &str) -> String {
        eventually(wanted, || {
            let shown = self.read();
            let frame = shown.rsplit_once("\x1b[J")?.0.rsplit_once("\x1b[H")?.1;
            frame.contains(wanted).then(|| frame.replace("\x1b[2K", ""))
        })
    }

    fn finish(&mut self) -> String {
        eventually("the command's end", || {
            self.read();
            self.child.try_wait().unwrap()
        });
        self.read()
    }
}

impl Drop for OnTerminal {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn shown(fleet: &Fleet, words: &str, columns: u16, variables: &[(&str, &str)]) -> String {
    OnTerminal::start(fleet.command(words), columns, variables).finish()
}

fn widest(text: &str) -> usize {
    text.lines().map(str::width).max().unwrap()
}

#[test]
fn tables_fit_a_terminal_and_a_pipe_gets_them_whole() {
    let fleet = Fleet::start();
    let name = "学習".repeat(25);
    let id = fleet.submit(&format!("--hold --name {name}"), &"echo a long command; ".repeat(9));

    for words in ["list", &format!("status {id}"), "fleet", "plan"] {
        for (columns, variable, room) in [(50, "", 50), (80, "", 80), (200, "60", 60)] {
            let table = shown(&fleet, words, columns, &[("NO_COLOR", "1"), ("COLUMNS", variable)]);
            assert!(widest(&table) <= room, "{table}");
        }
    }
    let list = shown(&fleet, "list", 60, &[]);
    assert!(list.contains(&format!("{id}  学習")), "{list}");
    assert!(list.contains('…'), "{list}");
    assert_eq!(shown(&fleet, &format!("status {id}"), 60, &[]).matches('学').count(), 25);
    assert!(succeeded(fleet.command("list").env("COLUMNS", "60").output().unwrap()).contains(&name));
}

#[test]
fn colour_is_for_terminals_that_want_it() {
    let fleet = Fleet::start();
    fleet.submit("--hold", "true");

    for words in ["list", "status tokyo-1", "status tokyo-9", "list --help", "list --wrong"] {
        assert!(shown(&fleet, words, 80, &[("NO_COLOR", "")]).contains("\x1b[0m"), "{words}");
        for variable in [("NO_COLOR", "1"), ("TERM", "dumb")] {
            assert!(!shown(&fleet, words, 80, &[variable, ("CI", "1")]).contains('\x1b'), "{words}");
        }
        let piped = fleet.command(words).env("TERM", "xterm").output().unwrap();
        assert!(![piped.stdout, piped.stderr].concat().contains(&0x1b), "{words}");
    }
}

#[test]
fn a_name_or_an_argument_cannot_drive_the_terminal() {
    let fleet = Fleet::start();
    fleet.submit(&format!("--hold --name {}", "\x1b]0;<b>\x07".repeat(9)), "true");

    assert!(shown(&fleet, "list", 60, &[]).contains("\\u{1b}]0;<b>"));
    for words in ["list", "status tokyo-1", "status \x1b]0;<b>\x07"] {
        let printed = shown(&fleet, words, 60, &[]);
        assert!(!printed.contains("\x1b]"), "{printed:?}");
        assert!(!printed.contains('\x07'), "{printed:?}");
    }
}

#[test]
fn times_are_local_for_people_even_within_a_reason_and_utc_in_json() {
    let fleet = Fleet::start();
    let year = chrono::Datelike::year(&chrono::Utc::now()) + 2;
    let id = fleet.submit(&format!("--begin {year}-01-01T00:00:00Z"), "true");
    let in_tokyo = |words: &str| succeeded(fleet.command(words).env("TZ", "JST-9").output().unwrap());

    for words in ["list", &format!("status {id}"), &format!("explain {id}")] {
        assert!(in_tokyo(words).contains(&format!("before {year}-01-01 09:00:00")), "{}", in_tokyo(words));
    }
    assert!(in_tokyo("list --json").contains(&format!("before {year}-01-01T00:00:00.000Z")));
}

#[test]
fn a_transfer_shows_its_progress_on_a_terminal_alone() {
    let fleet = Fleet::start();
    fleet.write("work/data", &"x".repeat(3 << 20));

    let submitted = shown(&fleet, "submit --workdir work -- true", 80, &[]);
    fleet.run("--workdir work", "head -c 2M data > $SUNWARD_OUTPUT_DIR/data");
    let fetched = shown(&fleet, "fetch tokyo-2", 80, &[]);

    assert!(submitted.contains("Uploading"), "{submitted:?}");
    assert!(submitted.contains("of 3.00 MiB"), "{submitted:?}");
    assert!(fetched.contains("Fetching"), "{fetched:?}");
    assert!(fetched.contains("of 2.00 MiB"), "{fetched:?}");
    let piped = fleet.command("submit --workdir work -- true").env("TERM", "xterm").output().unwrap();
    assert_eq!([text(&piped.stdout), text(&piped.stderr)], ["tokyo-3\n", ""]);
}

#[test]
fn a_watch_fits_the_screen_outlasts_an_outage_and_gives_the_screen_back() {
    let fleet = Fleet::start();
    let mut watch = OnTerminal::start(fleet.command("list --watch"), 60, &[("NO_COLOR", "1")]);
    watch.await_frame("no jobs");

    fleet.submit("--hold --array 0-599", "true");
    let frame = watch.await_frame("and over 243 newer");
    assert!(frame.lines().count() < usize::from(ROWS), "{frame}");
    assert!(widest(&frame) <= 60, "{frame}");

    fleet.signal("region/tokyo", Signal::SIGSTOP);
    assert!(watch.await_frame("is not responding").contains("tokyo-1.0"));
    fleet.signal("region/tokyo", Signal::SIGKILL);
    fleet.ok("cancel tokyo-1");
    assert!(!watch.await_frame("no jobs").contains("is not responding"));

    kill(Pid::from_raw(watch.child.id() as i32), Signal::SIGINT).unwrap();
    let all = watch.finish();
    assert!(all.starts_with("\x1b[?1049h"), "{all:?}");
    assert!(all.ends_with("\x1b[?7h\x1b[?1049l"), "{all:?}");
}

#[test]
fn a_watch_of_all_jobs_follows_the_newest() {
    let fleet = Fleet::start();
    fleet.submit("--hold --array 0-599", "true");
    let mut watch = OnTerminal::start(fleet.command("list --watch --all"), 80, &[]);
    watch.await_frame("tokyo-1.599");

    let id = fleet.submit("--hold", "true");

    assert!(watch.await_frame(&id).contains("and over 243 older"));
}

#[test]
fn a_watch_gives_a_pipe_each_change_and_ends_with_its_reader() {
    let fleet = Fleet::start();
    let mut watch = fleet.command("list --watch --json").stdout(Stdio::piped()).spawn().unwrap();
    let mut lists = BufReader::new(watch.stdout.take().unwrap()).lines().map(|line| json(&line.unwrap()));
    assert_eq!(lists.next().unwrap().to_string(), "[]");

    let id = fleet.submit("--hold", "true");

    assert_eq!(lists.next().unwrap()[0]["id"], id);
    drop(lists);
    assert_eq!(eventually("the watch's end", || watch.try_wait().unwrap()).code(), Some(141));
}

#[test]
fn every_command_is_quiet_on_a_closed_pipe() {
    let fleet = Fleet::start();
    let hours = (0..96).map(|hour| format!("2027-01-0{} {:02}:00Z,{hour}\n", 1 + hour / 24, hour % 24));
    fleet.write("gpus.csv", &format!("time,gpus\n{}", hours.collect::<String>()));
    fleet.write("jobs.csv", JOBS);
    let silent = fleet.submit("", "sleep 600");

    for words in [
        "--help",
        "run --help",
        "schema job",
        "completions bash",
        "list",
        "fleet --json",
        "audit",
        "events -f",
        &format!("logs -f {silent}"),
        "forecast predict gpus.csv --model seasonal-naive",
        "import jobs.csv --out /proc/self/fd/1",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = fleet.command(words).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), text(&output.stderr)), (Some(141), String::new()), "{words}");
    }
}

#[test]
fn an_output_file_may_be_standard_output_and_then_has_that_to_itself() {
    let folder = Fleet::unstarted(&[("jobs.csv", JOBS), ("all.csv", "before\n")]);
    folder.ok("import jobs.csv --out plain.csv");
    let import = || folder.command("import jobs.csv --out /proc/self/fd/1");

    let piped = succeeded(import().output().unwrap());
    let added = import().stdout(File::options().append(true).open(folder.path("all.csv")).unwrap()).output();

    assert_eq!(piped, folder.read("plain.csv"));
    assert_eq!(folder.read("all.csv"), format!("before\n{piped}"));
    assert!(text(&added.unwrap().stderr).contains("1 jobs"));
}
