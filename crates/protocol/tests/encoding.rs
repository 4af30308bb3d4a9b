//! Pins the bytes of every message, so that none can change while the protocol keeps its version.

use std::collections::BTreeSet;
use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;
use shutfast_api::{Code, Error};
use shutfast_protocol::*;

/// The version that the bytes in this file belong to.
const PINNED_VERSION: u32 = 2;
const REMEDY: &str =
    "the protocol has changed: raise VERSION in src/version.rs, then update this file";
const SIZE: TerminalSize = TerminalSize {
    rows: 24,
    columns: 80,
};

fn pin(value: &(impl Serialize + Debug), expected: &[u8]) {
    let mut frame = Vec::new();
    encode(value, &mut frame);
    let (header, body) = frame.split_at(4);
    assert_eq!(body, expected, "{value:?}: {REMEDY}");
    assert_eq!(header, (body.len() as u32).to_le_bytes(), "{REMEDY}");
}

/// Pins the variants of an enum, and fails if it has one that `cases` leaves out.
fn pin_enum<T: Serialize + DeserializeOwned + Debug>(cases: &[(T, &[u8])]) {
    for (value, expected) in cases {
        pin(value, expected);
    }
    let pinned: BTreeSet<u8> = cases.iter().map(|(_, bytes)| bytes[0]).collect();
    assert_eq!(
        variant_numbers::<T>(),
        pinned,
        "{}: {REMEDY}",
        std::any::type_name::<T>()
    );
}

/// A variant's number is its first byte. Serde reports a number that no variant has as a custom error.
fn variant_numbers<T: DeserializeOwned>() -> BTreeSet<u8> {
    let is_known = |number: &u8| {
        let decoded = postcard::from_bytes::<T>(&[*number]);
        !matches!(decoded, Err(postcard::Error::SerdeDeCustom))
    };
    (0..128).filter(is_known).collect()
}

fn program() -> Program {
    Program {
        argv: vec!["a".into()],
        env: vec![("K".into(), "v".into())],
        folder: "/".into(),
        script: None,
        may_fork: true,
    }
}

#[test]
fn the_greeting_carries_the_pinned_version() {
    assert_eq!(
        VERSION, PINNED_VERSION,
        "update this file for the new version"
    );
    assert_eq!(
        greeting(),
        format!("shutfast {} 00000002\n", env!("CARGO_PKG_VERSION"))
    );
}

#[test]
fn bounds_are_unchanged() {
    assert_eq!(CHUNK, 65_536, "{REMEDY}");
    assert_eq!(WINDOW, 524_288, "{REMEDY}");
    assert_eq!(MAX_PIPE_BYTES, 1_048_576, "{REMEDY}");
    assert_eq!(MAX_GUEST_MESSAGE_BYTES, 66_560, "{REMEDY}");
    assert_eq!(MAX_SCRIPT_BYTES, 67_108_864, "{REMEDY}");
    assert_eq!(MAX_HOST_MESSAGE_BYTES, 83_886_080, "{REMEDY}");
}

#[test]
fn a_frame_starts_with_the_id() {
    pin(&(EVERY_PROCESS, HostMessage::Ping), &[0, 8]);
    pin(
        &(ProcessId::MAX, HostMessage::Ping),
        &[255, 255, 255, 255, 15, 8],
    );
}

#[test]
fn host_messages_are_unchanged() {
    let start = Start {
        task: Task::Request("r".into()),
        streams: Streams::Separate,
        is_one_shot: true,
        cpu_limit: Some(CpuLimit {
            max_ms: 5,
            earlier_steps: vec![6],
        }),
    };
    pin_enum(&[
        (
            HostMessage::Start(Box::new(start)),
            b"\x00\x03\x01r\x00\x01\x01\x05\x01\x06",
        ),
        (HostMessage::Input(vec![7]), &[1, 1, 7]),
        (HostMessage::CloseInput, &[2]),
        (HostMessage::Ack(300), &[3, 172, 2]),
        (HostMessage::Resize(SIZE), &[4, 24, 80]),
        (HostMessage::Interrupt, &[5]),
        (HostMessage::Kill, &[6]),
        (HostMessage::Signal(15), &[7, 30]),
        (HostMessage::Ping, &[8]),
        (HostMessage::Tunnel(TunnelFrame::End), &[9, 3]),
        (HostMessage::Watch(WatchCommand::End), &[10, 1]),
        (HostMessage::Pause, &[11]),
        (HostMessage::Resume, &[12]),
        (HostMessage::Port(PortFrame::Connect(80)), &[13, 0, 80]),
    ]);
}

#[test]
fn guest_messages_are_unchanged() {
    let ending = |disk_full, state_lost, warm| {
        GuestMessage::Ended(Ending {
            status: ExitStatus::Exited(7),
            cpu_ms: 8,
            peak_memory_bytes: 9,
            disk_full,
            state_lost,
            warm,
        })
    };
    let error = Error::new(Code::InvalidRequest, "m", "r");
    pin_enum(&[
        (GuestMessage::Output(Stream::Stderr, vec![7]), &[0, 1, 1, 7]),
        (GuestMessage::Ack(300), &[1, 172, 2]),
        (GuestMessage::Interrupted, &[2]),
        (GuestMessage::Pong, &[3]),
        (GuestMessage::Exceeded(Exceeded::Disk), &[4, 1]),
        (ending(true, false, false), &[5, 0, 7, 8, 9, 1, 0, 0]),
        (ending(false, true, false), &[5, 0, 7, 8, 9, 0, 1, 0]),
        (
            GuestMessage::Refused(Box::new(error)),
            b"\x06\x0finvalid_request\x01m\x01r",
        ),
        (GuestMessage::Tunnel(TunnelFrame::End), &[7, 3]),
        (GuestMessage::InterpreterStarting, &[8]),
        (GuestMessage::InterpreterReady, &[9]),
        (GuestMessage::Watch(WatchEvent::Started), &[10, 0]),
        (GuestMessage::Pid(7), &[11, 7]),
        (GuestMessage::Paused(vec![7]), &[12, 1, 14]),
        (GuestMessage::Port(PortFrame::Connected), &[13, 1]),
    ]);
    pin_enum(&[
        (Exceeded::Memory, &[0]),
        (Exceeded::Disk, &[1]),
        (Exceeded::Time, &[2]),
        (Exceeded::CpuTime, &[3]),
    ]);
    pin_enum(&[
        (ExitStatus::Exited(200), &[0, 200]),
        (ExitStatus::Signaled(9), &[1, 9]),
        (ExitStatus::NotFound, &[2]),
        (ExitStatus::NotStarted { errno: 13 }, &[3, 26]),
    ]);
}

#[test]
fn error_codes_are_unchanged() {
    // A code is sent as its name.
    let names: Vec<_> = Code::ALL.iter().map(|code| code.name()).collect();
    let pinned = [
        "invalid_request",
        "unauthorized",
        "denied",
        "not_found",
        "method_not_allowed",
        "request_timeout",
        "conflict",
        "too_large",
        "quota_exceeded",
        "isolation_unavailable",
        "audit_unavailable",
        "shutting_down",
        "server_busy",
        "sandbox_lost",
        "internal",
    ];
    assert_eq!(names, pinned, "{REMEDY}");
}

#[test]
fn tasks_are_unchanged() {
    pin_enum(&[
        (
            Task::Program(program()),
            b"\x00\x01\x00\x01a\x01\x01K\x01v\x00\x01/\x00\x01",
        ),
        (
            Task::Cell {
                name: "n".into(),
                interpreter: program(),
                message: b"m".into(),
            },
            b"\x01\x01n\x01\x00\x01a\x01\x01K\x01v\x00\x01/\x00\x01\x01m",
        ),
        (
            Task::FileOp {
                folder: "/".into(),
                call: FileOp::Processes,
            },
            b"\x02\x00\x01/\x09",
        ),
        (Task::Request("r".into()), b"\x03\x01r"),
    ]);
    let script = Script {
        path: "p".into(),
        source: b"s".into(),
    };
    let with_script = Program {
        script: Some(script),
        ..program()
    };
    pin(
        &with_script,
        b"\x01\x00\x01a\x01\x01K\x01v\x00\x01/\x01\x00\x01p\x01s\x01",
    );
}

#[test]
fn streams_are_unchanged() {
    pin_enum(&[
        (Streams::Separate, &[0]),
        (Streams::Merged, &[1]),
        (
            Streams::Terminal {
                size: SIZE,
                with_errors: true,
            },
            &[2, 24, 80, 1],
        ),
    ]);
    pin_enum(&[
        (Stream::Stdout, &[0]),
        (Stream::Stderr, &[1]),
        (Stream::Results, &[2]),
    ]);
}

#[test]
fn file_operations_are_unchanged() {
    pin_enum(&[
        (FileOp::Read("p".into()), b"\x00\x00\x01p"),
        (
            FileOp::Write {
                path: "p".into(),
                mode: Some(0o644),
            },
            b"\x01\x00\x01p\x01\xa4\x03",
        ),
        (FileOp::Stat("p".into()), b"\x02\x00\x01p"),
        (FileOp::List("p".into()), b"\x03\x00\x01p"),
        (FileOp::MakeFolder("p".into()), b"\x04\x00\x01p"),
        (
            FileOp::Move {
                from: "p".into(),
                to: "q".into(),
            },
            b"\x05\x00\x01p\x00\x01q",
        ),
        (
            FileOp::Delete {
                path: "p".into(),
                recursive: true,
            },
            b"\x06\x00\x01p\x01",
        ),
        (FileOp::Pack("p".into()), b"\x07\x00\x01p"),
        (FileOp::Unpack("p".into()), b"\x08\x00\x01p"),
        (FileOp::Processes, &[9]),
        (FileOp::Kill { pid: 7 }, &[10, 14]),
        (FileOp::PackWorkspace, &[11]),
        (
            FileOp::Walk {
                path: "p".into(),
                depth: 2,
            },
            b"\x0c\x00\x01p\x02",
        ),
        (
            FileOp::SetAttributes {
                path: "p".into(),
                attributes: Vec::new(),
            },
            b"\x0d\x00\x01p\x00",
        ),
        (FileOp::EndInterpreter("n".into()), b"\x0e\x01n"),
    ]);
}

#[test]
fn replies_to_file_operations_are_unchanged() {
    let status = FileStatus {
        name: "n".into(),
        kind: FileKind::Symlink,
        size: 5,
        mode: 6,
        modified_ms: 7,
        link_target: Some("t".into()),
        details: Some(FileDetails {
            user: 8,
            group: 9,
            is_own: true,
            target_kind: None,
            attributes: vec![FileAttribute {
                name: "k".into(),
                value: "v".into(),
            }],
        }),
    };
    pin(
        &status,
        b"\x00\x01n\x02\x05\x06\x0e\x01\x00\x01t\x01\x08\x09\x01\x00\x01\x01k\x01v",
    );
    pin(
        &ListedProcess {
            pid: 7,
            command: vec!["c".into()],
        },
        b"\x0e\x01\x01c",
    );
    pin_enum(&[
        (FileKind::File, &[0]),
        (FileKind::Directory, &[1]),
        (FileKind::Symlink, &[2]),
        (FileKind::Other, &[3]),
    ]);
}

#[test]
fn watches_are_unchanged() {
    let target = WatchTarget {
        path: "p".into(),
        recursive: true,
        with_status: false,
    };
    pin_enum(&[
        (WatchCommand::Begin(target), b"\x00\x00\x01p\x01\x00"),
        (WatchCommand::End, &[1]),
    ]);
    let change = WatchedChange {
        path: "p".into(),
        kind: WatchedChangeKind::Removed,
        status: None,
    };
    pin_enum(&[
        (WatchEvent::Started, &[0]),
        (
            WatchEvent::Changed(Box::new(change)),
            b"\x01\x00\x01p\x02\x00",
        ),
        (WatchEvent::Overflow, &[2]),
        (WatchEvent::Failed { errno: 2 }, &[3, 4]),
    ]);
    pin_enum(&[
        (WatchedChangeKind::Created, &[0]),
        (WatchedChangeKind::Modified, &[1]),
        (WatchedChangeKind::Removed, &[2]),
        (WatchedChangeKind::Renamed, &[3]),
        (WatchedChangeKind::Attributes, &[4]),
    ]);
}

#[test]
fn tunnel_frames_are_unchanged() {
    pin_enum(&[
        (TunnelFrame::Open, &[0]),
        (TunnelFrame::Data(vec![7]), &[1, 1, 7]),
        (TunnelFrame::Ack(300), &[2, 172, 2]),
        (TunnelFrame::End, &[3]),
        (TunnelFrame::Reset, &[4]),
    ]);
}

#[test]
fn port_frames_are_unchanged() {
    pin_enum(&[
        (PortFrame::Connect(300), &[0, 172, 2]),
        (PortFrame::Connected, &[1]),
        (PortFrame::Failed(111), &[2, 222, 1]),
        (PortFrame::Tunnel(TunnelFrame::End), &[3, 3]),
    ]);
}
