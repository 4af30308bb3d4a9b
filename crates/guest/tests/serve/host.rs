//! Plays the host to a real guest, which runs unconfined in a child process.
//!
//! The guest needs a process of its own because it reaps every child. It signals only processes that have a
//! tag derived from its own process id, which are those that it started.

use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use shutfast_guest::GuestContext;
use shutfast_meter::ProcessTable;
use shutfast_protocol::{
    Decoder, ExitStatus, GuestMessage, HostMessage, MAX_GUEST_MESSAGE_BYTES, ProcessId, Program,
    Start, Stream, Streams, Task, encode,
};

const TIMEOUT: Duration = Duration::from_secs(30);
/// This argument makes the test binary run as the guest.
pub const GUEST_ARGUMENT: &str = "--run-guest";

/// The main function of the child process. Its standard input is the channel.
pub fn run_guest() -> ! {
    // Tags count down from this limit. Under a low one, other processes could have the same values.
    let limit = rustix::process::getrlimit(shutfast_sys::exec::tag_resource());
    assert!(limit.maximum.is_none_or(|maximum| maximum > u64::MAX / 2));
    let channel = std::io::stdin().as_fd().try_clone_to_owned().unwrap();
    let context = GuestContext::new(ProcessTable::on_host(None).unwrap());
    std::process::exit(shutfast_guest::serve(channel.into(), context));
}

/// All that the guest has said about one process.
#[derive(Default)]
pub struct Transcript {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub acknowledged_input: usize,
    pub status: Option<ExitStatus>,
}

pub struct TestHost {
    guest: Child,
    channel: UnixStream,
    decoder: Decoder,
}

impl TestHost {
    pub fn new() -> Self {
        let (channel, guest_end) = UnixStream::pair().unwrap();
        channel.set_read_timeout(Some(TIMEOUT)).unwrap();
        channel.set_write_timeout(Some(TIMEOUT)).unwrap();
        let guest = Command::new(std::env::current_exe().unwrap())
            .arg(GUEST_ARGUMENT)
            .stdin(OwnedFd::from(guest_end))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        Self {
            guest,
            channel,
            decoder: Decoder::new(MAX_GUEST_MESSAGE_BYTES),
        }
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.channel.write_all(bytes).unwrap();
    }

    pub fn send(&mut self, id: ProcessId, message: HostMessage) {
        let mut frame = Vec::new();
        encode(&(id, message), &mut frame);
        self.send_bytes(&frame);
    }

    pub fn start_task(&mut self, id: ProcessId, task: Task) {
        let start = Start {
            task,
            streams: Streams::Separate,
            is_one_shot: false,
            cpu_limit: None,
        };
        self.send(id, HostMessage::Start(Box::new(start)));
    }

    pub fn start(&mut self, id: ProcessId, argv: &[&str]) {
        self.start_task(id, program(argv));
    }

    /// The next message, but for the pids, which no test here needs.
    pub fn receive(&mut self) -> (ProcessId, GuestMessage) {
        loop {
            match self.decoder.next_frame().unwrap() {
                Some((_, GuestMessage::Pid(_))) => continue,
                Some(frame) => return frame,
                None => {}
            }
            let is_open = self
                .decoder
                .fill(self.channel.as_fd())
                .expect("the guest answers in time");
            assert!(is_open, "the guest closed the channel");
        }
    }

    /// Reads messages, which must all be about process `id`, until `is_enough`. It acknowledges nothing.
    pub fn read_until(
        &mut self,
        id: ProcessId,
        is_enough: impl Fn(&Transcript) -> bool,
    ) -> Transcript {
        let mut seen = Transcript::default();
        while !is_enough(&seen) {
            let (sender, message) = self.receive();
            assert_eq!(sender, id, "{message:?}");
            match message {
                GuestMessage::Output(Stream::Stdout, bytes) => seen.stdout.extend(bytes),
                GuestMessage::Output(Stream::Stderr, bytes) => seen.stderr.extend(bytes),
                GuestMessage::Ack(count) => seen.acknowledged_input += count,
                GuestMessage::Ended(ending) => seen.status = Some(ending.status),
                other => panic!("unexpected {other:?}"),
            }
        }
        seen
    }

    pub fn read_to_end(&mut self, id: ProcessId) -> Transcript {
        self.read_until(id, |seen| seen.status.is_some())
    }

    pub fn read_line(&mut self, id: ProcessId) -> String {
        let seen = self.read_until(id, |seen| seen.stdout.ends_with(b"\n"));
        String::from_utf8(seen.stdout)
            .unwrap()
            .trim_end()
            .to_owned()
    }

    /// Asserts that the guest is serving, and that it has sent nothing that is still unread.
    pub fn assert_only_pong(&mut self) {
        self.send(99, HostMessage::Ping);
        let reply = self.receive();
        assert!(matches!(reply, (99, GuestMessage::Pong)), "{reply:?}");
    }

    pub fn close(&self) {
        self.channel.shutdown(std::net::Shutdown::Write).unwrap();
    }

    pub fn guest_exit_code(&mut self) -> Option<i32> {
        wait_until(|| self.guest.try_wait().unwrap().is_some());
        self.guest.wait().unwrap().code()
    }
}

impl Drop for TestHost {
    fn drop(&mut self) {
        // The guest kills its processes when the channel closes. It may have exited already.
        let _ = self.channel.shutdown(std::net::Shutdown::Both);
        if !std::thread::panicking() {
            self.guest_exit_code();
        }
    }
}

pub fn program(argv: &[&str]) -> Task {
    Task::Program(Program {
        argv: argv.iter().map(Into::into).collect(),
        env: vec![("PATH".into(), "/usr/bin:/bin".into())],
        folder: "/".into(),
        script: None,
        may_fork: false,
    })
}

pub fn wait_until(mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !is_done() {
        assert!(Instant::now() < deadline, "timed out");
        std::thread::sleep(Duration::from_millis(5));
    }
}
