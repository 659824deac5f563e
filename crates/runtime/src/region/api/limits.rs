//! What a request is refused for before it is read: its size, its nesting, and how many its caller has made.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use sunward_protocol::api::{ApiError, Caller, ErrorCode};

/// Four times the largest job, for escapes and indentation.
const MAX_BYTES: usize = 256 << 10;
const MAX_DEPTH: usize = 16;
/// A caller may make this long's worth of requests at once.
const BURST: Duration = Duration::from_secs(1);

pub(crate) fn check_shape(json: &[u8]) -> Result<(), ApiError> {
    let refuse = |problem: String| Err(ErrorCode::InvalidRequest.because(problem));
    if json.len() > MAX_BYTES {
        return refuse(format!(
            "a request may be at most {} KiB; put long text in the workdir",
            MAX_BYTES >> 10
        ));
    }
    // Serde would take a list of the fields too, of which the audit log could make nothing.
    if !json.trim_ascii_start().starts_with(b"{") {
        return refuse("a request must be a JSON object".into());
    }
    let (mut bytes, mut depth, mut is_in_text) = (json.iter(), 0_usize, false);
    while let Some(byte) = bytes.next().filter(|_| depth <= MAX_DEPTH) {
        match (byte, is_in_text) {
            (b'"', _) => is_in_text = !is_in_text,
            (b'\\', true) => _ = bytes.next(),
            (b'{' | b'[', false) => depth += 1,
            (b'}' | b']', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    if depth > MAX_DEPTH {
        refuse(format!("a request may be nested at most {MAX_DEPTH} deep"))
    } else {
        Ok(())
    }
}

/// For each caller, when the requests so far would have been made at the allowed pace. Only those with a login get here.
#[derive(Default)]
pub(crate) struct Rates(HashMap<String, Instant>);

impl Rates {
    pub fn admit(&mut self, caller: &Caller, per_second: u32, now: Instant) -> Result<(), ApiError> {
        let paid_until = self.0.entry(caller.to_string()).or_insert(now);
        let next = now.max(*paid_until) + Duration::from_secs(1) / per_second;
        match (next - now).checked_sub(BURST).filter(|wait| !wait.is_zero()) {
            None => {
                *paid_until = next;
                Ok(())
            }
            Some(wait) => Err(ApiError {
                retry_after_ms: Some(wait.as_millis() as u64 + 1),
                ..ErrorCode::RateLimited
                    .because(format!("{} may make {per_second} requests a second; slow down", caller.user()))
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_in_text_are_no_nesting() {
        let nested = |depth| format!(r#"{{"a": {}{}}}"#, "[".repeat(depth), "]".repeat(depth));
        assert!(check_shape(nested(15).as_bytes()).is_ok() && check_shape(nested(16).as_bytes()).is_err());
        assert!(check_shape(format!(r#"{{"a": "\\\"{}"}}"#, "[".repeat(99)).as_bytes()).is_ok());
    }

    #[test]
    fn a_caller_who_waits_as_told_is_admitted_and_others_are_not_held_up() {
        let (mut rates, now) = (Rates::default(), Instant::now());
        let [busy, other] = ["a", "b"].map(|user| Caller::from_tokens("t", user).unwrap());

        assert_eq!((0..50).filter(|_| rates.admit(&busy, 10, now).is_ok()).count(), 10);

        let wait = rates.admit(&busy, 10, now).unwrap_err().retry_after_ms.unwrap();
        assert!(wait == 101 && rates.admit(&other, 10, now).is_ok());
        assert!(rates.admit(&busy, 10, now + Duration::from_millis(wait)).is_ok());
    }
}
