use std::collections::{BTreeMap, BTreeSet};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

const SETTLE: Duration = Duration::seconds(5);
/// The polling interval, in milliseconds.
const POLL_INTERVAL: i64 = 25;

/// A scripted sequence of changes to a job's files. Times are in milliseconds.
#[derive(Default)]
struct Script {
    now: i64,
    changes: Vec<Change>,
    /// The path, opening time and closing time of each file that the job holds open.
    open: Vec<(String, i64, i64)>,
    /// When each save began and ended.
    saves: Vec<(i64, i64)>,
}

impl Script {
    fn change(&mut self, path: &str, kind: ChangeKind, bytes: u64) {
        let is_text = !naming::is_save(path) && !path.ends_with(".db");
        self.changes.push(Change {
            path: path.into(),
            at: Duration::from_millis(self.now),
            kind,
            bytes,
            is_text,
        });
    }

    fn sleep(&mut self, millis: i64) {
        self.now += millis;
    }

    fn write(&mut self, path: &str) {
        self.change(path, ChangeKind::Written, 1000);
    }

    /// Writes a file in two halves, `millis` apart, and keeps it open in between.
    fn write_slowly(&mut self, path: &str, millis: i64) {
        self.change(path, ChangeKind::Written, 500);
        self.open.push((path.into(), self.now, self.now + millis));
        self.sleep(millis);
        self.change(path, ChangeKind::Grown, 1000);
    }

    fn save(&mut self, write: impl FnOnce(&mut Self)) {
        let began = self.now;
        write(self);
        self.saves.push((began, self.now));
    }

    /// Adds a background activity that runs every `every` milliseconds, from the start of the script to its
    /// current end.
    fn meanwhile(&mut self, every: i64, mut act: impl FnMut(&mut Self, u64)) {
        let end = std::mem::take(&mut self.now);
        for count in 1..=(end / every) as u64 {
            act(self, count);
            self.now = count as i64 * every;
        }
        self.now = end;
        self.changes.sort_by_key(|change| change.at);
    }

    /// The changes that a poll at `until` would find after a poll at `after`: the last change to each file.
    fn changes_in(&self, after: i64, until: i64) -> Vec<Change> {
        let index = |time| self.changes.partition_point(|change| change.at.millis() <= time);
        let mut latest: BTreeMap<&String, (usize, Change)> = BTreeMap::new();
        for (order, change) in self.changes[index(after)..index(until)].iter().enumerate() {
            let earlier = latest.get(&change.path).map(|(_, earlier)| earlier.kind);
            let kind = earlier.filter(|_| change.kind == ChangeKind::Grown).unwrap_or(change.kind);
            latest.insert(&change.path, (order, Change { kind, ..change.clone() }));
        }
        latest.into_values().collect::<BTreeMap<_, _>>().into_values().collect()
    }

    /// Polls until `end`. Returns the detector, and the times at which the files were settled.
    fn watch(&self, end: i64) -> (SaveDetector, Vec<i64>) {
        let mut detector = SaveDetector::new(SETTLE, false, 0);
        let mut settled = Vec::new();
        for now in (0..end).step_by(POLL_INTERVAL as usize) {
            let is_open = |path: &str| {
                self.open.iter().any(|(own, from, to)| own == path && (*from..*to).contains(&now))
            };
            detector.observe(Duration::from_millis(now), &self.changes_in(now - POLL_INTERVAL, now), is_open);
            settled.extend(detector.saves().settled().map(|_| now));
        }
        (detector, settled)
    }

    fn is_saving_at(&self, time: i64) -> bool {
        self.saves.iter().any(|(began, ended)| (*began..*ended).contains(&time))
    }

    /// The numbers of the saves that were detected, counting from 1. Panics if the files ever settled during
    /// a save.
    #[track_caller]
    fn saves_detected(&self) -> BTreeSet<usize> {
        let (_, settled) = self.watch(self.now);
        assert_eq!(settled.iter().find(|time| self.is_saving_at(**time)), None, "{:?}", self.saves);
        settled
            .iter()
            .map(|time| self.saves.iter().filter(|(_, ended)| ended <= time).count())
            .filter(|count| *count > 0)
            .collect()
    }

    fn is_settled_if_killed_at(&self, time: i64) -> bool {
        let (mut detector, _) = self.watch(time);
        let last_poll = (time - 1) / POLL_INTERVAL * POLL_INTERVAL;
        detector
            .finish(Duration::from_millis(time), &self.changes_in(last_poll, time), false)
            .settled()
            .is_some()
    }
}

/// A script of ten saves, with `pause` milliseconds of training before each and after the last.
fn training(pause: i64, mut save: impl FnMut(&mut Script, u32)) -> Script {
    let mut script = Script::default();
    for number in 1..=10 {
        script.sleep(pause);
        script.save(|script| save(script, number));
    }
    script.sleep(pause);
    script
}

#[test]
fn rare_saves_are_all_detected_and_frequent_ones_from_the_second() {
    for name in ["model.pt", "step-N/model.pt", "epoch=N-val_loss=0.N1.ckpt", "model_N00.pt"] {
        let saving_every =
            |pause| training(pause, |script, number| script.write(&name.replace('N', &number.to_string())));

        assert_eq!(saving_every(6000).saves_detected(), (1..=10).collect(), "{name}");
        assert_eq!(saving_every(100).saves_detected(), (2..=10).collect(), "{name}");
    }
}

#[test]
fn a_file_that_is_open_has_not_settled_however_long_the_pause_in_it() {
    let mut script = training(10_000, |script, _| script.write_slowly("model.pt", 60_000));
    script.meanwhile(2000, |script, _| script.write("status.json"));

    assert_eq!(script.saves_detected().len(), 10);
}

#[test]
fn logs_of_every_kind_hold_back_no_more_than_the_first_saves() {
    for name in ["train.log", "runs/events.out.tfevents.1.host", "progress", "metrics.csv", "study.db"] {
        let mut script = training(10_000, |script, _| script.write("model.pt"));
        script.meanwhile(100, |script, count| {
            script.change(name, if count == 1 { ChangeKind::Written } else { ChangeKind::Grown }, count)
        });
        script.open.push((name.into(), 0, i64::MAX));

        assert!(script.saves_detected().is_superset(&(2..=10).collect()), "{name}");
    }
}

#[test]
fn samples_under_ever_new_names_hold_saves_back_for_a_minute_at_most() {
    let mut script = training(20_000, |script, _| script.write("model.pt"));
    script.meanwhile(500, |script, count| script.write(&format!("samples/{count}.png")));

    assert_eq!(script.saves_detected(), (3..=10).collect());
}

#[test]
fn a_progress_file_a_plot_and_samples_do_not_keep_a_save_of_several_files_from_settling() {
    // Each of the three background files delays detection by up to its own period, so some saves are missed
    // at the shortest pause.
    for (pause, least) in [(3000, 3), (10_000, 10), (30_000, 10)] {
        let mut script = training(pause, |script, _| {
            script.write("model.pt");
            script.sleep(200);
            script.write("optimizer.pt");
        });
        script.meanwhile(200, |script, _| script.write("progress.json"));
        script.meanwhile(1000, |script, count| script.write(&format!("sample_{}.png", count * 5)));
        script.meanwhile(2000, |script, _| script.write("loss.png"));

        let detected = script.saves_detected();

        assert!(detected.len() >= least, "{pause}: {detected:?}");
    }
}

#[test]
fn files_written_simultaneously_in_the_first_save_may_come_in_either_order_later() {
    let script = training(4000, |script, number| {
        script.write(if number == 1 { "optimizer.pt" } else { "arguments.bin" });
        script.sleep(if number == 1 { 0 } else { 4 });
        script.write(if number == 1 { "arguments.bin" } else { "optimizer.pt" });
    });

    assert_eq!(script.saves_detected(), (2..=10).collect());
}

#[test]
fn a_job_that_spends_most_of_its_time_saving_is_detected_between_its_saves() {
    let script = training(200, |script, _| script.write_slowly("model.pt", 500));

    assert_eq!(script.saves_detected(), (2..=10).collect());
}

#[test]
fn the_next_file_of_a_save_is_waited_for_beyond_the_settle_time() {
    let script = training(60_000, |script, number| {
        script.write("model.pt");
        script.sleep(if number == 1 { 1000 } else { 12_000 });
        script.write("optimizer.pt");
    });

    assert_eq!(script.saves_detected().len(), 10);
}

#[test]
fn a_save_that_begins_by_removing_the_last_is_not_taken_without_it() {
    let script = training(3000, |script, number| {
        if number > 1 {
            script.change("model.pt", ChangeKind::Removed, 0);
            script.sleep(2500);
        }
        script.write("model.pt");
    });

    assert_eq!(script.saves_detected(), (2..=10).collect());
}

#[test]
fn a_model_file_is_not_taken_for_a_log_or_temporary_file_because_of_its_folder() {
    for path in ["wandb/run/files/model.pt", "temporal/attempt_1/model.pt"] {
        let script = training(10_000, |script, number| {
            if number > 1 {
                script.change(path, ChangeKind::Removed, 0);
                script.sleep(1000);
            }
            script.write_slowly(path, 2000);
        });

        assert_eq!(script.saves_detected().len(), 10, "{path}");
    }
}

#[test]
fn a_half_written_save_is_partial_after_a_signal_and_unsettled_after_a_crash_under_a_launcher() {
    let mut script = training(10_000, |script, _| script.write("model.pt"));
    let began = script.now;
    script.change("model.pt", ChangeKind::Written, 500);
    script.open.push(("model.pt".into(), began, began + 1000));

    let (mut signalled, _) = script.watch(began + 1000);
    signalled.note_signal();
    let left = signalled.finish(Duration::from_millis(began + 9000), &[], true);
    let (outlived, _) = script.watch(began + 30_000);

    assert_eq!(left, Saves::Unfinished { path: "model.pt".into(), is_partial: true });
    assert!(!signalled.has_saved_on_signal());
    assert_eq!(outlived.saves(), Saves::Changing);
}

#[test]
fn a_slightly_smaller_file_is_unfinished_if_the_job_ends_just_after_closing_it() {
    let mut script = training(500, |script, _| script.write("model.pt"));
    script.change("model.pt", ChangeKind::Written, 990);

    assert!(!script.is_settled_if_killed_at(script.now + 400));
}

#[test]
fn the_file_that_has_prevented_settling_for_five_minutes_is_reported() {
    let mut script = Script::default();
    script.write_slowly("features.bin", 3_600_000);

    let stalled_after = |millis| script.watch(millis).0.stalled_by();

    assert_eq!(stalled_after(290_000), None);
    assert_eq!(stalled_after(310_000), Some("features.bin".into()));
}

/// A script of slow saves, with random file names, pauses and logs. Every pause within a save is shorter than
/// the settle time.
fn slow_writer(random: &mut ChaCha8Rng) -> Script {
    let layout = ["shard-P.bin", "step-N/shard-P.bin", "N/P.json", "ckpt_N_P.pt", "model_P"]
        [random.random_range(0..5)];
    let parts: &[&str] =
        if random.random() { &["0", "1", "2", "3"] } else { &["weights", "optimizer", "meta"] };
    let parts: Vec<_> = parts
        .iter()
        .map(|part| if layout.ends_with("_P.pt") { format!("part{part}") } else { part.to_string() })
        .collect();
    let longest_pause = random.random_range(30..3000);
    let gap = random.random_range(50..12_000);
    let mut script = training(gap, |script, number| {
        for (index, part) in parts.iter().enumerate() {
            script.sleep(if index == 0 { 0 } else { random.random_range(0..longest_pause) });
            let path = layout.replace('N', &number.to_string()).replace('P', part);
            script.write_slowly(&path, random.random_range(0..longest_pause));
        }
    });
    if random.random() {
        script.meanwhile(100, |script, count| script.change("train.log", ChangeKind::Grown, count));
    }
    if random.random() {
        script.meanwhile(random.random_range(100..2000), |script, _| script.write("progress.txt"));
    }
    script
}

#[test]
fn slow_writers_never_settle_during_a_save_whether_they_run_on_or_are_killed() {
    let mut detected = 0;
    let mut kept_when_killed = 0;
    for seed in 0..300 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let script = slow_writer(&mut random);
        let killed_at = random.random_range(1..script.now);
        println!("seed {seed}");

        detected += script.saves_detected().len();
        let is_kept = script.is_settled_if_killed_at(killed_at);

        assert!(!(is_kept && script.is_saving_at(killed_at)), "seed {seed}");
        kept_when_killed += usize::from(is_kept);
    }
    assert!(detected > 2500, "{detected} of 3000");
    assert!(kept_when_killed > 120, "{kept_when_killed} of 300");
}
