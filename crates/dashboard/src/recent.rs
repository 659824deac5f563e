//! A cache of one visitor's latest events and log tails. The API reads both from the oldest entry,
//! so each refresh continues from the previous cursor.

use std::collections::VecDeque;

use sunward_client::{Client, Error};
use sunward_domain::JobId;
use sunward_protocol::api::{Event, LogPart};
use tokio::sync::Mutex;

const EVENTS_KEPT: usize = 200;
const LOGS_KEPT: usize = 8;
const LOG_BYTES_KEPT: usize = 64 << 10;
const PAGES_PER_REFRESH: usize = 40;

#[derive(Default)]
pub(crate) struct Recent {
    events: Mutex<(Option<String>, Vec<Event>)>,
    /// The cached log tails, most recently viewed first.
    logs: Mutex<VecDeque<(JobId, Tail)>>,
}

#[derive(Clone, Default)]
pub(crate) struct Tail {
    pub parts: VecDeque<LogPart>,
    /// Whether the beginning of the log has been dropped.
    pub is_cut: bool,
    /// Whether the job has written more than has been read.
    pub is_behind: bool,
    cursor: Option<String>,
}

impl Recent {
    /// Fetches any new events, and returns the latest ones, newest first.
    pub async fn events(&self, client: &Client) -> Result<Vec<Event>, Error> {
        let (cursor, events) = &mut *self.events.lock().await;
        for _ in 0..PAGES_PER_REFRESH {
            let page = client.events(cursor.clone()).await?;
            *cursor = Some(page.cursor);
            events.splice(..0, page.events.into_iter().rev());
            events.sort_by_key(|event| std::cmp::Reverse(event.reason.at));
            events.truncate(EVENTS_KEPT);
            // Stop if a region is unreachable, because each further page would wait for it again.
            if !page.more || !page.unreachable.is_empty() {
                break;
            }
        }
        Ok(events.clone())
    }

    pub async fn log(&self, client: &Client, id: &JobId) -> Result<Tail, Error> {
        let mut logs = self.logs.lock().await;
        let earlier = logs.iter().position(|(job, _)| job == id).and_then(|index| logs.remove(index));
        logs.truncate(LOGS_KEPT - 1);
        logs.push_front(earlier.unwrap_or_else(|| (id.clone(), Tail::default())));
        let tail = &mut logs[0].1;
        for _ in 0..PAGES_PER_REFRESH {
            let page = client.logs(id, tail.cursor.clone()).await?;
            tail.cursor = Some(page.cursor);
            tail.is_behind = page.more;
            page.parts.into_iter().for_each(|part| tail.add(part));
            if !page.more {
                break;
            }
        }
        Ok(tail.clone())
    }
}

impl Tail {
    fn add(&mut self, part: LogPart) {
        match self.parts.back_mut().filter(|last| (last.attempt, last.rank) == (part.attempt, part.rank)) {
            Some(last) => last.text += &part.text,
            None => self.parts.push_back(part),
        }
        let mut excess =
            self.parts.iter().map(|part| part.text.len()).sum::<usize>().saturating_sub(LOG_BYTES_KEPT);
        self.is_cut |= excess > 0;
        while let Some(first) = self.parts.pop_front_if(|first| first.text.len() <= excess) {
            excess -= first.text.len();
        }
        if let Some(first) = self.parts.front_mut() {
            first.text.drain(..first.text.ceil_char_boundary(excess));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_log_keeps_its_end() {
        let part = |attempt, text: &str| LogPart {
            attempt,
            region: "r".parse().unwrap(),
            rank: 0,
            text: text.into(),
            bytes: None,
            at: None,
        };
        let mut tail = Tail::default();

        [part(1, "gone"), part(2, &"日".repeat(30_000)), part(2, "end")]
            .into_iter()
            .for_each(|part| tail.add(part));

        assert!(tail.is_cut);
        assert_eq!(tail.parts.len(), 1);
        assert!(tail.parts[0].text.ends_with("日end"));
        assert!((LOG_BYTES_KEPT - 3..=LOG_BYTES_KEPT).contains(&tail.parts[0].text.len()));
    }
}
