//! The database of rpm, on Fedora and openSUSE. It has three formats, so rpm itself is asked to read it.

use std::io::{self, BufRead, BufReader, Seek};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

const PROGRAM: &str = "/usr/bin/rpm";
const FOLDERS: [&str; 2] = ["/usr/lib/sysimage/rpm", "/var/lib/rpm"];
/// The main file of each format: SQLite, ndb and Berkeley DB.
const MAIN_FILES: [&str; 3] = ["rpmdb.sqlite", "Packages.db", "Packages"];
const TIMEOUT: Duration = Duration::from_secs(30);

/// The file that changes whenever a package does, if this host has rpm.
pub(super) fn database() -> Option<PathBuf> {
    if !Path::new(PROGRAM).exists() {
        return None;
    }
    let mut files = FOLDERS
        .iter()
        .flat_map(|folder| MAIN_FILES.map(|name| Path::new(folder).join(name)));
    files.find(|file| file.exists())
}

pub(super) fn for_each_file(
    database: &Path,
    visit: &mut dyn FnMut(&[u8], &[u8]),
) -> io::Result<()> {
    let memory = rustix::fs::memfd_create("rpm", rustix::fs::MemfdFlags::CLOEXEC)?;
    let mut output = std::fs::File::from(memory);
    // If SIGCHLD were ignored, rpm's exit status would be lost.
    shutfast_sys::signals::restore_default(rustix::process::Signal::CHILD.as_raw());
    let rpm = Command::new(PROGRAM)
        .args(["--query", "--all", "--nosignature", "--nodigest"])
        .args(["--queryformat", "[%{FILEDIGESTS} %{FILENAMES}\n]"])
        .arg("--dbpath")
        .arg(database.parent().unwrap_or(database))
        // rpm runs the macros in a home folder, which a workload may have been able to write.
        .env_clear()
        .env("HOME", "/")
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(Stdio::null())
        .spawn()?;
    wait_for_success(rpm)?;
    output.rewind()?;
    for line in BufReader::new(output).split(b'\n') {
        let line = line?;
        // A folder, a link or a generated file has no digest.
        if let Some(space @ 1..) = memchr::memchr(b' ', &line) {
            visit(&line[space + 1..], &line[..space]);
        }
    }
    Ok(())
}

fn wait_for_success(mut rpm: Child) -> io::Result<()> {
    let deadline = Instant::now() + TIMEOUT;
    while Instant::now() < deadline {
        match rpm.try_wait()? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => return Err(io::Error::other(format!("rpm ended with {status}"))),
            None => std::thread::sleep(Duration::from_millis(5)),
        }
    }
    rpm.kill()?;
    rpm.wait()?;
    Err(io::Error::other("rpm did not answer"))
}
