//! Which Xid errors, the error codes of NVIDIA's driver, take a GPU out of service.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A cluster's exceptions to NVIDIA's catalogue of Xid errors.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Xids {
    /// The Xid errors that leave a GPU in service, besides those that the catalogue calls harmless.
    pub ignore: Vec<u16>,
    /// The Xid errors that quarantine a GPU, besides those that the catalogue calls faults.
    pub quarantine: Vec<u16>,
}

impl Xids {
    /// Whether `xid` shows that the GPU is faulty. One that the catalogue does not list does.
    pub fn is_fault(&self, xid: u64) -> bool {
        let lists = |list: &[u16]| list.iter().any(|listed| u64::from(*listed) == xid);
        lists(&self.quarantine)
            || !(lists(&self.ignore) || needs_no_action(xid) || ends_only_the_program(xid))
    }
}

/// Whether the catalogue of October 2025 says to ignore `xid`. That includes 45, which only follows another error
/// or a kill, and 162 to 165, which report on power smoothing.
fn needs_no_action(xid: u64) -> bool {
    matches!(
        xid,
        14 | 37 | 38 | 43..=45 | 63 | 66 | 67 | 92 | 93 | 106..=108 | 121 | 137 | 141 | 152 | 153 | 157 | 160..=165
    )
}

/// Whether the catalogue says only to restart the program after `xid`.
fn ends_only_the_program(xid: u64) -> bool {
    matches!(
        xid,
        8 | 11 | 13 | 25 | 31 | 32 | 39..=41 | 60 | 68..=72 | 75..=77 | 80 | 82..=86 | 88 | 89 | 94 | 96..=105
            | 126..=135 | 139
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clusters_lists_override_the_catalogue() {
        let own = Xids { ignore: vec![109], quarantine: vec![63] };
        let faults = |xids: &Xids| [32, 48, 63, 79, 109, 999].map(|xid| xids.is_fault(xid));

        assert_eq!(faults(&Xids::default()), [false, true, false, true, true, true]);
        assert_eq!(faults(&own), [false, true, true, true, false, true]);
    }
}
