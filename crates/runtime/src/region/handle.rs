//! Requests to the region's state machine from async code.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use sunward_domain::{JobId, NodeName, RegionName, SchedulingRequest};
use sunward_protocol::api::{ApiError, Caller, ErrorCode, Prospect, RegionStatus};
use sunward_scheduler::region::{Event, Request, Response};
use tokio::sync::oneshot;

use crate::driver::Mailbox;

type Reply = Result<Response, ApiError>;

/// A connection to the state machine of the region that this process runs.
#[derive(Clone)]
pub(super) struct RegionHandle {
    name: RegionName,
    mailbox: Mailbox<Event>,
    pending: PendingReplies,
}

impl RegionHandle {
    pub fn new(name: RegionName, mailbox: Mailbox<Event>, pending: PendingReplies) -> Self {
        Self { name, mailbox, pending }
    }

    pub fn name(&self) -> &RegionName {
        &self.name
    }

    /// Sends a request to the state machine and waits for its response.
    /// The response arrives only after any change that the request made is durable.
    pub async fn ask(&self, caller: &Caller, request: Request) -> Reply {
        let (token, reply) = self.pending.register();
        self.mailbox.tell(Event::Request { token, caller: caller.clone(), request });
        reply.await.unwrap_or_else(|_| Err(ErrorCode::Unavailable.because("the region is stopping")))
    }

    /// Returns the region's part of the fleet's status.
    pub async fn status(&self, caller: &Caller) -> Result<RegionStatus, ApiError> {
        let Response::Overview(status) = self.ask(caller, Request::Overview).await? else {
            unreachable!("a region always answers for its own status");
        };
        Ok(status)
    }

    pub async fn has_lease(&self, node: &NodeName) -> Result<bool, ApiError> {
        let relay = Caller::Operator("relay".parse().expect("a valid name"));
        let reply = self.ask(&relay, Request::HasLease(node.clone())).await?;
        Ok(matches!(reply, Response::HasLease(true)))
    }

    /// Returns whether and when this region could start a job, which may have any home.
    pub async fn prospect(
        &self,
        caller: &Caller,
        job: JobId,
        needs: SchedulingRequest,
    ) -> Result<Prospect, ApiError> {
        let Response::Prospect(prospect) = self.ask(caller, Request::Prospect(job, needs.into())).await?
        else {
            unreachable!("a region always answers for its own prospects");
        };
        Ok(prospect)
    }
}

/// The requests that the state machine has not answered yet, by token. Clones share one table.
#[derive(Clone, Default)]
pub(super) struct PendingReplies(Rc<RefCell<Table>>);

#[derive(Default)]
struct Table {
    last_token: u64,
    senders: HashMap<u64, oneshot::Sender<Reply>>,
}

impl PendingReplies {
    fn register(&self) -> (u64, oneshot::Receiver<Reply>) {
        let (sender, receiver) = oneshot::channel();
        let mut table = self.0.borrow_mut();
        table.last_token += 1;
        let token = table.last_token;
        table.senders.insert(token, sender);
        (token, receiver)
    }

    /// Hands the state machine's reply to the task that waits for it, unless that task has been dropped.
    pub fn complete(&self, token: u64, reply: Reply) {
        if let Some(sender) = self.0.borrow_mut().senders.remove(&token) {
            _ = sender.send(reply);
        }
    }
}
