//! Sparklines: a series drawn as one row of block characters.

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn sparkline(values: &[f32], range: std::ops::Range<f32>) -> String {
    let height = |value: &f32| ((value - range.start) / (range.end - range.start) * 7.0).round() as usize;
    values.iter().map(|value| BARS[height(value).min(7)]).collect()
}

/// Resamples a sparkline to `width` bars, keeping its peaks. Returns `None` if `text` is not a
/// sparkline or already fits.
pub(super) fn resampled(text: &str, width: usize) -> Option<String> {
    let bars: Vec<_> = text.chars().map(|c| BARS.contains(&c).then_some(c)).collect::<Option<_>>()?;
    let peak = |bar: usize| bars[bar * bars.len() / width..(bar + 1) * bars.len() / width].iter().max();
    (bars.len() > width).then(|| (0..width).filter_map(peak).collect())
}
