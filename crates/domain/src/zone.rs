//! Parsing of IANA time zone names, ignoring case.

use chrono_tz::{TZ_VARIANTS, Tz};
use serde::{Deserialize, Deserializer, de};

use crate::ParseError;

pub fn parse(text: &str) -> Result<Tz, ParseError> {
    let name = text.trim().replace(' ', "_");
    let known = TZ_VARIANTS.iter().find(|known| known.name().eq_ignore_ascii_case(&name));
    known.copied().ok_or_else(|| ParseError::new(text, "a time zone; use an IANA name, such as Asia/Tokyo"))
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Tz, D::Error> {
    parse(&String::deserialize(deserializer)?).map_err(de::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_and_spaces_do_not_matter_but_a_city_alone_is_no_zone() {
        assert_eq!(parse(" america/new york"), Ok(Tz::America__New_York));
        assert!(parse("Tokyo").is_err());
    }
}
