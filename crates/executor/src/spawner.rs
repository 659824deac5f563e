//! The spawner: one small process that forks every supervisor. Executing the binary afresh for each
//! supervisor would take longer than the rest of a launch.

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

/// A request for a supervisor. It is three file descriptors in one message, so it arrives whole or not at
/// all:
/// - the attempt's lock, which is therefore held before the supervisor exists;
/// - an in-memory file with the attempt's folder and secrets, which only that supervisor reads;
/// - the write end of a pipe, which closes when the supervisor exits.
///
/// They are closed in this order, so the lock is free by the time the agent sees the pipe close.
type Request<Descriptor> = [Descriptor; 3];
const REQUEST_BYTES: usize = rustix::cmsg_space!(ScmRights(3));

/// The agent's handle to the spawner process, which starts on first use and exits with the agent.
pub struct Spawner {
    sunward: PathBuf,
    running: Option<(Child, OwnedFd)>,
}

impl Spawner {
    pub fn new(sunward: PathBuf) -> Self {
        Self { sunward, running: None }
    }

    /// Starts a supervisor. The returned pipe carries no data, and closes when the supervisor exits.
    pub fn supervise(
        &mut self,
        folder: &AttemptFolder,
        launch: &Launch,
        secrets: &BTreeMap<String, String>,
    ) -> io::Result<PipeReader> {
        launch.write(folder)?;
        let lock = folder.acquire_lock()?;
        let (exit_reader, exit_writer) = io::pipe()?;
        let mut arguments = File::from(memfd_create("arguments", MemfdFlags::CLOEXEC)?);
        arguments.write_all(&serde_json::to_vec(&(folder.path(), secrets))?)?;
        arguments.rewind()?;
        let request = [lock.as_fd(), arguments.as_fd(), exit_writer.as_fd()];
        if self.running.as_ref().is_none_or(|(_, socket)| send(socket, request).is_err()) {
            send(self.restart()?, request)?;
        }
        drop(lock);
        Ok(exit_reader)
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

/// Receives the next request, or `None` once the agent has exited.
fn receive(socket: BorrowedFd) -> io::Result<Option<Request<OwnedFd>>> {
    let mut space = [MaybeUninit::uninit(); REQUEST_BYTES];
    let mut descriptors = RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut descriptors, RecvFlags::CMSG_CLOEXEC)?;
    let Some(RecvAncillaryMessage::ScmRights(request)) = descriptors.drain().next() else { return Ok(None) };
    Ok(request.collect::<Vec<_>>().try_into().ok())
}

/// The spawner's main loop. Each forked supervisor also returns from this function when its job ends.
///
/// The process has only one thread, which makes forking safe.
pub(crate) fn serve() -> io::Result<()> {
    let stdin = io::stdin();
    let child_exits = SigSet::from(Signal::SIGCHLD);
    child_exits.thread_block()?;
    let signals = SignalFd::with_flags(&child_exits, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    loop {
        let mut sources =
            [stdin.as_fd(), signals.as_fd()].map(|source| PollFd::new(source, PollFlags::POLLIN));
        _ = poll(&mut sources, PollTimeout::NONE);
        signals.read_signal()?;
        while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
        if sources[0].any() == Some(false) {
            continue;
        }
        let Some([lock, arguments, exit_writer]) = receive(stdin.as_fd())? else { return Ok(()) };
        let Ok(Fork::Child) = fork::fork() else {
            drop((lock, arguments, exit_writer));
            continue;
        };
        nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
        child_exits.thread_unblock()?;
        let (folder, secrets) = serde_json::from_str(&io::read_to_string(File::from(arguments))?)?;
        let result = supervisor::supervise(&AttemptFolder::at(folder), secrets);
        drop((lock, exit_writer));
        return result;
    }
}
