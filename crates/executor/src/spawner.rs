//! One small process that forks every supervisor. Starting this binary anew for each would cost more than
//! all the rest of a launch.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, PipeReader, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use fork::Fork;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use rustix::process::{WaitOptions, wait};

use crate::{AttemptFolder, COMMAND, ContainerEngine, Launch, supervisor};

/// A request is three descriptors, so that it arrives whole or not at all:
/// - the attempt's lock, which is thus held from before the supervisor exists;
/// - a file in memory with the attempt's folder and secrets, which only that supervisor reads;
/// - a pipe that closes when the supervisor ends. They are let go of in this order.
type Request<Descriptor> = [Descriptor; 3];
const REQUEST_BYTES: usize = rustix::cmsg_space!(ScmRights(3));

/// The agent's end. The process is started when it is first needed, and ends with the agent.
pub struct Spawner {
    sunward: PathBuf,
    running: Option<(Child, OwnedFd)>,
}

impl Spawner {
    pub fn new(sunward: PathBuf) -> Self {
        Self { sunward, running: None }
    }

    /// Starts a supervisor. Nothing comes through the pipe that this returns, which closes when it has ended.
    pub fn supervise(
        &mut self,
        folder: &AttemptFolder,
        launch: &Launch,
        secrets: &BTreeMap<String, String>,
    ) -> io::Result<PipeReader> {
        launch.write(folder)?;
        let lock = folder.acquire_lock()?;
        let (end, life) = io::pipe()?;
        let mut brief = File::from(memfd_create("brief", MemfdFlags::CLOEXEC)?);
        brief.write_all(&serde_json::to_vec(&(folder.path(), secrets))?)?;
        brief.rewind()?;
        let request = [lock.as_fd(), brief.as_fd(), life.as_fd()];
        if self.running.as_ref().is_none_or(|(_, socket)| send(socket, request).is_err()) {
            send(self.restart()?, request)?;
        }
        drop(lock);
        Ok(end)
    }

    fn restart(&mut self) -> io::Result<&OwnedFd> {
        if let Some((mut process, _)) = self.running.take() {
            process.kill().and_then(|()| process.wait())?;
        }
        let (ours, theirs) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let mut command = Command::new(&self.sunward);
        command.args([COMMAND, "supervise"]).env_clear().envs(ContainerEngine::environment());
        let process = command.stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(&self.running.insert((process, ours)).1)
    }
}

fn send(socket: &OwnedFd, request: Request<BorrowedFd>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); REQUEST_BYTES];
    let mut descriptors = SendAncillaryBuffer::new(&mut space);
    descriptors.push(SendAncillaryMessage::ScmRights(&request));
    net::sendmsg(socket, &[IoSlice::new(b".")], &mut descriptors, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
    Ok(())
}

/// `None` once the agent has gone.
fn receive(socket: BorrowedFd) -> io::Result<Option<Request<OwnedFd>>> {
    let mut space = [MaybeUninit::uninit(); REQUEST_BYTES];
    let mut descriptors = RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut descriptors, RecvFlags::CMSG_CLOEXEC)?;
    let Some(RecvAncillaryMessage::ScmRights(request)) = descriptors.drain().next() else { return Ok(None) };
    Ok(request.collect::<Vec<_>>().try_into().ok())
}

/// The spawner's life. It has one thread, which is what makes a fork safe. A fork returns from here too.
pub(crate) fn serve() -> io::Result<()> {
    let (stdin, endings) = (io::stdin(), SigSet::from(Signal::SIGCHLD));
    endings.thread_block()?;
    let signals = SignalFd::with_flags(&endings, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    loop {
        let mut sources =
            [stdin.as_fd(), signals.as_fd()].map(|source| PollFd::new(source, PollFlags::POLLIN));
        _ = poll(&mut sources, PollTimeout::NONE);
        signals.read_signal()?;
        while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
        if sources[0].any() == Some(false) {
            continue;
        }
        let Some([lock, brief, life]) = receive(stdin.as_fd())? else { return Ok(()) };
        let Ok(Fork::Child) = fork::fork() else {
            drop((lock, brief, life));
            continue;
        };
        nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
        endings.thread_unblock()?;
        let (folder, secrets) = serde_json::from_str(&io::read_to_string(File::from(brief))?)?;
        let result = supervisor::supervise(&AttemptFolder::at(folder), secrets);
        drop((lock, life));
        return result;
    }
}
