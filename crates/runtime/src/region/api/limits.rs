//! The limits that are checked before a request is parsed: its size, its nesting, and its caller's rate.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use sunward_protocol::api::{ApiError, Caller, ErrorCode};

/// The size of the largest JSON request. It is four times the largest job, to allow for escapes and indentation.
const MAX_BYTES: usize = 256 << 10;
const MAX_DEPTH: usize = 16;
/// The size of a caller's burst, as the time in which its rate would allow that many requests.
const BURST: Duration = Duration::from_secs(1);

/// Checks that a request is a JSON object of acceptable size and depth.
pub(super) fn check_shape(json: &[u8]) -> Result<(), ApiError> {
    let refuse = |problem: String| Err(ErrorCode::InvalidRequest.because(problem));
    if json.len() > MAX_BYTES {
        return refuse(format!(
            "a request may be at most {} KiB; put long text in the workdir",
            MAX_BYTES >> 10
        ));
    }
    // Serde would also accept an array of the fields' values, in which the audit log would find no field names.
    if !json.trim_ascii_start().starts_with(b"{") {
        return refuse("a request must be a JSON object".into());
    }
    if is_too_deep(json) {
        return refuse(format!("a request may be nested at most {MAX_DEPTH} deep"));
    }
    Ok(())
}

fn is_too_deep(json: &[u8]) -> bool {
    let mut bytes = json.iter();
    let mut depth = 0_usize;
    let mut is_in_string = false;
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' if is_in_string => _ = bytes.next(),
            b'{' | b'[' if !is_in_string => depth += 1,
            b'}' | b']' if !is_in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_DEPTH {
            return true;
        }
    }
    false
}

/// A rate limit for each caller, by the generic cell rate algorithm.
///
/// The map holds the time by which each caller would have made its requests so far at the allowed rate.
/// Its size is bounded by the number of logins, because NATS authenticates every caller.
#[derive(Default)]
pub(super) struct RateLimiter(HashMap<String, Instant>);

impl RateLimiter {
    pub fn admit(&mut self, caller: &Caller, per_second: u32, now: Instant) -> Result<(), ApiError> {
        let used_until = self.0.entry(caller.to_string()).or_insert(now);
        let next = now.max(*used_until) + Duration::from_secs(1) / per_second;
        let wait = (next - now).saturating_sub(BURST);
        if wait.is_zero() {
            *used_until = next;
            return Ok(());
        }
        let message = format!("{} may make {per_second} requests a second; slow down", caller.user());
        Err(ApiError {
            retry_after_ms: Some(wait.as_millis() as u64 + 1),
            ..ErrorCode::RateLimited.because(message)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_in_a_string_do_not_count_as_nesting() {
        let nested = |depth| format!(r#"{{"a": {}{}}}"#, "[".repeat(depth), "]".repeat(depth));
        assert!(check_shape(nested(15).as_bytes()).is_ok());
        assert!(check_shape(nested(16).as_bytes()).is_err());
        assert!(check_shape(format!(r#"{{"a": "\\\"{}"}}"#, "[".repeat(99)).as_bytes()).is_ok());
    }

    #[test]
    fn a_limited_caller_is_admitted_after_the_stated_wait_and_does_not_delay_others() {
        let mut limiter = RateLimiter::default();
        let now = Instant::now();
        let [busy, other] = ["a", "b"].map(|user| Caller::from_tokens("t", user).unwrap());

        assert_eq!((0..50).filter(|_| limiter.admit(&busy, 10, now).is_ok()).count(), 10);

        let wait = limiter.admit(&busy, 10, now).unwrap_err().retry_after_ms.unwrap();
        assert_eq!(wait, 101);
        assert!(limiter.admit(&other, 10, now).is_ok());
        assert!(limiter.admit(&busy, 10, now + Duration::from_millis(wait)).is_ok());
    }
}
