//! Creates a sandbox on the other server, checks its report, and returns it as an instance.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use shutfast_api::{Code, Enforcement, Error, Guarantee};
use shutfast_meter::{CheckReason, LimitStatus};
use shutfast_policy::{LimitChanges, Policy};

use super::client::{RemoteClient, SandboxTerms};
use super::lease::{LEASE_TTL, RemoteLease};
use super::{adapter, report};
use crate::backend::{Backend, Launch, Verifier};
use crate::capabilities::{Capabilities, ProgramSource};
use crate::verified::{InstanceHandle, Layout, Verified};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Remote;

/// Dropping it deletes the sandbox.
struct RemoteHandle {
    lease: Arc<RemoteLease>,
    channel: UnixStream,
}

impl Backend for Remote {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            confines: true,
            makes_namespaces: false,
            programs: ProgramSource::Server,
            is_local: false,
            allow_list: false,
            terminal: false,
            preload: false,
            pooled: false,
            layers: false,
            own_generations: None,
        }
    }

    fn start<'a>(&'a self, launch: &Launch<'a>) -> Result<Verifier<'a>, Error> {
        let policy = launch.spec.policy;
        Ok(Box::new(|| open(policy)))
    }
}

fn open(policy: &Policy) -> Result<Verified, Error> {
    let client = RemoteClient::new(&policy.remote)?;
    let profile = policy.remote.profile.as_deref();
    let created = client
        .create_sandbox(profile, required_limits(policy), LEASE_TTL)
        .map_err(as_unavailable)?;
    let verified_report = verify(&client, &created.id, created.terms, policy)
        .inspect_err(|_| delete_sandbox(&client, &created.id))?;
    let enforcement = report::adopt(verified_report.clone(), policy, client.url());
    let lease = Arc::new(RemoteLease {
        client,
        sandbox: created.id,
        verified_report,
        run_timeout: policy.limits.timeout,
        fault: Mutex::default(),
    });
    let (channel, handle) = start_adapter(&lease).map_err(|error| {
        delete_sandbox(&lease.client, &lease.sandbox);
        Error::unavailable(error, "check ulimit -u and ulimit -n")
    })?;
    let layout = Layout {
        is_system_writable: false,
        workspace: enforcement.workspace.clone().into(),
        scripts: "/".into(),
        env: Vec::new(),
    };
    Ok(Verified {
        channel,
        enforcement,
        layout,
        handle: Box::new(handle),
        proxy_listener: None,
        read_only: Vec::new(),
    })
}

/// The policy's limits. One that is waived is left to the other server.
fn required_limits(policy: &Policy) -> LimitChanges {
    let limits = &policy.limits;
    let applies = |guarantee| !policy.waive.contains(&guarantee);
    LimitChanges {
        timeout: Some(limits.timeout),
        output: Some(limits.output),
        memory: applies(Guarantee::Memory).then_some(limits.memory),
        pids: applies(Guarantee::Pids).then_some(limits.pids),
        disk: applies(Guarantee::Disk).then_some(limits.disk),
        cpus: limits.cpus.filter(|_| applies(Guarantee::Cpu)),
        // Each run is sent with what it has left.
        cpu_time: None,
    }
}

/// A request for a sandbox is ours, so its failure is not our caller's fault.
fn as_unavailable(error: Error) -> Error {
    match error.code {
        Code::IsolationUnavailable | Code::QuotaExceeded => error,
        _ => Error::unavailable(error.message, error.remedy),
    }
}

/// Returns the new sandbox's report, if it meets the policy and the sandbox's lease can be renewed.
fn verify(
    client: &RemoteClient,
    sandbox: &str,
    terms: serde_json::Result<SandboxTerms>,
    policy: &Policy,
) -> Result<Enforcement, Error> {
    client.extend_sandbox(sandbox, LEASE_TTL).map_err(|error| {
        let cause = format!(
            "the remote server cannot extend a sandbox's life: {}",
            error.message
        );
        Error::unavailable(cause, "upgrade shutfast on the other server")
    })?;
    let terms = terms.map_err(|error| {
        report::unsuitable(format_args!("gave a report that cannot be read: {error}"))
    })?;
    report::check(&terms, policy)?;
    Ok(terms.enforcement)
}

/// Returns the host's end of the instance's channel, and the instance's handle.
fn start_adapter(lease: &Arc<RemoteLease>) -> io::Result<(UnixStream, RemoteHandle)> {
    let (host_end, adapter_end) = UnixStream::pair()?;
    let channel = host_end.try_clone()?;
    let lease = lease.clone();
    let adapter_lease = lease.clone();
    std::thread::Builder::new().spawn(move || adapter::serve(&adapter_lease, adapter_end))?;
    Ok((host_end, RemoteHandle { lease, channel }))
}

fn delete_sandbox(client: &RemoteClient, sandbox: &str) {
    if let Err(error) = client.delete_sandbox(sandbox) {
        // The other server removes the sandbox itself once the lease has run out.
        tracing::debug!(%error, "a remote sandbox could not be deleted");
    }
}

impl InstanceHandle for RemoteHandle {
    fn check_limits(&mut self, _: CheckReason) -> io::Result<LimitStatus> {
        match &*self.lease.fault.lock() {
            Some(fault) => Err(io::Error::other(fault.clone())),
            None => Ok(LimitStatus::Within(CHECK_INTERVAL)),
        }
    }

    fn kill(&self) -> io::Result<()> {
        self.channel.shutdown(Shutdown::Both)
    }
}

impl Drop for RemoteHandle {
    fn drop(&mut self) {
        delete_sandbox(&self.lease.client, &self.lease.sandbox);
    }
}
