//! Progress bars. They are drawn on standard error if it is a terminal, and cleared when the work
//! ends.

use indicatif::{ProgressBar, ProgressStyle};
use sunward_files::Progress;

fn bar(label: String, length: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("a valid template");
    ProgressBar::new(length).with_style(style).with_message(label)
}

/// Runs `work` with a progress bar. `work` reports its progress as a fraction from 0 to 1.
pub fn with_progress<T>(label: String, work: impl FnOnce(&(dyn Fn(f32) + Sync)) -> T) -> T {
    const TICKS: f32 = 1000.0;
    let bar = bar(label, TICKS as u64, "{msg} {wide_bar} {percent:>3}%, {eta:>3} left");
    work(&|share| bar.set_position((share * TICKS) as u64))
}

/// Returns a progress callback for an upload or a download. The bar is shown until the callback is
/// dropped.
pub fn transfer_bar(label: &str) -> impl Fn(Progress) + use<> {
    let bar = bar(label.into(), 0, "{msg} {wide_bar} {bytes:>10} of {total_bytes}, {eta:>3} left");
    move |progress| match progress {
        Progress::Began { bytes } => bar.set_length(bytes),
        Progress::Advanced { bytes } => bar.inc(bytes),
    }
}
