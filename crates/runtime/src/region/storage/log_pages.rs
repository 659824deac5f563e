//! Writes the log pages that nodes send.
//!
//! A node sends a log's last page several times a second. A bucket charges for each write, and may allow only one a
//! second to a name. The region therefore serves that page from its memory, and writes it when it is full, when its
//! rank ends, or after [`MAX_DELAY`]. If the region restarts, the node sends the page again.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::StreamExt;
use sunward_files::Error;
use tokio::sync::Mutex;

use super::store::{LogPageId, RegionStore};
use crate::node::LOG_PAGE_BYTES;
use crate::relay::calls::{LogPageStored, PutLogPage, PutLogTimes};
use crate::relay::{LogId, Writing};

const MAX_DELAY: Duration = Duration::from_secs(30);
/// How long a page is kept that the store does not take.
const MAX_AGE: Duration = Duration::from_secs(3600);
const CHECK_INTERVAL: Duration = Duration::from_secs(5);
const CONCURRENT_WRITES: usize = 32;

/// A log, a rank and the number of a page.
type PageKey = (LogId, u16, u64);

pub(crate) struct LogPages {
    store: RegionStore,
    /// Since when each held page has waited. Its lock is held during a write, so that no write overtakes another.
    waiting: RefCell<HashMap<PageKey, Rc<Mutex<Instant>>>>,
}

impl LogPages {
    /// Also starts the task that writes the pages which have stopped growing.
    pub fn start(store: RegionStore) -> Rc<Self> {
        let pages = Rc::new(Self { store, waiting: RefCell::default() });
        actix::spawn(pages.clone().write_overdue_pages());
        pages
    }

    /// Takes the timestamps of a page. They are written with its text, which follows them.
    pub async fn put_times(&self, call: PutLogTimes, times: Bytes) -> Result<(), Error> {
        let page = LogPageId::times(&call.log, call.rank, call.page);
        if !self.store.is_bucket() {
            return self.store.put_log_page(page, times).await.map(drop);
        }
        self.store.hold_log_page(page, times);
        self.wait_of((call.log, call.rank, call.page));
        Ok(())
    }

    pub async fn put_text(&self, call: PutLogPage, text: Bytes) -> Result<LogPageStored, Error> {
        let page = |number| LogPageId::text(&call.log, call.rank, number);
        let (is_new, stored) = if self.store.is_bucket() {
            let may_wait = call.writing == Writing::MayWait && (text.len() as u64) < LOG_PAGE_BYTES;
            let key = (call.log.clone(), call.rank, call.page);
            let is_new = self.store.hold_log_page(page(call.page), text);
            let is_written = self.write_if(key, |waited| !may_wait || waited >= MAX_DELAY).await?;
            (is_new, if is_written { LogPageStored::Written } else { LogPageStored::Buffered })
        } else {
            (self.store.put_log_page(page(call.page), text).await?, LogPageStored::Written)
        };
        let follows_gap = is_new && call.page > 0 && !self.store.has_log_page(page(call.page - 1)).await?;
        Ok(if follows_gap { LogPageStored::FollowsGap } else { stored })
    }

    fn wait_of(&self, key: PageKey) -> Rc<Mutex<Instant>> {
        self.waiting.borrow_mut().entry(key).or_insert_with(|| Mutex::new(Instant::now()).into()).clone()
    }

    /// Writes a held page and its timestamps if that `is_due` after the time that it has waited. Returns whether it
    /// did.
    async fn write_if(&self, key: PageKey, is_due: impl Fn(Duration) -> bool) -> Result<bool, Error> {
        let wait = self.wait_of(key.clone());
        let mut since = wait.lock().await;
        if !is_due(since.elapsed()) {
            return Ok(false);
        }
        for page in parts(&key) {
            self.store.write_held_log_page(page).await?;
        }
        *since = Instant::now();
        Ok(true)
    }

    async fn write_overdue_pages(self: Rc<Self>) {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let keys: Vec<_> = self.waiting.borrow().keys().cloned().collect();
            let write = async |key| _ = self.write_if(key, |waited| waited >= MAX_DELAY).await;
            futures::stream::iter(keys).for_each_concurrent(CONCURRENT_WRITES, write).await;
            self.waiting.borrow_mut().retain(|key, wait| {
                if wait.try_lock().is_ok_and(|since| since.elapsed() > MAX_AGE) {
                    parts(key).into_iter().for_each(|page| self.store.drop_held_log_page(page));
                }
                Rc::strong_count(wait) > 1
                    || parts(key).into_iter().any(|page| self.store.held_log_page(page).is_some())
            });
        }
    }
}

/// A page's two objects. The timestamps come first, so that a reader never finds text without them.
fn parts((log, rank, number): &PageKey) -> [LogPageId<'_>; 2] {
    [LogPageId::times(log, *rank, *number), LogPageId::text(log, *rank, *number)]
}
