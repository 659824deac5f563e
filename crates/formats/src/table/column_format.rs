//! The conventions that a column can be written in.

/// A convention that an unambiguous cell reveals. It decides how ambiguous cells of the same column are read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ColumnFormat {
    DecimalPoint,
    DecimalComma,
    /// Thousands are separated by points or commas.
    GroupedThousands,
    DayFirst,
    MonthFirst,
    /// Some cell does not begin with `#`.
    Uncommented,
}
