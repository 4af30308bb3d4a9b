//! Processes and runs in a real instance: subscribers, flow control, signals and the terminal.

use std::pin::pin;
use std::process::ExitCode;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use pollster::block_on;
use rustix::process::Signal;
use shutfast_api::Outcome;
use shutfast_backends::{Backends, SandboxSpec};
use shutfast_gate::Gate;
use shutfast_policy::Policy;
use shutfast_protocol::{ExitStatus, Program, Start, Task, WINDOW};
use shutfast_runtime::{
    ExecMode, Instance, InstanceLossCause, Judged, Lifetime, Process, ProcessOptions, RunControl,
    RunData, RunPlan, StopReason, Streams, Submission, Subscriber, TerminalSize, Tools, Work,
    WorkRequest, run,
};

const TIMEOUT: Duration = Duration::from_secs(60);
/// Far more than the window and every pipe on the way can hold.
const FLOOD_BYTES: usize = 16 * WINDOW;

macro_rules! named {
    ($($test:ident,)*) => { [$((stringify!($test), $test as fn(&Arc<Instance>)),)*] };
}

fn main() -> ExitCode {
    let first_argument = std::env::args_os().nth(1).unwrap_or_default();
    if let Some(status) = shutfast_backends::run_internal_command(&first_argument) {
        return status.unwrap().into();
    }
    let tests = named![
        a_slow_subscriber_holds_up_only_its_own_process,
        a_process_with_no_subscriber_is_not_held_up,
        a_program_can_handle_a_signal,
        an_unhandled_signal_ends_the_program,
        a_cancel_cannot_be_handled,
        a_process_can_have_a_terminal,
        the_loss_of_the_instance_ends_its_processes,
        a_run_goes_on_while_no_thread_waits_for_it,
    ];
    let backends = Backends::for_server(false);
    let policy = Policy::default();
    for (name, test) in tests {
        print!("test {name} ... ");
        test(&Instance::open(&backends, SandboxSpec::new(&policy)).unwrap());
        println!("ok");
    }
    ExitCode::SUCCESS
}

fn start_with(instance: &Arc<Instance>, script: &str, streams: Streams) -> (Process, Subscriber) {
    let program = Program {
        argv: vec!["sh".into(), "-c".into(), script.into()],
        env: instance.layout.env.clone(),
        folder: instance.layout.workspace.clone().into(),
        script: None,
        may_fork: false,
    };
    let start = Start {
        task: Task::Program(program),
        streams,
        is_one_shot: false,
        cpu_limit: None,
    };
    Process::start(instance.clone(), instance.next_process_id(), start, TIMEOUT).unwrap()
}

fn start(instance: &Arc<Instance>, script: &str) -> (Process, Subscriber) {
    start_with(instance, script, Streams::Merged)
}

fn start_flood(instance: &Arc<Instance>) -> (Process, Subscriber) {
    start(
        instance,
        &format!("head -c {FLOOD_BYTES} /dev/zero; : > done"),
    )
}

fn read_chunk(subscriber: &mut Subscriber) -> Vec<u8> {
    block_on(subscriber.read()).unwrap().bytes.to_vec()
}

fn read_to_end(mut subscriber: Subscriber) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let Some(chunk) = block_on(subscriber.read()) {
        bytes.extend_from_slice(&chunk.bytes);
    }
    bytes
}

fn status(mut process: Process) -> ExitStatus {
    block_on(process.wait()).unwrap().status().unwrap()
}

fn a_slow_subscriber_holds_up_only_its_own_process(instance: &Arc<Instance>) {
    let (flood, slow) = start_flood(instance);

    let (other, output) = start(instance, "sleep 0.5; test -e done || echo held up");
    assert_eq!(read_to_end(output), b"held up\n");
    assert_eq!(status(other), ExitStatus::Exited(0));

    assert_eq!(read_to_end(slow).len(), FLOOD_BYTES);
    assert_eq!(status(flood), ExitStatus::Exited(0));
}

fn a_process_with_no_subscriber_is_not_held_up(instance: &Arc<Instance>) {
    let (flood, subscriber) = start_flood(instance);
    drop(subscriber);
    assert_eq!(status(flood), ExitStatus::Exited(0));
}

fn a_program_can_handle_a_signal(instance: &Arc<Instance>) {
    let script = "trap 'echo caught; exit 3' USR1; echo ready; while :; do :; done";
    let (process, mut output) = start(instance, script);
    assert_eq!(read_chunk(&mut output), b"ready\n");
    process.control().signal(Signal::USR1.as_raw());
    assert_eq!(read_to_end(output), b"caught\n");
    assert_eq!(status(process), ExitStatus::Exited(3));
}

fn an_unhandled_signal_ends_the_program(instance: &Arc<Instance>) {
    let (process, mut output) = start(instance, "echo ready; read line");
    assert_eq!(read_chunk(&mut output), b"ready\n");
    let signal = Signal::TERM.as_raw();
    process.control().signal(signal);
    assert_eq!(status(process), ExitStatus::Signaled(signal as u8));
}

fn a_cancel_cannot_be_handled(instance: &Arc<Instance>) {
    let (mut process, mut output) = start(instance, "trap '' TERM; echo ready; read line");
    assert_eq!(read_chunk(&mut output), b"ready\n");
    let signal = Signal::TERM.as_raw();
    process.control().cancel(signal);
    let exit = block_on(process.wait()).unwrap();
    assert_eq!(exit.stop, Some(StopReason::Cancelled { signal }));
    assert!(instance.answers());
}

fn a_process_can_have_a_terminal(instance: &Arc<Instance>) {
    let streams = Streams::Terminal {
        size: TerminalSize {
            rows: 12,
            columns: 34,
        },
        with_errors: true,
    };
    let (_process, output) = start_with(instance, "stty size", streams);
    assert_eq!(read_to_end(output), b"12 34\r\n");
}

fn the_loss_of_the_instance_ends_its_processes(instance: &Arc<Instance>) {
    let (mut process, mut output) = start(instance, "echo ready; read line");
    assert_eq!(read_chunk(&mut output), b"ready\n");
    instance.hang_up();
    assert_eq!(read_to_end(output), b"");
    let loss = block_on(process.wait()).unwrap().ending.unwrap_err();
    assert_eq!(loss.cause, InstanceLossCause::GuestEnded);
}

struct SendOnWake(mpsc::Sender<()>);

impl Wake for SendOnWake {
    fn wake(self: Arc<Self>) {
        // The receiver is gone once the run has given its result.
        let _ = self.0.send(());
    }
}

fn a_run_goes_on_while_no_thread_waits_for_it(instance: &Arc<Instance>) {
    let policy = Policy::default();
    let request = WorkRequest {
        submission: Submission::Work(Work::Command(vec!["cat".into()])),
        options: ProcessOptions::new(Streams::Separate),
    };
    let judged = Judged::new(&Gate::new(&policy.gate).unwrap(), None, request).unwrap();
    let plan = RunPlan::for_tenant(
        judged.admit(|_| Ok(())).unwrap(),
        &policy,
        &Tools::find(&policy).unwrap(),
        policy.limits,
        Lifetime::Persistent,
        ExecMode::Process,
    )
    .unwrap();
    let input = RunData {
        open_stdin: true,
        ..RunData::default()
    };
    let control = RunControl::default();
    let mut observer = ();
    let mut running = pin!(run(
        "run",
        plan,
        instance.clone(),
        input,
        &control,
        &mut observer
    ));
    let (sender, wakes) = mpsc::channel();
    let waker = Waker::from(Arc::new(SendOnWake(sender)));
    let mut poll = || running.as_mut().poll(&mut Context::from_waker(&waker));

    assert!(poll().is_pending());
    assert!(control.write_input(b"hello"));
    while control.capture().stdout.total() == 0 {
        wakes.recv_timeout(TIMEOUT).unwrap();
        assert!(poll().is_pending());
    }
    control.signal(Signal::TERM.as_raw());

    // Each poll is on a new thread, and comes only after the monitor has asked for it.
    let result = loop {
        wakes.recv_timeout(TIMEOUT).unwrap();
        let polled = std::thread::scope(|scope| scope.spawn(&mut poll).join().unwrap());
        if let Poll::Ready(result) = polled {
            break result.unwrap();
        }
    };
    assert_eq!(result.outcome, Outcome::Signaled);
    assert_eq!(result.stdout, "hello");
}
