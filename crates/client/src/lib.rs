//! A client of Sunward's NATS API. Every call is idempotent, and is retried during a short outage.

mod files;

use std::path::Path;
use std::time::{Duration, Instant};

use async_nats::{Message, RequestErrorKind};
use backon::Retryable;
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sunward_connection::{LoginError, QUICK_BACKOFF, connect_options};
use sunward_domain::policy::PlannerMode;
use sunward_domain::{FileSet, JobId, JobSpec, NodeName, RegionName};
use sunward_files::{Downloaded, Progress, Upload};
use sunward_formats::document::{self, FileError};
use sunward_protocol::api::{
    ApiError, AuditPage, AuditRequest, BackupRequest, Backups, CHUNK_HEADER, ClientFile, ClusterStatus,
    Drain, ErrorCode, EventPage, EventsRequest, ExecReply, ExecRequest, Explanation, Failure, Fleet,
    FleetPlan, FleetRequest, JobPage, JobRequest, JobStatus, JobSummary, ListRequest, LogPage, LogsRequest,
    LostRequest, MigrateRequest, ModeRequest, Preview, PriceRequest, ReclaimRequest, Reclaimed,
    RegionForecast, RegionRequest, ResubmitRequest, SubmitRequest, Submitted, UpdateRequest, UsagePage,
    UsageRequest, Verb,
};

use self::files::ApiStore;

/// How long one try of a request waits for its reply.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);
/// How long after its first try a failed request is still retried.
const RETRY_PERIOD: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot connect to {urls}: {cause}")]
    Connect { urls: String, cause: async_nats::ConnectError },
    #[error(
        "{urls} refused the login {user}: it was revoked or replaced, or the site's NATS server does not have it yet; ask an operator"
    )]
    Refused { urls: String, user: String },
    #[error(transparent)]
    Login(#[from] LoginError),
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(transparent)]
    Files(#[from] sunward_files::Error),
    #[error("the reply was not understood: {0}")]
    BadReply(#[from] serde_json::Error),
}

impl Error {
    /// Whether the region or the connection to it is down, so that a later try may succeed.
    pub fn is_outage(&self) -> bool {
        match self {
            Self::Connect { cause, .. } => matches!(
                cause.kind(),
                async_nats::ConnectErrorKind::Io | async_nats::ConnectErrorKind::TimedOut
            ),
            Self::Api(error) => error.code == ErrorCode::Unavailable,
            Self::Files(error) => matches!(error, sunward_files::Error::Unavailable(_)),
            Self::Refused { .. } | Self::Login(_) | Self::BadReply(_) => false,
        }
    }
}

/// Reads a client file, and the certificate and credentials files that it names.
pub fn read_client_file(path: &Path) -> Result<ClientFile, FileError> {
    let mut file: ClientFile = document::load(path, |text| document::from_json(text.as_bytes()))?;
    for text in file.ca.iter_mut().chain(&mut file.creds).filter(|text| !text.contains("-----BEGIN")) {
        *text = document::load(&path.with_file_name("").join(&text), |text| Ok(text.to_owned()))?;
    }
    Ok(file)
}

#[derive(Clone)]
pub struct Client {
    nats: async_nats::Client,
    subject_prefix: String,
    retry_period: Duration,
}

impl Client {
    /// Connects, and retries through an outage for as long as a request would.
    pub async fn connect(file: &ClientFile) -> Result<Self, Error> {
        let started = Instant::now();
        let may_retry = |error: &Error| error.is_outage() && started.elapsed() < RETRY_PERIOD;
        (|| Self::connect_once(file)).retry(QUICK_BACKOFF).when(may_retry).await
    }

    pub async fn connect_once(file: &ClientFile) -> Result<Self, Error> {
        let options = connect_options(&file.login())?.custom_inbox_prefix(&file.inbox_prefix);
        let nats = sunward_connection::connect(options, &file.urls).await.map_err(|cause| {
            match (file.urls.join(", "), cause.kind()) {
                (urls, async_nats::ConnectErrorKind::AuthorizationViolation) => {
                    Error::Refused { urls, user: file.user.clone() }
                }
                (urls, _) => Error::Connect { urls, cause },
            }
        })?;
        Ok(Self { nats, subject_prefix: file.subject_prefix.clone(), retry_period: RETRY_PERIOD })
    }

    /// Disables retries, for a caller that polls and will soon repeat the call anyway.
    pub fn without_retries(self) -> Self {
        Self { retry_period: Duration::ZERO, ..self }
    }

    /// Submits a job. If there is no idempotency `key`, a random one is used, so that a retry cannot submit
    /// it twice.
    pub async fn submit(&self, job: JobSpec, key: Option<String>) -> Result<JobId, Error> {
        let key = key.unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        self.create(Verb::Submit, &SubmitRequest { key: Some(key.clone()), job }, &key).await
    }

    /// Submits a copy of an earlier job. A missing idempotency key is generated as in [`Self::submit`].
    pub async fn resubmit(&self, mut request: ResubmitRequest) -> Result<JobId, Error> {
        let key = request.key.get_or_insert_with(|| uuid::Uuid::new_v4().to_string()).clone();
        self.create(Verb::Resubmit, &request, &key).await
    }

    async fn create(&self, verb: Verb, request: &impl Serialize, key: &str) -> Result<JobId, Error> {
        match self.call(verb, request).await {
            Ok(Submitted { id }) => Ok(id),
            Err(Error::Api(error)) if error.code == ErrorCode::Unavailable => {
                let message =
                    format!("{error}; the job may have been accepted, so submit it again with the key {key}");
                Err(ApiError { message, ..error }.into())
            }
            Err(error) => Err(error),
        }
    }

    pub async fn preview(&self, job: JobSpec) -> Result<Preview, Error> {
        self.call(Verb::Preview, &SubmitRequest { key: None, job }).await
    }

    pub async fn update(&self, request: &UpdateRequest) -> Result<JobStatus, Error> {
        self.call(Verb::Update, request).await
    }

    pub async fn drain(&self, place: NodeName, force: bool) -> Result<Drain, Error> {
        self.call(Verb::Drain, &Drain { place, force }).await
    }

    pub async fn undrain(&self, place: NodeName) -> Result<Drain, Error> {
        self.call(Verb::Undrain, &Drain { place, force: false }).await
    }

    pub async fn status(&self, id: &JobId) -> Result<JobStatus, Error> {
        self.call(Verb::Status, &JobRequest { id: id.clone() }).await
    }

    pub async fn cancel(&self, id: &JobId) -> Result<JobStatus, Error> {
        self.call(Verb::Cancel, &JobRequest { id: id.clone() }).await
    }

    /// Deletes the files of a job that has ended.
    pub async fn purge(&self, id: &JobId) -> Result<JobStatus, Error> {
        self.call(Verb::Purge, &JobRequest { id: id.clone() }).await
    }

    pub async fn migrate(&self, id: &JobId, to: &RegionName) -> Result<JobStatus, Error> {
        self.call(Verb::Migrate, &MigrateRequest { id: id.clone(), to: to.clone() }).await
    }

    pub async fn explain(&self, id: &JobId) -> Result<Explanation, Error> {
        self.call(Verb::Explain, &JobRequest { id: id.clone() }).await
    }

    pub async fn logs(&self, id: &JobId, cursor: Option<String>) -> Result<LogPage, Error> {
        self.log_page(&LogsRequest::of(id.clone(), cursor)).await
    }

    pub async fn log_page(&self, request: &LogsRequest) -> Result<LogPage, Error> {
        self.call(Verb::Logs, request).await
    }

    pub async fn list_page(&self, request: &ListRequest) -> Result<JobPage, Error> {
        self.call(Verb::List, request).await
    }

    /// Lists jobs, reading every page.
    pub async fn list(&self, all: bool) -> Result<Vec<JobSummary>, Error> {
        let mut jobs = Vec::new();
        let mut request = ListRequest { all, ..ListRequest::default() };
        loop {
            let page = self.list_page(&request).await?;
            jobs.extend(page.jobs);
            request.cursor = page.cursor;
            if request.cursor.is_none() {
                return Ok(jobs);
            }
        }
    }

    pub async fn fleet(&self) -> Result<Fleet, Error> {
        self.call(Verb::Fleet, &FleetRequest {}).await
    }

    /// Returns the forecast of `region`, or by default of the region that this client is connected to.
    pub async fn forecast(&self, region: Option<RegionName>) -> Result<RegionForecast, Error> {
        self.call(Verb::Forecast, &RegionRequest { region }).await
    }

    pub async fn reclaim(&self, node: NodeName) -> Result<Reclaimed, Error> {
        self.call(Verb::Reclaim, &ReclaimRequest { node }).await
    }

    pub async fn set_price(&self, request: &PriceRequest) -> Result<ClusterStatus, Error> {
        self.call(Verb::Price, request).await
    }

    /// Returns the fleet's plan, with hourly detail for `region`.
    pub async fn plan(&self, region: Option<RegionName>) -> Result<FleetPlan, Error> {
        self.call(Verb::Plan, &RegionRequest { region }).await
    }

    /// Sets the planner's mode in every reachable region. An unreachable region keeps its previous mode.
    pub async fn set_planner_mode(&self, mode: PlannerMode) -> Result<FleetPlan, Error> {
        self.call(Verb::Mode, &ModeRequest { mode }).await
    }

    /// Declares `region` lost, and returns each region's state afterwards. An unreachable region does not
    /// receive the declaration.
    pub async fn declare_lost(&self, region: RegionName) -> Result<Fleet, Error> {
        self.call(Verb::Lost, &LostRequest { region }).await
    }

    pub async fn backups(&self, request: &BackupRequest) -> Result<Backups, Error> {
        self.call(Verb::Backup, request).await
    }

    pub async fn events(&self, cursor: Option<String>) -> Result<EventPage, Error> {
        self.call(Verb::Events, &EventsRequest { cursor }).await
    }

    /// Returns a usage report, reading every page.
    pub async fn usage(&self, request: &UsageRequest) -> Result<UsagePage, Error> {
        let mut whole: UsagePage = self.call(Verb::Usage, request).await?;
        while let Some(cursor) = whole.cursor.take() {
            let next = UsageRequest {
                from: Some(whole.from),
                to: Some(whole.to),
                by: request.by.clone(),
                cursor: Some(cursor),
            };
            let page: UsagePage = self.call(Verb::Usage, &next).await?;
            whole.rows.extend(page.rows);
            whole.unreachable.extend(page.unreachable);
            whole.cursor = page.cursor;
        }
        whole.unreachable.sort();
        whole.unreachable.dedup();
        Ok(whole)
    }

    pub async fn exec(&self, request: &ExecRequest) -> Result<ExecReply, Error> {
        self.call(Verb::Exec, request).await
    }

    pub async fn audit(&self, request: &AuditRequest) -> Result<AuditPage, Error> {
        self.call(Verb::Audit, request).await
    }

    /// Uploads a working directory, for a job's `inputs`.
    pub async fn upload(&self, folder: &Path, progress: impl Fn(Progress)) -> Result<Upload, Error> {
        Ok(sunward_files::upload(folder, &ApiStore::new(self, None, progress)).await?)
    }

    /// Downloads the top-level folder `top` of a job's files into `folder`. Each entry of `beside` is another
    /// top-level folder, with the name of the subfolder that it is written to.
    pub async fn download(
        &self,
        job: &JobId,
        files: FileSet,
        top: &'static str,
        beside: &[(&'static str, &str)],
        folder: &Path,
        progress: impl Fn(Progress),
    ) -> Result<Downloaded, Error> {
        let store = ApiStore::new(self, Some(job), progress);
        Ok(sunward_files::download(&store, files, top, beside, folder).await?)
    }

    async fn call<T: DeserializeOwned>(&self, verb: Verb, request: &impl Serialize) -> Result<T, Error> {
        Ok(serde_json::from_slice(&self.send(verb, serde_json::to_vec(request)?.into()).await?)?)
    }

    /// Sends a request, and retries it while the region is unavailable or rate-limits the caller.
    async fn send(&self, verb: Verb, body: Bytes) -> Result<Bytes, ApiError> {
        let started = Instant::now();
        let is_retryable =
            |error: &ApiError| error.code == ErrorCode::Unavailable || retry_after(error).is_some();
        (|| self.send_once(verb, body.clone()))
            .retry(QUICK_BACKOFF)
            .when(|error| is_retryable(error) && started.elapsed() < self.retry_period)
            .adjust(|error, delay| retry_after(error).or(delay))
            .await
    }

    /// Sends a request once. The timeout is applied here, because async-nats's own does not run while it is
    /// disconnected.
    async fn send_once(&self, verb: Verb, body: Bytes) -> Result<Bytes, ApiError> {
        let request = self.nats.request(format!("{}.{verb}", self.subject_prefix), body);
        let region = self.subject_prefix.split('.').nth(2).unwrap_or_default();
        let unavailable = |what: &str| ErrorCode::Unavailable.because(format!("region {region} {what}"));
        match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
            Ok(Ok(reply)) => read_reply(reply),
            Ok(Err(error)) if error.kind() == RequestErrorKind::NoResponders => {
                Err(unavailable("is not running"))
            }
            Ok(Err(error)) => Err(unavailable(&format!("cannot be reached: {error}"))),
            Err(_) => Err(unavailable("did not answer")),
        }
    }
}

/// The delay that a rate-limited reply asks for, up to [`RETRY_PERIOD`].
fn retry_after(error: &ApiError) -> Option<Duration> {
    match error {
        ApiError { code: ErrorCode::RateLimited, retry_after_ms: Some(millis), .. } => {
            Some(Duration::from_millis(*millis).min(RETRY_PERIOD))
        }
        _ => None,
    }
}

fn read_reply(reply: Message) -> Result<Bytes, ApiError> {
    let is_chunk = reply.headers.is_some_and(|headers| headers.get(CHUNK_HEADER).is_some());
    match serde_json::from_slice(&reply.payload) {
        Ok(Failure { error }) if !is_chunk => Err(error),
        _ => Ok(reply.payload),
    }
}
