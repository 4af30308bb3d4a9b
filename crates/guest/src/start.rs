//! Starts a job's program, with pipes or a terminal that the guest holds the other end of.

use std::ffi::{CString, OsStr, OsString};
use std::fs;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, OFlags};
use rustix::io::Errno;
use rustix::pipe::PipeFlags;
use rustix::process::Pid;
use rustix::pty::OpenptFlags;
use rustix::termios::{InputModes, OptionalActions, Winsize};
use shutfast_jail::process::Program;

use crate::protocol::{Script, Start, Stream, Streams, TerminalSize};

const SHELL: &str = "/bin/sh";

pub(crate) struct Started {
    pub pid: Pid,
    pub input: OwnedFd,
    pub outputs: Vec<(Stream, OwnedFd)>,
}

/// `None` if there is no such program.
///
/// With `through_shell`, the guest itself executes nothing but the shell, so a program that is a link
/// to /proc/self/exe gets the shell's binary and not ours.
pub(crate) fn start(job: &Start, tag: u64, through_shell: bool) -> io::Result<Option<Started>> {
    if let Some(script) = &job.script {
        write_script(script)?;
    }
    let (name, arguments) = job.argv.split_first().ok_or(Errno::INVAL)?;
    let path = match find(name, job) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        path => path?,
    };
    let (input, outputs, stdio) = make_streams(job.streams)?;
    let env = job.env.iter().map(|(name, value)| CString::new(format!("{name}={value}")));
    let env = env.collect::<Result<Vec<_>, _>>()?;
    let spawn = |program: &OsStr, first: &[&OsStr]| {
        let argv = first.iter().copied().chain(arguments.iter().map(OsString::as_os_str));
        Program {
            path: &CString::new(program.as_bytes())?,
            argv: &argv.map(|word| CString::new(word.as_bytes())).collect::<Result<Vec<_>, _>>()?,
            env: &env,
            folder: &CString::new(job.folder.as_bytes())?,
            stdio: [stdio[0].as_fd(), stdio[1].as_fd(), stdio[2].as_fd()],
            terminal: matches!(job.streams, Streams::Terminal { .. }),
            tag,
        }
        .spawn()
    };
    let (shell, path) = (OsStr::new(SHELL), path.as_os_str());
    let pid = if through_shell {
        spawn(shell, &[shell, "-c".as_ref(), r#"exec "$0" "$@""#.as_ref(), path])
    } else {
        match spawn(path, &[name]) {
            // As a shell does with a script that has no `#!` line.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NOEXEC) => spawn(shell, &[shell, path]),
            spawned => spawned,
        }
    }?;
    Ok(Some(Started { pid, input, outputs }))
}

fn write_script(script: &Script) -> io::Result<()> {
    let path = Path::new(&script.path);
    fs::create_dir_all(path.parent().ok_or(Errno::INVAL)?)?;
    // Only a new file: an earlier job may have left a link or a FIFO here.
    fs::File::create_new(path)?.write_all(&script.source)
}

/// Searches the job's PATH as a shell would.
fn find(name: &OsStr, job: &Start) -> io::Result<PathBuf> {
    let folder = Path::new(&job.folder);
    let runnable = |path: &Path| match fs::metadata(folder.join(path))?.is_file() {
        true => Ok(rustix::fs::access(folder.join(path), Access::EXEC_OK)?),
        false => Err(io::Error::from(Errno::ISDIR)),
    };
    if name.as_bytes().contains(&b'/') {
        return runnable(name.as_ref()).map(|()| name.into());
    }
    let search = job.env.iter().find(|(name, _)| name == "PATH").map_or("", |(_, value)| value);
    let mut failure = Errno::NOENT;
    for candidate in
        search.split(':').map(|entry| Path::new(if entry.is_empty() { "." } else { entry }).join(name))
    {
        match runnable(&candidate) {
            Ok(()) => return Ok(candidate),
            Err(_) if folder.join(&candidate).is_file() => failure = Errno::ACCESS,
            Err(_) => {}
        }
    }
    Err(failure.into())
}

type Ends = (OwnedFd, Vec<(Stream, OwnedFd)>, [OwnedFd; 3]);

/// The guest's input end and output ends, which do not block, and the program's three.
fn make_streams(streams: Streams) -> io::Result<Ends> {
    let pipe = || rustix::pipe::pipe_with(PipeFlags::CLOEXEC);
    let ((stdin, input), (output, stdout)) = match streams {
        Streams::Terminal { size, .. } => {
            let (ours, theirs) = make_terminal(size)?;
            ((theirs.try_clone()?, ours.try_clone()?), (ours, theirs))
        }
        _ => (pipe()?, pipe()?),
    };
    let mut outputs = vec![(Stream::Stdout, output)];
    let stderr = if matches!(streams, Streams::Merged | Streams::Terminal { with_errors: true, .. }) {
        stdout.try_clone()?
    } else {
        let (errors, stderr) = pipe()?;
        outputs.push((Stream::Stderr, errors));
        stderr
    };
    for end in outputs.iter().map(|(_, end)| end).chain([&input]) {
        rustix::fs::fcntl_setfl(end, OFlags::NONBLOCK)?;
    }
    Ok((input, outputs, [stdin, stdout, stderr]))
}

fn make_terminal(size: TerminalSize) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&ours)?;
    let theirs = rustix::pty::ioctl_tiocgptpeer(&ours, flags)?;
    let mut modes = rustix::termios::tcgetattr(&theirs)?;
    modes.input_modes |= InputModes::IUTF8;
    rustix::termios::tcsetattr(&theirs, OptionalActions::Now, &modes)?;
    resize(&ours, size)?;
    Ok((ours, theirs))
}

pub(crate) fn resize(terminal: &OwnedFd, size: TerminalSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}
