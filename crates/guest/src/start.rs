//! Starts a job's program.

use std::ffi::{CString, OsStr, OsString};
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use rustix::io::Errno;
use rustix::process::Pid;
use shutfast_protocol::{Program, Script};
use shutfast_sys::exec::ExecSpec;

use crate::setting::Setting;
use crate::warm::Spare;

const SHELL: &str = "/bin/sh";

/// `None` if there is no such program.
pub(crate) fn start(job: &Program, setting: Setting, spare: &mut Spare) -> io::Result<Option<Pid>> {
    let Setting {
        stdio,
        terminal,
        tag,
        through_shell,
    } = setting;
    if let Some(script) = &job.script {
        write_script(script)?;
    }
    let (name, arguments) = job.argv.split_first().ok_or(Errno::INVAL)?;
    let path = match find(name, job) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        path => path?,
    };
    if let Some(pid) = spare.start(&path, job, setting)? {
        return Ok(Some(pid));
    }
    let env = job
        .env
        .iter()
        .map(|(name, value)| CString::new(format!("{name}={value}")));
    let env = env.collect::<Result<Vec<_>, _>>()?;
    let spawn = |program: &OsStr, first: &[&OsStr]| {
        let argv = first
            .iter()
            .copied()
            .chain(arguments.iter().map(OsString::as_os_str));
        ExecSpec {
            path: &CString::new(program.as_bytes())?,
            argv: &argv
                .map(|word| CString::new(word.as_bytes()))
                .collect::<Result<Vec<_>, _>>()?,
            env: &env,
            folder: &CString::new(job.folder.as_bytes())?,
            stdio,
            terminal,
            tag,
        }
        .spawn()
    };
    let (shell, path) = (OsStr::new(SHELL), path.as_os_str());
    let pid = if through_shell {
        spawn(
            shell,
            &[shell, "-c".as_ref(), r#"exec "$0" "$@""#.as_ref(), path],
        )
    } else {
        match spawn(path, &[name]) {
            // As a shell does with a script that has no `#!` line.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NOEXEC) => {
                spawn(shell, &[shell, path])
            }
            spawned => spawned,
        }
    }?;
    Ok(Some(pid))
}

fn write_script(script: &Script) -> io::Result<()> {
    let path = Path::new(&script.path);
    fs::create_dir_all(path.parent().ok_or(Errno::INVAL)?)?;
    // Only a new file: an earlier job may have left a link or a FIFO here.
    fs::File::create_new(path)?.write_all(&script.source)
}

/// Searches the job's PATH as a shell would.
fn find(name: &OsStr, job: &Program) -> io::Result<PathBuf> {
    let folder = Path::new(&job.folder);
    let runnable = |path: &Path| match fs::metadata(folder.join(path))?.is_file() {
        true => Ok(rustix::fs::access(folder.join(path), Access::EXEC_OK)?),
        false => Err(io::Error::from(Errno::ISDIR)),
    };
    if name.as_bytes().contains(&b'/') {
        return runnable(name.as_ref()).map(|()| name.into());
    }
    let search = job
        .env
        .iter()
        .find(|(name, _)| name == "PATH")
        .map_or("", |(_, value)| value);
    let mut failure = Errno::NOENT;
    for candidate in search
        .split(':')
        .map(|entry| Path::new(if entry.is_empty() { "." } else { entry }).join(name))
    {
        match runnable(&candidate) {
            Ok(()) => return Ok(candidate),
            Err(_) if folder.join(&candidate).is_file() => failure = Errno::ACCESS,
            Err(_) => {}
        }
    }
    Err(failure.into())
}
