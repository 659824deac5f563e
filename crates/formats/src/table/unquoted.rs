//! Tables that quote nothing, as `sacct --parsable2` prints them. A cell may contain the separator or a line
//! break.

use csv::StringRecord;

use super::{CsvTable, Row};
use crate::document::Malformed;

/// The most ways of splitting one row into cells that are tried.
const MAX_SPLITS: usize = 256;

/// Calls `read` on each row. Extra `|` characters are assumed to be inside the `free_text` columns; a row
/// is refused if that leaves more than one possible result.
pub fn read_rows<T: PartialEq>(
    table: &CsvTable,
    free_text: &[&str],
    read: impl Fn(&Row) -> Result<T, Malformed>,
) -> Vec<Result<T, Malformed>> {
    let free: Vec<_> =
        (0..table.header.names.len()).filter(|at| free_text.contains(&&*table.header.names[*at])).collect();
    let is_short = |cells: usize| cells < table.header.names.len();
    let count = |text: &str| text.split('|').count();
    let lines = table.body.lines().zip(table.header.line + 1..);
    let mut lines = lines.filter(|(text, _)| !table.is_skippable(&text.split('|').collect())).peekable();
    let mut rows = Vec::new();
    while let Some((first, line)) = lines.next() {
        let mut text = first.to_owned();
        let mut cells = count(first);
        let continues = |cells: usize, next: &str| {
            is_short(cells) && (is_short(count(next)) || cells > 1 && !starts_a_row(next))
        };
        while let Some((next, _)) = lines.next_if(|(next, _)| continues(cells, next)) {
            text.extend([" ", next]);
            cells += count(next) - 1;
        }
        rows.push(read_cells(table, &text.split('|').collect::<Vec<_>>(), line, &free, &read));
    }
    rows
}

fn read_cells<T: PartialEq>(
    table: &CsvTable,
    cells: &[&str],
    line: u64,
    free: &[usize],
    read: &impl Fn(&Row) -> Result<T, Malformed>,
) -> Result<T, Malformed> {
    let wrong = |problem: String| Malformed::new(Some(line), problem);
    let uneven = || {
        wrong(format!(
            "has {} cells under {} columns; fix or remove the row",
            cells.len(),
            table.header.names.len()
        ))
    };
    let ways =
        distributions(cells.len().checked_sub(table.header.names.len()).ok_or_else(uneven)?, free.len());
    let unclear = || {
        let names: Vec<_> = free.iter().map(|at| &*table.header.names[*at]).collect();
        wrong(format!(
            "has a | in one of {}, and it is not clear which; export only one of them",
            names.join(", ")
        ))
    };
    if ways.len() > MAX_SPLITS {
        return Err(unclear());
    }
    let mut found = None;
    let mut problem = None;
    for distribution in ways {
        let mut rest = cells.iter().copied();
        let surplus = |column| free.iter().position(|at| *at == column).map_or(0, |at| distribution[at]);
        let cell = |column| rest.by_ref().take(1 + surplus(column)).collect::<Vec<_>>().join("|");
        let record: StringRecord = (0..table.header.names.len()).map(cell).collect();
        match read(&Row::new(&table.header, &table.formats, &record, line)) {
            Ok(reading) if found.as_ref().is_some_and(|other| *other != reading) => return Err(unclear()),
            Ok(reading) => found = Some(reading),
            Err(error) => _ = problem.get_or_insert(error),
        }
    }
    found.ok_or_else(|| problem.unwrap_or_else(uneven))
}

/// Whether a line starts a new row rather than continuing a cell. A row starts with a job id, and so with a
/// digit.
fn starts_a_row(line: &str) -> bool {
    line.trim_start().starts_with(|c: char| c.is_ascii_digit())
}

/// Every way to distribute `surplus` extra separators among `columns` columns. The list stops after
/// `MAX_SPLITS + 1` entries.
fn distributions(surplus: usize, columns: usize) -> Vec<Vec<usize>> {
    match columns {
        0 => (surplus == 0).then(Vec::new).into_iter().collect(),
        1 => vec![vec![surplus]],
        _ => {
            let with = |own| {
                distributions(surplus - own, columns - 1)
                    .into_iter()
                    .map(move |rest| [rest, vec![own]].concat())
            };
            (0..=surplus).flat_map(with).take(MAX_SPLITS + 1).collect()
        }
    }
}
