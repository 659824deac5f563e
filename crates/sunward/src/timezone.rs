//! A time zone as a command's argument.

use sunward_domain::demand::Tz;

pub fn parse(name: &str) -> Result<Tz, &'static str> {
    name.trim().parse().map_err(|_| "use an IANA name, such as Asia/Tokyo or America/New_York")
}
