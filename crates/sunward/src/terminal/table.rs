//! Tables that fit the terminal. No text is dropped, except from columns that are marked as
//! truncatable or optional.

use unicode_width::UnicodeWidthStr;

use super::colour::{self, Style, paint};
use super::layout::{GAP, Slot, arrange};
use super::sparkline::resampled;
use super::text::{truncated, wrapped};
use super::{plain, size, write};

/// The minimum width of a truncated column.
const MIN_TRUNCATED_WIDTH: usize = 16;
/// The minimum width of a wrapped column: enough to keep a time, or a figure and its unit, on one
/// line.
const MIN_WRAPPED_WIDTH: usize = 24;
/// The longest word that is kept on one line, which is enough for any id.
const LONGEST_WORD: usize = 56;

pub fn table(rows: impl IntoIterator<Item: AsRef<[String]>>) {
    Table::new(rows).print();
}

pub fn headed_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    Table::headed(header, rows).print();
}

pub struct Table {
    rows: Vec<Vec<Cell>>,
    /// The column headings, which are also the first row. Empty if the table has none.
    headings: Vec<String>,
    /// The columns that are truncated instead of wrapped.
    truncatable: Vec<usize>,
    /// The columns that may be dropped, in order.
    optional: Vec<usize>,
}

struct Cell {
    text: String,
    style: Style,
}

impl Table {
    pub fn new(rows: impl IntoIterator<Item: AsRef<[String]>>) -> Self {
        let cell = |text: &String| Cell { text: plain(text), style: colour::NONE };
        let rows = rows.into_iter().map(|row| row.as_ref().iter().map(cell).collect()).collect();
        Self { rows, headings: Vec::new(), truncatable: Vec::new(), optional: Vec::new() }
    }

    pub fn headed<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Self {
        Self::with_headings(header.map(str::to_owned).into(), rows.into_iter().map(Vec::from))
    }

    pub fn with_headings(headings: Vec<String>, rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        let mut table = Self { headings: headings.clone(), ..Self::new([headings].into_iter().chain(rows)) };
        table.rows[0].iter_mut().for_each(|cell| cell.style = colour::HEADING);
        table
    }

    /// Truncates these columns instead of wrapping them. Text ends in an ellipsis, and sparklines
    /// are resampled.
    pub fn truncating(self, headings: &[&str]) -> Self {
        Self { truncatable: headings.iter().map(|heading| self.column(heading)).collect(), ..self }
    }

    /// Allows these columns to be dropped, in this order, if the terminal is too narrow.
    pub fn optional_columns(self, headings: &[&str]) -> Self {
        Self { optional: headings.iter().map(|heading| self.column(heading)).collect(), ..self }
    }

    /// Colours one column, with a style for each row.
    pub fn colouring(mut self, heading: &str, styles: impl IntoIterator<Item = Style>) -> Self {
        let column = self.column(heading);
        self.rows[1..].iter_mut().zip(styles).for_each(|(row, style)| row[column].style = style);
        self
    }

    /// Colours the value beside `label`, in a two-column table of labels and values.
    pub fn colouring_value(mut self, label: &str, style: Style) -> Self {
        self.rows.iter_mut().filter(|row| row[0].text == label).for_each(|row| row[1].style = style);
        self
    }

    pub fn print(&self) {
        let lines = self.lines(size().map_or(usize::MAX, |size| size.columns));
        write(&lines.into_iter().map(|line| line + "\n").collect::<String>());
    }

    pub fn lines(&self, available: usize) -> Vec<String> {
        let slots = (0..).map_while(|column| self.slot(column)).collect();
        let block = |slots: &Vec<Slot>| -> Vec<String> {
            (0..self.rows.len()).flat_map(|row| self.lines_of_row(row, slots)).collect()
        };
        arrange(slots, &self.optional, available).iter().map(block).collect::<Vec<_>>().join(&String::new())
    }

    fn column(&self, heading: &str) -> usize {
        self.headings.iter().position(|own| own == heading).expect("one of the table's headings")
    }

    fn is_heading(&self, row: usize) -> bool {
        row == 0 && !self.headings.is_empty()
    }

    fn slot(&self, column: usize) -> Option<Slot> {
        let texts =
            || self.rows.iter().zip(0..).filter_map(|(cells, row)| Some((row, &cells.get(column)?.text)));
        let min_width = |(row, text): (usize, &String)| {
            let longest_word = || text.split(' ').map(str::width).max().unwrap_or(0).min(LONGEST_WORD);
            if self.is_heading(row) {
                longest_word()
            } else if self.truncatable.contains(&column) {
                text.width().min(MIN_TRUNCATED_WIDTH)
            } else {
                text.width().min(MIN_WRAPPED_WIDTH).max(longest_word())
            }
        };
        Some(Slot {
            column,
            width: texts().map(|(_, text)| text.width()).max()?,
            min_width: texts().map(min_width).max()?,
        })
    }

    fn lines_of_row(&self, row: usize, slots: &[Slot]) -> Vec<String> {
        let fit = |&Slot { column, width, .. }: &Slot| match self.rows[row].get(column) {
            None => (Vec::new(), colour::NONE),
            Some(Cell { text, style }) if self.truncatable.contains(&column) && !self.is_heading(row) => {
                (vec![resampled(text, width).unwrap_or_else(|| truncated(text, width))], *style)
            }
            Some(Cell { text, style }) => (wrapped(text, width), *style),
        };
        let cells: Vec<_> = slots.iter().map(fit).collect();
        let line = |number: usize| {
            let parts = cells.iter().zip(slots).map(|((lines, style), slot)| {
                let text = lines.get(number).map_or("", String::as_str);
                paint(*style, text) + &" ".repeat(slot.width.saturating_sub(text.width()) + GAP)
            });
            parts.collect::<String>().trim_end().to_owned()
        };
        (0..cells.iter().map(|(lines, _)| lines.len()).max().unwrap_or(0)).map(line).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one_row<const N: usize>(header: [&str; N], row: [&str; N]) -> Table {
        let mut table = Table::headed(header, [row.map(str::to_owned)]);
        // Remove the headings' style, which would be applied if the tests ran on a terminal.
        table.rows[0].iter_mut().for_each(|cell| cell.style = colour::NONE);
        table
    }

    #[test]
    fn free_text_is_shortened_before_a_column_is_left_out() {
        let table = one_row(["ID", "USER", "REASON"], ["tokyo-1", "ana", "held until it is released"])
            .truncating(&["REASON"])
            .optional_columns(&["USER"]);

        assert_eq!(table.lines(40)[1], "tokyo-1  ana   held until it is released");
        assert_eq!(table.lines(32)[1], "tokyo-1  ana   held until it is…");
        assert_eq!(table.lines(30), ["ID       REASON", "tokyo-1  held until it is rel…"]);
    }

    #[test]
    fn figures_stay_whole_under_wrapped_headings_and_then_in_further_blocks() {
        let table = one_row(["TEAM", "GPUS USED", "SPENT"], ["vision", "12", "$1,712,101"]);

        assert_eq!(table.lines(24), ["TEAM    GPUS  SPENT", "        USED", "vision  12    $1,712,101"]);
        assert_eq!(
            table.lines(20),
            ["TEAM    GPUS USED", "vision  12", "", "TEAM    SPENT", "vision  $1,712,101"]
        );
    }

    #[test]
    fn a_narrowed_sparkline_keeps_its_last_peak() {
        let table = one_row(["PRICE"], [&("▁".repeat(71) + "█")]).truncating(&["PRICE"]);

        assert_eq!(table.lines(20)[1], "▁".repeat(19) + "█");
    }
}
