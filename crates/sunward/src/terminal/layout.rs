//! Shares a line's width among a table's columns.

/// Between two columns.
pub const GAP: usize = 2;
/// A terminal that leaves less than this for a column is left to break the lines itself.
const SLIVER: usize = 12;

#[derive(Clone, Copy)]
pub struct Slot {
    pub column: usize,
    pub width: usize,
    /// The narrowest at which it can still be read.
    pub least: usize,
}

fn span(slots: &[Slot], width: impl Fn(&Slot) -> usize) -> usize {
    slots.iter().map(|slot| width(slot) + GAP).sum::<usize>().saturating_sub(GAP)
}

/// Narrows the columns. If that is not enough it leaves out `spare` ones, in that order, and then goes on
/// in further blocks, each of which begins with the first column.
pub fn arrange(mut slots: Vec<Slot>, spare: &[usize], room: usize) -> Vec<Vec<Slot>> {
    let least = |slots: &[Slot]| span(slots, |slot| slot.least);
    for column in spare {
        if least(&slots) > room {
            slots.retain(|slot| slot.column != *column);
        }
    }
    let mut blocks: Vec<Vec<Slot>> = Vec::new();
    for slot in &slots {
        match blocks.last_mut() {
            None => blocks.push(vec![*slot]),
            Some(block) if block.len() == 1 || least(block) + GAP + slot.least <= room => block.push(*slot),
            Some(_) => blocks.push(vec![slots[0], *slot]),
        }
    }
    blocks.iter_mut().for_each(|block| narrow(block, room));
    blocks
}

fn narrow(slots: &mut [Slot], room: usize) {
    for _ in room..span(slots, |slot| slot.width) {
        let loose = slots.iter_mut().filter(|slot| slot.width > slot.least);
        if let Some(loosest) = loose.max_by_key(|slot| slot.width - slot.least) {
            loosest.width -= 1;
        } else if let [_, last] = slots {
            // Not even one column fits beside the first, so its words must be broken.
            last.width -= usize::from(last.width > SLIVER);
        }
    }
}
