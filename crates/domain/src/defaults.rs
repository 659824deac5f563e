//! Support for leaving default values out of serialized data.

/// Whether a field has its default value, for serde's `skip_serializing_if`.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
