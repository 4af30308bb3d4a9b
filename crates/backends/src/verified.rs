//! What a back end returns once it has verified a sandbox.

use std::io;
use std::net::TcpListener;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use shutfast_api::Enforcement;
use shutfast_meter::{CheckReason, CpuDemand, DemandSample, Footprint, LimitStatus};
use shutfast_system::SystemView;

use crate::pause::PauseTarget;

/// An instance whose guest waits for work. Other crates get one only from `Starting::verify`, and only if the
/// back end confirmed every guarantee that the policy requires, or is `host` and the operator has allowed that.
#[non_exhaustive]
pub struct Verified {
    pub channel: UnixStream,
    pub enforcement: Enforcement,
    pub layout: Layout,
    pub handle: Box<dyn InstanceHandle>,
    /// A socket that listens at `PROXY` inside. Without one, connections come through the channel.
    pub proxy_listener: Option<TcpListener>,
    /// The protected paths that are read-only for the whole of a run.
    pub read_only: Vec<PathBuf>,
}

/// Where things are, as the workload sees them.
pub struct Layout {
    pub workspace: PathBuf,
    /// A private folder for source code.
    pub scripts: PathBuf,
    pub env: Vec<(String, String)>,
    /// Packages can be installed in the system's own folders.
    pub is_system_writable: bool,
}

/// An instance from outside. Dropping it ends everything in the instance and waits for that.
pub trait InstanceHandle: Send {
    fn check_limits(&mut self, check_reason: CheckReason) -> io::Result<LimitStatus>;
    /// False if the kernel holds every limit that a program could pass in its first moments.
    fn needs_early_check(&self) -> bool {
        true
    }
    /// The bytes in use when last measured, where the disk limit is supervised.
    fn disk_used(&self) -> Option<u64> {
        None
    }
    /// The same, measured afresh if that is due and quick. No limit depends on it.
    fn current_disk_use(&mut self) -> io::Result<Option<u64>> {
        Ok(self.disk_used())
    }
    /// The CPU time that the instance has used since it started, where the host can see its processes. It does
    /// not wait for the guest. A reading can be a little below the one before, as when a process is being reaped.
    fn cpu_time(&self) -> io::Result<Option<Duration>> {
        Ok(None)
    }
    /// Takes a sample of the CPU time that the instance wants and gets, where the host can see its threads.
    fn sample_cpu_demand(&mut self) -> io::Result<Option<CpuDemand>> {
        Ok(None)
    }
    /// Its memory and processes, where the host can see them. It does not wait for the guest.
    fn footprint(&self) -> io::Result<Option<Footprint>> {
        Ok(None)
    }
    /// False only if nothing can use more until the guest is sent a message.
    fn needs_watching(&self) -> io::Result<bool> {
        Ok(false)
    }
    /// What it asks of this machine now. That is nothing, where it cannot be measured.
    fn sample_demand(&self) -> io::Result<DemandSample> {
        Ok(DemandSample::default())
    }
    /// A host process that lives as long as anything in the instance does, if there is one.
    fn process_id(&self) -> Option<u32> {
        None
    }
    /// Whether its files leave so little of a supervised memory limit that any new process may be killed.
    fn is_full_of_files(&self) -> io::Result<bool> {
        Ok(false)
    }
    /// How many forks the process limit has refused, as far as is known.
    fn refused_forks(&self) -> io::Result<u64> {
        Ok(0)
    }
    /// A descriptor on which the guest may ask the back end for something. Call [`Self::serve_guest`] when it is readable.
    fn guest_requests(&self) -> Option<BorrowedFd<'_>> {
        None
    }
    /// This does not wait for the guest.
    fn serve_guest(&mut self) -> io::Result<()> {
        Ok(())
    }
    /// The files that have appeared, since the last call, in a folder that only seems to be the host's.
    fn unsaved_files(&mut self) -> io::Result<Vec<PathBuf>> {
        Ok(Vec::new())
    }
    /// What it has mounted of the host's system, if its root was built from that.
    fn system_view(&self) -> Option<Arc<SystemView>> {
        None
    }
    /// Present if its workloads can be held still.
    fn pause_target(&self) -> Option<PauseTarget> {
        None
    }
    /// Starts to end everything in the instance.
    fn kill(&self) -> io::Result<()>;
}
