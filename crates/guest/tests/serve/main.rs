//! Drives the guest's loop over a socket pair, as the host does.
//!
//! This binary is also the guest, which may fork only while it has one thread. The standard test harness starts
//! others, so `main` runs the tests itself.

mod host;

use std::time::Duration;

use shutfast_protocol::{
    CHUNK, Decoder, ExitStatus, FileKind, FileOp, FileStatus, HostMessage, MAX_HOST_MESSAGE_BYTES,
    ProcessId, Start, Streams, Task, WINDOW,
};

use crate::host::{GUEST_ARGUMENT, TestHost, program, run_guest, wait_until};

macro_rules! with_names {
    ($($test:ident,)+) => { [$((stringify!($test), $test as fn()),)+] };
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if arguments == [GUEST_ARGUMENT] {
        run_guest();
    }
    let tests = with_names![
        a_ping_is_answered_under_its_id,
        output_and_exit_status_are_reported,
        a_program_that_cannot_start_is_reported_and_the_guest_goes_on,
        a_whole_window_of_input_is_delivered_and_acknowledged,
        input_beyond_the_pipe_is_not_acknowledged_until_it_is_read,
        output_stops_at_the_window_until_it_is_acknowledged,
        kill_ends_a_process_with_its_descendants_and_no_other,
        a_signal_reaches_the_handler_of_a_process,
        a_signal_reaches_descendants,
        an_unknown_signal_or_process_is_ignored,
        a_file_is_written_and_read_back,
        the_header_of_an_oversized_frame_ends_the_guest_and_its_processes,
        a_garbled_frame_ends_the_guest_and_its_processes,
        closing_the_channel_ends_every_process,
        a_one_shot_guest_exits_with_its_process_and_leaves_nothing_running,
    ];
    let filter = arguments.first().filter(|word| !word.starts_with('-'));
    for (name, test) in tests {
        if filter.is_none_or(|filter| name.contains(filter.as_str())) {
            test();
            println!("test {name} ... ok");
        }
    }
}

/// Prints the ids of a shell and of a child in another session, and waits.
const WITH_DETACHED_CHILD: [&str; 3] = ["sh", "-c", "setsid sleep 60 & echo $$ $!; wait"];

/// Returns the kernel's ids of the two processes.
fn start_with_detached_child(host: &mut TestHost, id: ProcessId) -> Vec<String> {
    host.start(id, &WITH_DETACHED_CHILD);
    let pids: Vec<String> = host.read_line(id).split(' ').map(Into::into).collect();
    assert_eq!(count_running(&pids), 2);
    pids
}

/// A zombie is not running: the host's init may be slow to reap an orphan.
fn count_running(pids: &[String]) -> usize {
    let is_running = |pid: &&String| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status"));
        status.is_ok_and(|status| !status.contains("State:\tZ") && !status.contains("State:\tX"))
    };
    pids.iter().filter(is_running).count()
}

fn a_ping_is_answered_under_its_id() {
    TestHost::new().assert_only_pong();
}

fn output_and_exit_status_are_reported() {
    let mut host = TestHost::new();
    host.start(1, &["sh", "-c", "echo out; echo err >&2; exit 7"]);
    let seen = host.read_to_end(1);
    assert_eq!(seen.stdout, b"out\n");
    assert_eq!(seen.stderr, b"err\n");
    assert_eq!(seen.status, Some(ExitStatus::Exited(7)));
}

fn a_program_that_cannot_start_is_reported_and_the_guest_goes_on() {
    let mut host = TestHost::new();
    host.start(1, &["shutfast-no-such-program"]);
    assert_eq!(host.read_to_end(1).status, Some(ExitStatus::NotFound));
    host.start(2, &["/"]);
    assert_eq!(
        host.read_to_end(2).status,
        Some(ExitStatus::NotStarted {
            errno: libc::EISDIR
        })
    );
    host.assert_only_pong();
}

fn a_whole_window_of_input_is_delivered_and_acknowledged() {
    let input: Vec<u8> = (0..WINDOW).map(|index| (index % 251) as u8).collect();
    let mut host = TestHost::new();
    host.start(1, &["cat"]);
    for chunk in input.chunks(CHUNK) {
        host.send(1, HostMessage::Input(chunk.to_vec()));
    }
    host.send(1, HostMessage::CloseInput);
    let seen = host.read_to_end(1);
    assert_eq!(seen.acknowledged_input, WINDOW);
    assert!(seen.stdout == input);
    assert_eq!(seen.status, Some(ExitStatus::Exited(0)));
}

fn input_beyond_the_pipe_is_not_acknowledged_until_it_is_read() {
    let mut host = TestHost::new();
    host.start(1, &["sleep", "60"]);
    // A pipe holds sixteen pages.
    let pipe_bytes = 16 * rustix::param::page_size();
    host.send(1, HostMessage::Input(vec![0; pipe_bytes + CHUNK]));
    host.read_until(1, |seen| seen.acknowledged_input > 0);
    host.assert_only_pong();
    host.send(1, HostMessage::Kill);
    assert_eq!(host.read_to_end(1).acknowledged_input, 0);
}

fn output_stops_at_the_window_until_it_is_acknowledged() {
    let mut host = TestHost::new();
    host.start(1, &["cat", "/dev/zero"]);
    let seen = host.read_until(1, |seen| seen.stdout.len() >= WINDOW);
    assert_eq!(seen.stdout.len(), WINDOW);
    std::thread::sleep(Duration::from_millis(50));
    host.assert_only_pong();

    // A full window holds up no other process.
    host.start(2, &["echo", "other"]);
    assert_eq!(host.read_to_end(2).stdout, b"other\n");

    host.send(1, HostMessage::Ack(1000));
    let seen = host.read_until(1, |seen| seen.stdout.len() >= 1000);
    assert_eq!(seen.stdout.len(), 1000);
    host.assert_only_pong();
}

fn kill_ends_a_process_with_its_descendants_and_no_other() {
    let mut host = TestHost::new();
    let killed = start_with_detached_child(&mut host, 1);
    let spared = start_with_detached_child(&mut host, 2);
    host.send(1, HostMessage::Kill);
    assert_eq!(host.read_to_end(1).status, Some(ExitStatus::Signaled(9)));
    assert_eq!(count_running(&killed), 0);
    assert_eq!(count_running(&spared), 2);
}

fn a_signal_reaches_the_handler_of_a_process() {
    let mut host = TestHost::new();
    host.start(
        1,
        &[
            "sh",
            "-c",
            "trap 'exit 42' USR1; echo ready; while :; do sleep 0.05; done",
        ],
    );
    assert_eq!(host.read_line(1), "ready");
    host.send(1, HostMessage::Signal(libc::SIGUSR1));
    assert_eq!(host.read_to_end(1).status, Some(ExitStatus::Exited(42)));
}

fn a_signal_reaches_descendants() {
    let mut host = TestHost::new();
    let pids = start_with_detached_child(&mut host, 1);
    host.send(1, HostMessage::Signal(libc::SIGTERM));
    wait_until(|| count_running(&pids) == 0);
}

fn an_unknown_signal_or_process_is_ignored() {
    let mut host = TestHost::new();
    let pids = start_with_detached_child(&mut host, 1);
    host.send(1, HostMessage::Signal(-1));
    host.send(2, HostMessage::Signal(libc::SIGTERM));
    host.send(2, HostMessage::Kill);
    host.assert_only_pong();
    assert_eq!(count_running(&pids), 2);
}

fn a_file_is_written_and_read_back() {
    let folder = tempfile::tempdir().unwrap();
    let task = |call| Task::FileOp {
        folder: folder.path().into(),
        call,
    };
    let mut host = TestHost::new();
    host.start_task(
        1,
        task(FileOp::Write {
            path: "new/note".into(),
            mode: Some(0o600),
        }),
    );
    host.send(1, HostMessage::Input(b"hello".into()));
    host.send(1, HostMessage::CloseInput);
    let written = host.read_to_end(1);
    assert_eq!(written.status, Some(ExitStatus::Exited(0)));
    let mut reply = Decoder::new(CHUNK);
    reply.push(&written.stdout);
    let status: FileStatus = reply.next_frame().unwrap().unwrap();
    assert_eq!(status.kind, FileKind::File);
    assert_eq!(status.size, 5);
    assert_eq!(status.mode, 0o600);
    assert_eq!(
        std::fs::read(folder.path().join("new/note")).unwrap(),
        b"hello"
    );

    host.start_task(2, task(FileOp::Read("new/note".into())));
    assert_eq!(host.read_to_end(2).stdout, b"hello");
    host.start_task(3, task(FileOp::Read("missing".into())));
    assert_eq!(
        host.read_to_end(3).status,
        Some(ExitStatus::Exited(libc::ENOENT as u8))
    );
}

fn assert_bytes_end_the_guest(bytes: &[u8]) {
    let mut host = TestHost::new();
    let pids = start_with_detached_child(&mut host, 1);
    host.send_bytes(bytes);
    assert_eq!(host.guest_exit_code(), Some(1));
    assert_eq!(count_running(&pids), 0);
}

fn the_header_of_an_oversized_frame_ends_the_guest_and_its_processes() {
    assert_bytes_end_the_guest(&(MAX_HOST_MESSAGE_BYTES as u32 + 1).to_le_bytes());
}

fn a_garbled_frame_ends_the_guest_and_its_processes() {
    // The frame has two bytes: process 1, and message number 127.
    assert_bytes_end_the_guest(&[2, 0, 0, 0, 1, 127]);
}

fn closing_the_channel_ends_every_process() {
    let mut host = TestHost::new();
    let mut pids = start_with_detached_child(&mut host, 1);
    pids.extend(start_with_detached_child(&mut host, 2));
    host.close();
    assert_eq!(host.guest_exit_code(), Some(0));
    assert_eq!(count_running(&pids), 0);
}

fn a_one_shot_guest_exits_with_its_process_and_leaves_nothing_running() {
    let mut host = TestHost::new();
    let start = Start {
        task: program(&["sh", "-c", "sleep 60 & printf $!"]),
        streams: Streams::Separate,
        is_one_shot: true,
        cpu_limit: None,
    };
    host.send(1, HostMessage::Start(Box::new(start)));
    let seen = host.read_to_end(1);
    assert_eq!(seen.status, Some(ExitStatus::Exited(0)));
    assert_eq!(host.guest_exit_code(), Some(0));
    assert_eq!(count_running(&[String::from_utf8(seen.stdout).unwrap()]), 0);
}
