use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use shutfast_backends::{Trail, is_shown_to_all};
use shutfast_gate::Gate;
use shutfast_policy::text::quoted;
use shutfast_policy::{Config, MAX_CONFIG_BYTES, Refusal};

/// The config, and the paths that must stay out of every sandbox's reach for it to be trusted again.
pub fn load_config(path: &Path) -> Result<(Config, Vec<PathBuf>), Refusal> {
    let read = || {
        let (path, mut bytes) = (std::path::absolute(path)?, Vec::new());
        File::open(&path)?
            .take(MAX_CONFIG_BYTES as u64 + 1)
            .read_to_end(&mut bytes)?;
        io::Result::Ok((path, bytes))
    };
    let (path, bytes) = read().map_err(|error| {
        let message = format!(
            "the config file {} cannot be read: {error}",
            quoted(&path.to_string_lossy())
        );
        Refusal::invalid(message, "correct the path")
    })?;
    shutfast_protect::check_links(&path)?;
    let config = Config::parse(&bytes, &path, std::env::home_dir().as_deref())?;
    for (name, policy) in config.profiles() {
        Gate::new(&policy.gate).map_err(|refusal| Refusal {
            message: format!(
                "{}: profile {}: {}",
                path.display(),
                quoted(name),
                refusal.message
            ),
            ..refusal
        })?;
    }
    let token_files = config
        .profiles()
        .filter_map(|(_, policy)| policy.remote.token_file.as_deref());
    let secret_files = config
        .profiles()
        .flat_map(|(_, policy)| policy.network.secret_files())
        .map(PathBuf::as_path);
    let secret_files: Vec<_> = secret_files.collect();
    secret_files
        .iter()
        .flat_map(|file| ways_to(file))
        .try_for_each(|path| check_hidden(&path))?;
    let private = token_files
        .chain(secret_files)
        .chain([&*path])
        .flat_map(ways_to)
        .collect();
    Ok((config, private))
}

/// An absolute path's end, and each link that leads there. A pipe has neither.
pub(crate) fn ways_to(path: &Path) -> Vec<PathBuf> {
    Trail::follow(path)
        .iter()
        .flat_map(Trail::stops)
        .map(Path::to_owned)
        .collect()
}

pub(crate) fn check_hidden(path: &Path) -> Result<(), Refusal> {
    if !path.is_symlink() && is_shown_to_all(path) {
        let message = format!(
            "{} is in a system folder, which every sandbox sees",
            quoted(&path.to_string_lossy())
        );
        return Err(Refusal::invalid(
            message,
            "keep it somewhere else, such as /etc/shutfast or /var/lib/shutfast",
        ));
    }
    Ok(())
}
