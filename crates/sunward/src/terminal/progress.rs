//! Progress bars. They are on standard error, show only on a terminal, and go when the work ends.

use indicatif::{ProgressBar, ProgressStyle};
use sunward_files::Progress;

fn bar(label: String, length: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("a valid template");
    ProgressBar::new(length).with_style(style).with_message(label)
}

/// Does `work` under a progress bar. It reports the share that is done.
pub fn with_progress<T>(label: String, work: impl FnOnce(&dyn Fn(f32)) -> T) -> T {
    const TICKS: f32 = 1000.0;
    let bar = bar(label, TICKS as u64, "{msg} {wide_bar} {percent:>3}%, {eta:>3} left");
    work(&|share| bar.set_position((share * TICKS) as u64))
}

/// Shows what it is told of an upload or a download, until it is dropped.
pub fn transfer_bar(label: &str) -> impl Fn(Progress) + use<> {
    let bar = bar(label.into(), 0, "{msg} {wide_bar} {bytes:>10} of {total_bytes}, {eta:>3} left");
    move |progress| match progress {
        Progress::Began { bytes } => bar.set_length(bytes),
        Progress::Advanced { bytes } => bar.inc(bytes),
    }
}
