//! Chooses nodes and devices: the tightest fit, so that whole nodes stay free for gangs.

use std::sync::Arc;

use sunward_domain::{Shape, Slot};

use crate::floor::Floor;

/// Slots for every rank, or none. Room that is free now beats room that others are still leaving.
pub(super) fn pack(floor: &Floor, shape: Shape) -> Option<Arc<[Slot]>> {
    let mut choices: Vec<_> = floor
        .ready_nodes()
        .filter(|(_, node)| node.soon.fits(shape))
        .map(|(name, node)| {
            let must_wait = !node.now.fits(shape);
            let room = if must_wait { &node.soon } else { &node.now };
            ((must_wait, node.soon.free_gpus(), name), room)
        })
        .collect();
    choices.sort_unstable_by_key(|(order, _)| *order);
    let chosen = choices.get(..shape.nodes.into())?;
    Some(
        chosen
            .iter()
            .map(|((.., name), room)| Slot { node: (*name).clone(), gpus: room.choose(shape) })
            .collect(),
    )
}
