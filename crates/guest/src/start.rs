//! Finds a program and starts it.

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

use crate::program_setup::ProgramSetup;
use crate::warm::WarmFork;

const SHELL: &str = "/bin/sh";

/// Returns `None` if there is no such program.
pub(crate) fn start(
    program: &Program,
    setup: ProgramSetup,
    warm_fork: &mut WarmFork,
) -> io::Result<Option<Pid>> {
    let ProgramSetup {
        stdio,
        terminal,
        tag,
        through_shell,
    } = setup;
    if let Some(script) = &program.script {
        write_script(script)?;
    }
    let (name, arguments) = program.argv.split_first().ok_or(Errno::INVAL)?;
    let path = match find_executable(name, program) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        path => path?,
    };
    if let Some(pid) = warm_fork.start(&path, program, setup)? {
        return Ok(Some(pid));
    }
    let env = program
        .env
        .iter()
        .map(|(name, value)| CString::new(format!("{name}={value}")));
    let env = env.collect::<Result<Vec<_>, _>>()?;
    let spawn = |executable: &OsStr, first: &[&OsStr]| {
        let mut argv = Vec::new();
        for word in first
            .iter()
            .copied()
            .chain(arguments.iter().map(OsString::as_os_str))
        {
            argv.push(CString::new(word.as_bytes())?);
        }
        ExecSpec {
            path: &CString::new(executable.as_bytes())?,
            argv: &argv,
            env: &env,
            folder: &CString::new(program.folder.as_bytes())?,
            stdio,
            terminal,
            tag,
        }
        .spawn()
    };
    let shell = OsStr::new(SHELL);
    let path = path.as_os_str();
    let pid = if through_shell {
        spawn(
            shell,
            &[shell, "-c".as_ref(), r#"exec "$0" "$@""#.as_ref(), path],
        )
    } else {
        match spawn(path, &[name]) {
            // A script that has no `#!` line is given to the shell, as `execvp` does.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NOEXEC) => {
                spawn(shell, &[shell, path])
            }
            // A tracer cannot see the working folder of a child of the guest, and so needs the whole path.
            Err(_) if Path::new(path).is_relative() => {
                spawn(Path::new(&program.folder).join(path).as_os_str(), &[name])
            }
            spawned => spawned,
        }
    }?;
    Ok(Some(pid))
}

fn write_script(script: &Script) -> io::Result<()> {
    let path = Path::new(&script.path);
    fs::create_dir_all(path.parent().ok_or(Errno::INVAL)?)?;
    // The file must be new: an earlier process may have left a link or a FIFO here.
    fs::File::create_new(path)?.write_all(&script.source)
}

/// Searches the program's PATH as a shell would.
fn find_executable(name: &OsStr, program: &Program) -> io::Result<PathBuf> {
    let folder = Path::new(&program.folder);
    let runnable = |path: &Path| match fs::metadata(folder.join(path))?.is_file() {
        true => Ok(rustix::fs::access(folder.join(path), Access::EXEC_OK)?),
        false => Err(io::Error::from(Errno::ISDIR)),
    };
    if name.as_bytes().contains(&b'/') {
        runnable(name.as_ref())?;
        return Ok(name.into());
    }
    let search = program
        .env
        .iter()
        .find(|(name, _)| name == "PATH")
        .map_or("", |(_, value)| value);
    let mut failure = Errno::NOENT;
    for entry in search.split(':') {
        let entry = if entry.is_empty() { "." } else { entry };
        let candidate = Path::new(entry).join(name);
        match runnable(&candidate) {
            Ok(()) => return Ok(candidate),
            Err(_) if folder.join(&candidate).is_file() => failure = Errno::ACCESS,
            Err(_) => {}
        }
    }
    Err(failure.into())
}
