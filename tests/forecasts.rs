//! Tests of `sunward forecast`.

use std::fs;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

use crate::fleet::*;

/// A temporary folder with a `series.csv`: 20 days of June in Tokyo, busy from nine to five, with
/// one row missing.
struct Workspace(TempDir);

impl Workspace {
    fn new() -> Self {
        let row = |hour: usize| {
            let gpus = if (9..17).contains(&(hour % 24)) { 100 } else { 10 } + hour * hour % 7;
            format!("2026-06-{:02} {:02}:00;{gpus}\n", 1 + hour / 24, hour % 24)
        };
        let folder = TempDir::new().unwrap();
        let rows = (0..480).filter(|hour| *hour != 50).map(row);
        fs::write(folder.path().join("series.csv"), format!("Time;GPUs\n{}", rows.collect::<String>()))
            .unwrap();
        Self(folder)
    }

    fn forecast(&self, words: &str) -> Output {
        let mut command = Command::new(SUNWARD);
        command.arg("forecast").args(words.split_whitespace()).args(["--timezone", "Asia/Tokyo"]);
        command.current_dir(self.0.path()).env_remove("RAYON_NUM_THREADS").output().unwrap()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }
}

#[test]
fn a_prediction_is_csv_with_its_repairs_told_apart() {
    let workspace = Workspace::new();

    let output = workspace.forecast("predict series.csv --svg chart.svg");

    assert!(text(&output.stderr).contains("repeat the one before: 1 of 480"));
    let csv = succeeded(output);
    let rows: Vec<Vec<_>> = csv.lines().map(|row| row.split(',').collect()).collect();
    assert_eq!(
        (rows.len(), &rows[0][..], rows[1][0]),
        (73, &["time", "p10", "p50", "p90"][..], "2026-06-20T15:00:00Z")
    );
    assert_eq!([3, 13].map(|row| rows[row][2].parse::<f32>().unwrap() > 55.0), [false, true]);
    assert!(workspace.read("chart.svg").contains("Sun 21 Jun"));
    let chart = succeeded(workspace.forecast("predict series.csv --chart"));
    assert!(chart.contains("╵Sun 21 Jun"), "{chart}");
    assert!(chart.contains("CHANCE OF BEING SHORT"), "{chart}");
}

#[test]
fn a_trained_file_forecasts_as_the_model_did() {
    let workspace = Workspace::new();

    succeeded(workspace.forecast("train series.csv --out auto.safetensors"));

    let [kept, fresh] = ["--weights auto.safetensors", ""]
        .map(|flag| succeeded(workspace.forecast(&format!("predict series.csv {flag}"))));
    assert_eq!(kept, fresh);
}

#[test]
fn a_backtest_writes_each_origin_that_has_a_whole_horizon() {
    let workspace = Workspace::new();

    let words = "backtest series.csv --test-from 2026-06-17T00:00+09:00 --every 12h --horizon 72h --out all.csv --json";
    let summary: Value = serde_json::from_str(&succeeded(workspace.forecast(words))).unwrap();

    let all = workspace.read("all.csv");
    assert_eq!((all.lines().count(), &summary["origins"]), (1 + 3 * 72, &Value::from(3)));
    assert!(all.starts_with("origin,time,p10,p50,p90\n2026-06-16T15:00:00Z,2026-06-16T15:00:00Z,"));
    assert!(summary["scores"][2]["r2"].as_f64().unwrap() > 0.9, "{summary}");
}

#[test]
fn a_mistake_is_refused_with_its_mend() {
    let workspace = Workspace::new();
    for (words, mend) in [
        ("predict series.csv --model lstn", "the nearest model is lstm"),
        ("predict series.csv --horizon 4d", "--horizon may be at most 3d"),
        ("predict series.csv --device cuda", "make cuda"),
        ("predict series.csv --weights series.csv", "is not a Sunward model"),
        ("backtest series.csv --every 90m", "a whole number of steps of 1h"),
        (
            "backtest series.csv --test-from 2027-01-01T00:00Z",
            "must be from 2026-05-31T16:00:00Z to 2026-06-17T15:00:00Z",
        ),
        ("backtest series.csv --out ./series.csv", "is also an input"),
    ] {
        let output = workspace.forecast(words);
        assert!(!output.status.success(), "{words}: {}", text(&output.stderr));
        assert!(text(&output.stderr).contains(mend), "{words}: {}", text(&output.stderr));
    }
}

#[test]
fn a_running_region_forecasts_its_own_arrivals_and_says_when_its_model_file_is_damaged() {
    let mut fleet = Fleet::with_policy("planner.enabled = false\nplanner.hour = '1s'");
    fleet.submit("--gpus h100:4 --class development", "true");
    fleet.end_up(nix::sys::signal::Signal::SIGTERM);
    fleet.write("fleet/state/tokyo/models/urgent-1h.safetensors", "torn");
    fleet.bring_up();

    let shown = eventually("a forecast", || {
        Some(fleet.ok("forecast live")).filter(|shown| shown.contains("p10 to p90"))
    });

    assert!(shown.contains("development  H100  4"), "{shown}");
    assert!(shown.contains("urgent-1h.safetensors is damaged"), "{shown}");
    let oslo: Value = serde_json::from_str(&fleet.ok("forecast live oslo --json")).unwrap();
    assert_eq!((&oslo["region"], &oslo["last_week"]), (&Value::from("oslo"), &Value::Array(vec![])));
    assert!(fleet.refused("forecast live olso").contains("oslo"));
}

#[test]
#[ignore = "SKIPPED: backtests on real series; run `make test-full TRACES=DIR`"]
fn on_real_series_auto_is_within_reach_of_the_best_pretrained_model() {
    let Some(traces) = traces() else { return };

    let scored =
        Command::new(repository().join("scripts/score-forecasts.sh")).arg(SUNWARD).arg(traces).output();

    let scores: Value = serde_json::from_str(&succeeded(scored.unwrap())).unwrap();
    let number = |value: &Value| value.as_f64().unwrap();
    assert!(number(&scores["pinball"]) <= 0.477, "{scores}");
    assert!((0.75..=0.85).contains(&number(&scores["coverage"])), "{scores}");
    assert!(scores["mae_by_series"].as_object().unwrap().values().all(|mae| number(mae) <= 1.0), "{scores}");
}
