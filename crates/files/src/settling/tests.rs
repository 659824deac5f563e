use std::collections::{BTreeMap, BTreeSet};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

const SETTLE: Duration = Duration::seconds(5);
const LOOK_EVERY: i64 = 25;

/// What a job does to its files, on a clock of milliseconds.
#[derive(Default)]
struct Script {
    now: i64,
    changes: Vec<Change>,
    /// Each file that is open from one time to another.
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

    /// In two halves, with the file open between them.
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

    /// Beside all the rest, from the start to now.
    fn meanwhile(&mut self, every: i64, mut act: impl FnMut(&mut Self, u64)) {
        let end = std::mem::take(&mut self.now);
        for count in 1..=(end / every) as u64 {
            act(self, count);
            self.now = count as i64 * every;
        }
        self.now = end;
        self.changes.sort_by_key(|change| change.at);
    }

    /// The last change to each file in that span, as a look finds them.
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

    /// Looks until `end`, and returns the times at which the files had settled.
    fn watch(&self, end: i64) -> (Settling, Vec<i64>) {
        let (mut settling, mut settled) = (Settling::new(SETTLE, false, 0), Vec::new());
        for now in (0..end).step_by(LOOK_EVERY as usize) {
            let is_open = |path: &str| {
                self.open.iter().any(|(own, from, to)| own == path && (*from..*to).contains(&now))
            };
            settling.observe(Duration::from_millis(now), &self.changes_in(now - LOOK_EVERY, now), is_open);
            settled.extend(settling.saves().settled().map(|_| now));
        }
        (settling, settled)
    }

    fn is_saving_at(&self, time: i64) -> bool {
        self.saves.iter().any(|(began, ended)| (*began..*ended).contains(&time))
    }

    /// The numbers of the saves after which the files were found settled, which must never be during one.
    #[track_caller]
    fn saves_noticed(&self) -> BTreeSet<usize> {
        let (_, settled) = self.watch(self.now);
        assert_eq!(settled.iter().find(|time| self.is_saving_at(**time)), None, "{:?}", self.saves);
        settled
            .iter()
            .map(|time| self.saves.iter().filter(|(_, ended)| ended <= time).count())
            .filter(|count| *count > 0)
            .collect()
    }

    fn is_settled_if_killed_at(&self, time: i64) -> bool {
        let (mut settling, _) = self.watch(time);
        let last_look = (time - 1) / LOOK_EVERY * LOOK_EVERY;
        settling
            .finish(Duration::from_millis(time), &self.changes_in(last_look, time), false)
            .settled()
            .is_some()
    }
}

/// Ten saves, each after `pause` of training.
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
fn rare_saves_are_all_noticed_and_frequent_ones_from_the_second() {
    for name in ["model.pt", "step-N/model.pt", "epoch=N-val_loss=0.N1.ckpt", "model_N00.pt"] {
        let saving_every =
            |pause| training(pause, |script, number| script.write(&name.replace('N', &number.to_string())));

        assert_eq!(saving_every(6000).saves_noticed(), (1..=10).collect(), "{name}");
        assert_eq!(saving_every(100).saves_noticed(), (2..=10).collect(), "{name}");
    }
}

#[test]
fn a_file_that_is_open_has_not_settled_however_long_the_pause_in_it() {
    let mut script = training(10_000, |script, _| script.write_slowly("model.pt", 60_000));
    script.meanwhile(2000, |script, _| script.write("status.json"));

    assert_eq!(script.saves_noticed().len(), 10);
}

#[test]
fn logs_of_every_kind_hold_back_no_more_than_the_first_saves() {
    for name in ["train.log", "runs/events.out.tfevents.1.host", "progress", "metrics.csv", "study.db"] {
        let mut script = training(10_000, |script, _| script.write("model.pt"));
        script.meanwhile(100, |script, count| {
            script.change(name, if count == 1 { ChangeKind::Written } else { ChangeKind::Grown }, count)
        });
        script.open.push((name.into(), 0, i64::MAX));

        assert!(script.saves_noticed().is_superset(&(2..=10).collect()), "{name}");
    }
}

#[test]
fn samples_under_ever_new_names_hold_saves_back_for_a_minute_at_most() {
    let mut script = training(20_000, |script, _| script.write("model.pt"));
    script.meanwhile(500, |script, count| script.write(&format!("samples/{count}.png")));

    assert_eq!(script.saves_noticed(), (3..=10).collect());
}

#[test]
fn a_progress_file_a_plot_and_samples_do_not_keep_a_save_of_several_files_from_settling() {
    // Each of the three delays a save by up to its own period, so some of the most frequent are passed over.
    for (pause, least) in [(3000, 3), (10_000, 10), (30_000, 10)] {
        let mut script = training(pause, |script, _| {
            script.write("model.pt");
            script.sleep(200);
            script.write("optimizer.pt");
        });
        script.meanwhile(200, |script, _| script.write("progress.json"));
        script.meanwhile(1000, |script, count| script.write(&format!("sample_{}.png", count * 5)));
        script.meanwhile(2000, |script, _| script.write("loss.png"));

        let noticed = script.saves_noticed();

        assert!(noticed.len() >= least, "{pause}: {noticed:?}");
    }
}

#[test]
fn files_that_had_one_time_in_the_first_save_may_come_in_either_order_later() {
    let script = training(4000, |script, number| {
        script.write(if number == 1 { "optimizer.pt" } else { "arguments.bin" });
        script.sleep(if number == 1 { 0 } else { 4 });
        script.write(if number == 1 { "arguments.bin" } else { "optimizer.pt" });
    });

    assert_eq!(script.saves_noticed(), (2..=10).collect());
}

#[test]
fn a_job_that_spends_most_of_its_time_saving_is_noticed_between_its_saves() {
    let script = training(200, |script, _| script.write_slowly("model.pt", 500));

    assert_eq!(script.saves_noticed(), (2..=10).collect());
}

#[test]
fn the_next_file_of_a_save_is_waited_for_beyond_the_settle_time() {
    let script = training(60_000, |script, number| {
        script.write("model.pt");
        script.sleep(if number == 1 { 1000 } else { 12_000 });
        script.write("optimizer.pt");
    });

    assert_eq!(script.saves_noticed().len(), 10);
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

    assert_eq!(script.saves_noticed(), (2..=10).collect());
}

#[test]
fn a_model_is_no_log_and_no_temporary_file_for_the_folder_that_it_is_in() {
    for path in ["wandb/run/files/model.pt", "temporal/attempt_1/model.pt"] {
        let script = training(10_000, |script, number| {
            if number > 1 {
                script.change(path, ChangeKind::Removed, 0);
                script.sleep(1000);
            }
            script.write_slowly(path, 2000);
        });

        assert_eq!(script.saves_noticed().len(), 10, "{path}");
    }
}

#[test]
fn a_save_that_is_left_half_written_by_an_exit_on_the_signal_or_a_crash_under_a_launcher_is_partial_or_unsettled()
 {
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
fn a_file_that_lacks_a_few_bytes_is_unfinished_though_it_was_seen_closed_before_the_job_was_seen_to_end() {
    let mut script = training(500, |script, _| script.write("model.pt"));
    script.change("model.pt", ChangeKind::Written, 990);

    assert!(!script.is_settled_if_killed_at(script.now + 400));
}

#[test]
fn a_job_is_told_which_file_has_kept_it_from_settling_for_five_minutes() {
    let mut script = Script::default();
    script.write_slowly("features.bin", 3_600_000);

    let stalled_after = |millis| script.watch(millis).0.stalled_by();

    assert_eq!([stalled_after(290_000), stalled_after(310_000)], [None, Some("features.bin".into())]);
}

/// A writer of slow saves, with its files, pauses and logs drawn from `random`. No pause reaches the settle time.
fn slow_writer(random: &mut ChaCha8Rng) -> Script {
    let layout = ["shard-P.bin", "step-N/shard-P.bin", "N/P.json", "ckpt_N_P.pt", "model_P"]
        [random.random_range(0..5)];
    let parts: &[&str] =
        if random.random() { &["0", "1", "2", "3"] } else { &["weights", "optimizer", "meta"] };
    let parts: Vec<_> = parts
        .iter()
        .map(|part| if layout.ends_with("_P.pt") { format!("part{part}") } else { part.to_string() })
        .collect();
    let (longest_pause, gap) = (random.random_range(30..3000), random.random_range(50..12_000));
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
    let (mut noticed, mut kept_when_killed) = (0, 0);
    for seed in 0..300 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let script = slow_writer(&mut random);
        let killed_at = random.random_range(1..script.now);
        println!("seed {seed}");

        noticed += script.saves_noticed().len();
        let is_kept = script.is_settled_if_killed_at(killed_at);

        assert!(!(is_kept && script.is_saving_at(killed_at)), "seed {seed}");
        kept_when_killed += usize::from(is_kept);
    }
    assert!(noticed > 2500 && kept_when_killed > 120, "{noticed} of 3000, {kept_when_killed} of 300");
}
