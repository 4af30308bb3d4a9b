//! Remembers when runs made symbolic links, so that a later grant does not follow one out of its folder.
//!
//! A link is ordinary output, and stays. But `--read results/out` must not show what a workload aimed it at.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use shutfast_api::Error;
use shutfast_launcher::ResolvedPath;

use crate::errors::quoted_path;
use crate::files;
use crate::private::PrivateFolder;

/// One line for each run: when it began and ended, in nanoseconds.
const RUNS_FILE: &str = "runs-with-links";

/// Records that a run may have made links in `root`, from `began` until now.
pub(crate) fn record_run(private: &PrivateFolder, root: &Path, began: Duration) -> io::Result<()> {
    let cache = private.cache(root);
    private.make_cache(&cache, root)?;
    let ended = SystemTime::UNIX_EPOCH.elapsed().map_err(io::Error::other)?;
    let line = format!("{} {}\n", began.as_nanos(), ended.as_nanos());
    File::options()
        .append(true)
        .create(true)
        .open(cache.join(RUNS_FILE))?
        .write_all(line.as_bytes())
}

/// Refuses an absolute path that leaves a folder through a link that an earlier run made there.
pub fn check_links(path: &Path) -> Result<(), Error> {
    let (resolved_path, exists) = ResolvedPath::follow_while_it_exists(path);
    if !exists || !resolved_path.has_links() {
        return Ok(());
    }
    let planted = find_planted(&resolved_path).map_err(|error| {
        let cause = format!(
            "could not tell who made the links in {}: {error}",
            quoted_path(path)
        );
        Error::unavailable(cause, "name the path that they lead to")
    })?;
    match planted {
        None => Ok(()),
        Some(link) => Err(Error::invalid(
            format!(
                "nothing ran: {} is a link that an earlier run made, and it leads out of that run's folder to {}",
                quoted_path(link),
                quoted_path(&resolved_path.real)
            ),
            "if that is the path you mean, name it instead",
        )),
    }
}

fn find_planted(resolved_path: &ResolvedPath) -> io::Result<Option<&Path>> {
    for private in PrivateFolder::existing() {
        for link in resolved_path.links() {
            let Some(status) = files::status(link)? else {
                continue;
            };
            for folder in link
                .ancestors()
                .skip(1)
                .take_while(|folder| !resolved_path.real.starts_with(folder))
            {
                if had_run_at(&private, folder, status.made())? {
                    return Ok(Some(link));
                }
            }
        }
    }
    Ok(None)
}

fn had_run_at(private: &PrivateFolder, folder: &Path, time: Duration) -> io::Result<bool> {
    match fs::read_to_string(private.cache(folder).join(RUNS_FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        runs => Ok(runs?
            .lines()
            .filter_map(period)
            .any(|period| period.contains(&time.as_nanos()))),
    }
}

fn period(line: &str) -> Option<std::ops::RangeInclusive<u128>> {
    let (began, ended) = line.split_once(' ')?;
    Some(began.parse().ok()?..=ended.parse().ok()?)
}
