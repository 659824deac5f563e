//! The code that changes the region's state. A controller is a set of functions, or a struct of borrowed
//! parts, so its signature shows what it may read and change. It returns any further step to the caller as a
//! value.

pub mod archive;
pub mod arrays;
pub mod attempts;
pub mod autoscaler;
pub mod billing;
pub mod bookings;
pub mod candidates;
pub mod checkpoint_recovery;
pub mod checkpoints;
pub mod claims;
pub mod cordons;
pub mod dependencies;
pub mod elastic;
pub mod endings;
pub mod federation;
pub mod fetches;
pub mod first_start;
pub mod inbound;
pub mod leasing;
pub mod nodes;
pub mod notifications;
pub mod off_site;
pub mod outbound;
pub mod ownership;
pub mod placement;
pub mod recovery;
pub mod revocation;
