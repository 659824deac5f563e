//! Divides the terminal's width among a table's columns.

/// The number of spaces between two columns.
pub const GAP: usize = 2;
/// The narrowest that a column is made by breaking words. Below this, the terminal wraps the line
/// instead.
const MIN_BROKEN_WIDTH: usize = 12;

/// The width assigned to one column.
#[derive(Clone, Copy)]
pub struct Slot {
    pub column: usize,
    pub width: usize,
    /// The minimum width at which the column is still readable.
    pub min_width: usize,
}

fn span(slots: &[Slot], width: impl Fn(&Slot) -> usize) -> usize {
    slots.iter().map(|slot| width(slot) + GAP).sum::<usize>().saturating_sub(GAP)
}

/// Fits the columns into `available` characters. It narrows them first, then drops the `optional` columns
/// in order, and finally splits the table into blocks that each repeat the first column.
pub fn arrange(mut slots: Vec<Slot>, optional: &[usize], available: usize) -> Vec<Vec<Slot>> {
    let min_width = |slots: &[Slot]| span(slots, |slot| slot.min_width);
    for column in optional {
        if min_width(&slots) > available {
            slots.retain(|slot| slot.column != *column);
        }
    }
    let mut blocks: Vec<Vec<Slot>> = Vec::new();
    for slot in &slots {
        match blocks.last_mut() {
            None => blocks.push(vec![*slot]),
            Some(block) if block.len() == 1 || min_width(block) + GAP + slot.min_width <= available => {
                block.push(*slot)
            }
            Some(_) => blocks.push(vec![slots[0], *slot]),
        }
    }
    blocks.iter_mut().for_each(|block| narrow(block, available));
    blocks
}

fn narrow(slots: &mut [Slot], available: usize) {
    for _ in available..span(slots, |slot| slot.width) {
        let loose = slots.iter_mut().filter(|slot| slot.width > slot.min_width);
        if let Some(loosest) = loose.max_by_key(|slot| slot.width - slot.min_width) {
            loosest.width -= 1;
        } else if let [_, last] = slots {
            // Even one column does not fit beside the first, so its words must be broken.
            last.width -= usize::from(last.width > MIN_BROKEN_WIDTH);
        }
    }
}
