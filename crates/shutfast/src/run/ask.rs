//! Asks the person at the terminal whether a run may start.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;

use rustix::termios::{QueueSelector, tcflush, tcgetpgrp};
use shutfast_api::text::{quoted, visible};
use shutfast_api::{Code, Error};
use shutfast_backends::capabilities_for;
use shutfast_policy::{Policy, Verdict};
use shutfast_runtime::Judged;

use crate::question;

/// Asks on the controlling terminal and never on standard input, which whoever wrote the code may control.
pub fn on_terminal(judged: &Judged, policy: &Policy) -> Result<(), Error> {
    let refuse = |what, remedy| {
        Err(Error::new(
            Code::Denied,
            format!("nothing ran: {what}"),
            remedy,
        ))
    };
    match converse(judged, policy) {
        Ok(answer) if ["y", "yes"].contains(&&*answer.trim().to_lowercase()) => Ok(()),
        Ok(_) => refuse("it was not approved".into(), "answer y to run it"),
        Err(_) => refuse(
            format!(
                "a person must approve it ({}), and there is no terminal to ask on",
                judged.decision.reason
            ),
            "run it in the foreground of a terminal, send it to `shutfast serve`, or change `gate` in the config file",
        ),
    }
}

fn converse(judged: &Judged, policy: &Policy) -> io::Result<String> {
    let mut terminal = File::options().read(true).write(true).open("/dev/tty")?;
    if tcgetpgrp(&terminal)? != rustix::process::getpgrp() {
        return Err(io::ErrorKind::WouldBlock.into());
    }
    let code = question::code(judged);
    let findings = question::findings(judged, Verdict::Ask);
    // The reason comes after the code, so that long code cannot scroll it away.
    write!(
        terminal,
        "{code}shutfast: approval is needed for the {} line(s) above: {}\n{findings}  {}\n",
        code.lines().filter(|line| line.starts_with(' ')).count(),
        visible(&judged.decision.reason),
        reach(policy),
    )?;
    // What was typed before the question is no answer to it.
    tcflush(&terminal, QueueSelector::IFlush)?;
    write!(terminal, "Run it? [y/N] ")?;
    let mut answer = String::new();
    BufReader::new(terminal).read_line(&mut answer)?;
    Ok(answer)
}

/// Says where the code would run, and what it could reach.
fn reach(policy: &Policy) -> String {
    let place = if capabilities_for(policy).confines {
        "in a sandbox"
    } else {
        "ON THE HOST, unconfined"
    };
    let mut text = format!("it would run {place}");
    let mut list = |label: &str, items: Vec<String>| {
        if !items.is_empty() {
            text += &format!("; {label} {}", items.join(", "));
        }
    };
    let name = |path: &PathBuf| quoted(&path.to_string_lossy());
    let writable = policy.workspace.as_slice().iter().chain(&policy.write);
    let hosts = policy.network.allow.iter();
    list("writes", writable.map(name).collect());
    list("reads", policy.read.iter().map(name).collect());
    list("reaches", hosts.map(ToString::to_string).collect());
    list(
        "WAIVED",
        policy.waive.iter().map(ToString::to_string).collect(),
    );
    text
}
