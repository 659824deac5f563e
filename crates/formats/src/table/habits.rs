//! What a column's plain cells show of how it was written, which may settle its ambiguous ones.

use std::collections::BTreeSet;

use super::row::content;
use super::{Row, Table, dates, numbers, reader};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Habit {
    DecimalPoint,
    DecimalComma,
    /// With points or commas.
    GroupedThousands,
    DayFirst,
    MonthFirst,
    /// A cell does not begin with `#`.
    Uncommented,
}

impl Table<'_> {
    /// The first question about a column reads all of it.
    pub(super) fn shows(&self, at: usize, habit: Habit) -> bool {
        self.habits[at].get_or_init(|| self.habits_of(at)).contains(&habit)
    }

    fn habits_of(&self, at: usize) -> BTreeSet<Habit> {
        let mut habits = BTreeSet::new();
        for record in reader(self.body, self.header.separator).records().flatten() {
            if let Some(cell) = record.get(at).and_then(content) {
                habits.extend(numbers::habits(cell).chain(dates::habit(cell)));
                habits.extend((!cell.starts_with('#')).then_some(Habit::Uncommented));
            }
        }
        habits
    }
}

impl Row<'_> {
    pub(super) fn column_shows(&self, column: &str, habit: Habit) -> bool {
        self.table.header.position(column).is_some_and(|at| self.table.shows(at, habit))
    }
}
