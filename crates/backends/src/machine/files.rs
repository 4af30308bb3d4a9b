//! The files in /proc and /sys from which programs learn a machine's size. They give totals, and never change.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use rustix::time::{ClockId, clock_gettime};
use shutfast_api::Error;
use shutfast_launcher::MachineView;
use shutfast_launcher::error::SetupContext;

use super::size::MachineSize;

const CPU_FOLDER: &str = "/sys/devices/system/cpu";
/// The lines of /proc/meminfo that `free`, `top` and psutil expect beside the totals.
#[rustfmt::skip]
const UNUSED_MEMORY: [&str; 20] = [
    "Buffers", "Cached", "SwapCached", "Active", "Inactive", "Active(anon)", "Inactive(anon)",
    "Active(file)", "Inactive(file)", "SwapTotal", "SwapFree", "Dirty", "Writeback", "AnonPages", "Mapped",
    "Shmem", "Slab", "SReclaimable", "SUnreclaim", "Committed_AS",
];

/// What differs from the host's own files, for a sandbox of this size.
pub(crate) fn view(size: &MachineSize) -> Result<MachineView, Error> {
    let mut view = MachineView {
        memory: size.memory,
        cpus: size.cpus.clone(),
        ..MachineView::default()
    };
    if let Some(bytes) = size.memory {
        view.files.extend([
            ("/proc/meminfo".into(), meminfo(bytes)),
            ("/sys/fs/cgroup/memory.max".into(), format!("{bytes}\n")),
        ]);
    }
    if !size.cpus.is_empty() {
        add_cpus(&mut view, &size.cpus).context("describe the sandbox's CPUs")?;
    }
    Ok(view)
}

/// The CPUs keep the host's numbers, which `sched_getcpu` and the affinity mask also give.
fn add_cpus(view: &mut MachineView, cpus: &[usize]) -> io::Result<()> {
    let folder = Path::new(CPU_FOLDER);
    view.replaced = Some(folder.into());
    // Allocators index arrays by a CPU's number, and take the arrays' length from `possible`.
    view.shown = vec![folder.join("possible"), folder.join("kernel_max")];
    view.shown
        .extend(cpus.iter().map(|cpu| folder.join(format!("cpu{cpu}"))));
    let booted = clock_gettime(ClockId::Realtime) - clock_gettime(ClockId::Boottime);
    view.files.extend([
        (folder.join("online"), cpu_list(cpus)),
        (folder.join("present"), cpu_list(cpus)),
        ("/proc/cpuinfo".into(), cpuinfo(&first_cpu()?, cpus)),
        ("/proc/stat".into(), stat(cpus, booted.tv_sec)),
    ]);
    Ok(())
}

fn meminfo(bytes: u64) -> String {
    let line =
        |name: &str, bytes: u64| format!("{:<16}{:>8} kB\n", format!("{name}:"), bytes >> 10);
    let mut text = String::new();
    for name in ["MemTotal", "MemFree", "MemAvailable"] {
        text += &line(name, bytes);
    }
    for name in UNUSED_MEMORY {
        text += &line(name, 0);
    }
    text + &line("CommitLimit", bytes)
}

/// Ascending numbers as the kernel lists them: `0-3,8`.
fn cpu_list(cpus: &[usize]) -> String {
    let ranges: Vec<_> = cpus
        .chunk_by(|cpu, next| cpu + 1 == *next)
        .map(|range| match range {
            [first, .., last] => format!("{first}-{last}"),
            _ => range[0].to_string(),
        })
        .collect();
    ranges.join(",") + "\n"
}

/// The first entry of the host's /proc/cpuinfo. The kernel takes milliseconds to print hundreds.
fn first_cpu() -> io::Result<Vec<String>> {
    let lines = BufReader::new(File::open("/proc/cpuinfo")?).lines();
    lines
        .take_while(|line| !line.as_ref().is_ok_and(String::is_empty))
        .collect()
}

/// One processor that has a core like `model` for each of `cpus`.
fn cpuinfo(model: &[String], cpus: &[usize]) -> String {
    let mut text = String::new();
    for cpu in cpus {
        for line in model {
            let label = line.split(':').next().unwrap_or_default();
            text += &match label.trim_end() {
                "processor" | "core id" | "apicid" | "initial apicid" => {
                    format!("{label}: {cpu}\n")
                }
                "siblings" | "cpu cores" => format!("{label}: {}\n", cpus.len()),
                _ => format!("{line}\n"),
            };
        }
        text.push('\n');
    }
    text
}

/// Node counts the lines for CPUs here, and `ps` needs the time of the boot.
fn stat(cpus: &[usize], booted: i64) -> String {
    // Some programs divide by the sum of the times, so each CPU has been idle for one tick.
    let times = |idle| format!("0 0 0 {idle} 0 0 0 0 0 0\n");
    let mut text = format!("cpu  {}", times(cpus.len()));
    for cpu in cpus {
        text += &format!("cpu{cpu} {}", times(1));
    }
    text += &format!("intr 0\nctxt 0\nbtime {booted}\n");
    text + "processes 0\nprocs_running 1\nprocs_blocked 0\nsoftirq 0 0 0 0 0 0 0 0 0 0 0\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpus_are_listed_as_ranges() {
        assert_eq!(cpu_list(&[3]), "3\n");
        assert_eq!(cpu_list(&[0, 1, 2, 7, 254, 255]), "0-2,7,254-255\n");
    }

    #[test]
    fn each_cpu_is_a_core_of_its_own() {
        let model = ["processor\t: 0", "cpu cores\t: 128", "flags\t\t: fpu"].map(String::from);
        let entry = |cpu| format!("processor\t: {cpu}\ncpu cores\t: 2\nflags\t\t: fpu\n\n");
        assert_eq!(cpuinfo(&model, &[40, 41]), entry(40) + &entry(41));
    }

    #[test]
    fn a_sandbox_as_large_as_the_host_sees_the_hosts_files() {
        let size = MachineSize {
            memory: None,
            cpus: Vec::new(),
            pinned_cpus: None,
        };
        let view = view(&size).unwrap();
        assert!(view.files.is_empty() && view.replaced.is_none());
    }
}
