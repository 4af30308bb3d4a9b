//! The guest's first steps in a container, top to bottom.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::process::DumpableBehavior;
use shutfast_api::Error;
use shutfast_guest::GuestContext;
use shutfast_guest::calls::CallAnswerer;
use shutfast_launcher::error::SetupContext;
use shutfast_launcher::resource_limits::ResourceLimits;
use shutfast_launcher::{PROXY, USER, landlock, seccomp};
use shutfast_meter::ProcessTable;
use shutfast_protocol::wire;
use shutfast_sys::{procfs, signals};
use shutfast_system::search_path::STANDARD_PATH;

use super::{limits, mounts, network, relay};
use crate::container::messages::{
    ContainerPlan, ContainerReadback, HOME, Kernel, Limit, SCRIPTS, confirm,
};
use crate::{machine, sanitizers};

const MAX_PLAN_BYTES: usize = 4 << 20;
/// The kernel's fixed number for the first IPC namespace, which is the node's.
const FIRST_IPC: &str = "ipc:[4026531839]";
const UNIX_SOCKET_ABI: u32 = 9;

/// Serves as a container's first process, and returns the exit status. It greets the host, confines itself as
/// the host's plan says, answers, and then becomes the guest.
pub fn serve(in_pod: bool) -> io::Result<i32> {
    let (input, output) = open_channel(in_pod)?;
    let mut output = File::from(output);
    output.write_all(shutfast_protocol::greeting().as_bytes())?;
    let Some(plan) = receive_plan(&input)? else {
        return Ok(1);
    };
    match confine(&plan) {
        Ok((found, context)) => {
            answer(&mut output, Ok(found))?;
            Ok(shutfast_guest::serve_on(
                input,
                Some(output.into()),
                context,
            ))
        }
        Err(error) => {
            answer(&mut output, Err(error))?;
            Ok(1)
        }
    }
}

/// Returns the channel's input and output: the standard streams or, in a pod, the relay's socket.
fn open_channel(in_pod: bool) -> io::Result<(OwnedFd, OwnedFd)> {
    if in_pod {
        let socket = OwnedFd::from(relay::await_relay()?);
        return Ok((socket.try_clone()?, socket));
    }
    let input = rustix::stdio::stdin().try_clone_to_owned()?;
    let output = rustix::stdio::stdout().try_clone_to_owned()?;
    Ok((input, output))
}

/// Returns `None` if the host hangs up first.
fn receive_plan(input: &OwnedFd) -> io::Result<Option<ContainerPlan>> {
    let mut frames = wire::Decoder::new(MAX_PLAN_BYTES);
    while frames.fill(input.as_fd())? {
        if let Some(plan) = frames.next_frame()? {
            return Ok(Some(plan));
        }
    }
    Ok(None)
}

fn answer(output: &mut File, found: Result<ContainerReadback, Error>) -> io::Result<()> {
    let mut frame = Vec::new();
    wire::encode(&found, &mut frame);
    output.write_all(&frame)
}

fn confine(plan: &ContainerPlan) -> Result<(ContainerReadback, GuestContext), Error> {
    // This comes first, since what follows would change a host that only pretended to make a container.
    let processes = rustix::fs::open("/proc", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let processes = ProcessTable::of(processes.context("open /proc")?);
    let is_alone =
        rustix::process::getpid().is_init() && processes.ids().context("list /proc")? == [1];
    confirm(is_alone, "the container has a PID namespace of its own")?;
    let kernel = Kernel::seen_from_here();
    let has_first_ipc = kernel.namespaces.iter().any(|(_, link)| link == FIRST_IPC);
    confirm(
        !kernel.shares(&plan.host, "ipc") && !has_first_ipc,
        "the container's IPC namespace is its own",
    )?;
    let is_host_kernel = kernel.boot == plan.host.boot;
    verify_unprivileged(plan.uid)?;
    let mut caveats = Vec::new();
    let scratch_bytes = mounts::check(plan, is_host_kernel, &mut caveats)?;

    let rlimits = ResourceLimits {
        max_file_bytes: plan.max_file_bytes,
        ..ResourceLimits::default()
    };
    rlimits.apply().context("set resource limits")?;
    rlimits.verify()?;
    let (memory, memory_kills) = limits::memory(&mut caveats);
    let pids = match plan.max_tasks {
        Some(max) => limits::pids(max)?,
        None => None,
    };
    let canary_answered = plan.canary.map(network::answers);
    let mut env = prepare_environment().context("make the home folder")?;
    if plan.allow_list {
        env.push(sanitizers::no_leak_check());
    }
    let no_route_out = !kernel.shares(&plan.host, "net")
        && network::has_only_loopback().context("list interfaces")?;
    let is_host_root = fs::metadata("/proc/version")
        .context("inspect /proc/version")?
        .uid()
        == plan.uid;
    let cpu = limits::cpu();
    if cpu.is_none() {
        fit_cpus(plan, memory.as_ref())?;
    }
    let proxy_listener = plan
        .with_proxy
        .then(|| TcpListener::bind(PROXY))
        .transpose()
        .context("listen for the proxy")?;

    let landlock_abi = restrict_self(plan, &processes)?;
    let calls = install_filter(plan)?;
    let found = ContainerReadback {
        is_host_kernel,
        is_host_root,
        no_route_out,
        canary_answered,
        denies_outside_sockets: plan.private_network && landlock_abi >= Some(UNIX_SOCKET_ABI),
        memory,
        pids,
        cpu,
        scratch_bytes,
        caveats,
        env,
    };
    Ok((
        found,
        GuestContext {
            calls,
            memory_kills,
            proxy_listener,
            ..GuestContext::new(processes)
        },
    ))
}

/// With no quota to go by, programs would start threads for every CPU of the node.
fn fit_cpus(plan: &ContainerPlan, memory: Option<&Limit>) -> Result<(), Error> {
    // One of the tasks is the guest.
    let pids = plan.max_tasks.map(|max| max - 1);
    let count = machine::cpus_that_fit(pids, memory.map(|limit| limit.max));
    let pinning = ResourceLimits {
        cpus: machine::choose_cpus(count as usize)?,
        ..ResourceLimits::default()
    };
    pinning.apply().context("choose the container's CPUs")
}

fn verify_unprivileged(uid: u32) -> Result<(), Error> {
    let status = fs::read_to_string("/proc/self/status").context("read its own status")?;
    let is_empty = |set| {
        procfs::field(&status, set).is_some_and(|bits| bits.trim().bytes().all(|bit| bit == b'0'))
    };
    confirm(
        ["CapPrm:", "CapEff:", "CapInh:", "CapBnd:"]
            .into_iter()
            .all(is_empty),
        "it has no capabilities",
    )?;
    let uids = [rustix::process::getuid(), rustix::process::geteuid()];
    confirm(
        uids.iter().all(|own| own.as_raw() == uid),
        format_args!("its user is {uid}"),
    )?;
    rustix::thread::set_no_new_privs(true).context("forbid new privileges")?;
    confirm(
        rustix::thread::no_new_privs() == Ok(true),
        "it can gain no privileges",
    )
}

/// Makes the home folder, and returns the workloads' environment.
fn prepare_environment() -> io::Result<Vec<(String, String)>> {
    // An engine passes on its own proxies, which may hold passwords, and a cluster its API's address.
    let is_the_images = |name: &str| {
        let is_replaced = [
            "PATH",
            "HOME",
            "USER",
            "LOGNAME",
            "HOSTNAME",
            "TERM",
            "LANG",
            "PYTHONUNBUFFERED",
            "container",
        ]
        .contains(&name);
        !(is_replaced
            || name.to_ascii_lowercase().ends_with("_proxy")
            || name.starts_with("KUBERNETES_"))
    };
    let mut env = Vec::new();
    for (name, value) in std::env::vars_os() {
        if let Some(name) = name.to_str()
            && let Some(value) = value.to_str()
            && is_the_images(name)
            && !value.is_empty()
        {
            env.push((name.to_owned(), value.to_owned()));
        }
    }
    let path = std::env::var("PATH").unwrap_or(STANDARD_PATH.into());
    let bin = Path::new(SCRIPTS).join("bin");
    fs::create_dir_all(&bin)?;
    fs::create_dir_all(HOME)?;
    if let Some(python3) = std::env::split_paths(&path)
        .map(|folder| folder.join("python3"))
        .find(|file| file.exists())
    {
        symlink(python3, bin.join("python"))?;
    }
    // The workspace's owner may be the engine's.
    fs::write(
        Path::new(HOME).join(".gitconfig"),
        shutfast_system::git_identity() + "[safe]\n\tdirectory = *\n",
    )?;
    let path = format!("{path}:{}", bin.display());
    let own = [
        ("PATH", &*path),
        ("HOME", HOME),
        ("USER", USER),
        ("LOGNAME", USER),
    ];
    env.extend(own.map(|(name, value)| (name.into(), value.into())));
    Ok(env)
}

/// Adds shutfast's own restrictions to the engine's. Returns Landlock's ABI, if the container may use it.
fn restrict_self(plan: &ContainerPlan, processes: &ProcessTable) -> Result<Option<u32>, Error> {
    let nothing = File::options()
        .read(true)
        .write(true)
        .open("/dev/null")
        .context("open /dev/null")?;
    rustix::stdio::dup2_stdin(&nothing)
        .and_then(|()| rustix::stdio::dup2_stdout(&nothing))
        .context("hide the channel")?;
    signals::restore_defaults();
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
        .context("hide the guest's memory")?;
    confirm(
        rustix::process::dumpable_behavior() == Ok(DumpableBehavior::NotDumpable),
        "the guest's memory is private",
    )?;
    // Only a granted folder could hold another's socket, and an engine's filter may deny the question.
    let abi = shutfast_sys::landlock::abi_version()
        .unwrap_or(None)
        .filter(|_| !plan.binds.is_empty());
    if let Some(abi) = abi {
        landlock::enforce(
            abi,
            plan.private_network,
            processes.folder(),
            &Default::default(),
        )
        .context("apply Landlock")?;
    }
    Ok(abi)
}

fn install_filter(plan: &ContainerPlan) -> Result<CallAnswerer, Error> {
    let options = seccomp::FilterOptions {
        deny_unlisted: plan.allow_list,
        deny_risky: plan.allow_list,
        deny_setid_bits: plan.binds.iter().any(|bind| bind.writable),
        deny_reserving: plan.measured,
        ..seccomp::FilterOptions::default()
    };
    let installed = if can_answer_calls() {
        seccomp::SyscallFilter::compile(options).and_then(seccomp::SyscallFilter::install)
    } else {
        shutfast_sys::seccomp::load(&seccomp::program(options, false, None)).map(|()| None)
    };
    let mut calls = CallAnswerer::default();
    if let Some((listener, _)) = installed.context("install the system-call filter")? {
        calls.listen(listener);
    }
    confirm(seccomp::is_in_force(), "the system-call filter is in force")?;
    Ok(calls)
}

/// A listener can return a file from Linux 5.14 on. gVisor has no listeners, and gives an older version.
fn can_answer_calls() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let numbers = release
        .split(['.', '-'])
        .map_while(|part| part.parse::<u32>().ok());
    numbers.ge([5, 14])
}
