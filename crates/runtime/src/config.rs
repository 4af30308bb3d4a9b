//! Loads the config file, and finds the paths that no sandbox may reach.

use std::io;
use std::path::{Path, PathBuf};

use shutfast_api::decoding::read_text;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_backends::{ResolvedPath, is_system_path};
use shutfast_gate::Gate;
use shutfast_policy::{Config, MAX_CONFIG_BYTES};

/// The config, and the paths that must stay out of every sandbox's reach for it to be trusted again.
pub fn load_config(path: &Path) -> Result<(Config, Vec<PathBuf>), Error> {
    let unreadable = |error: io::Error| {
        let name = quoted(&path.to_string_lossy());
        let message = format!("the config file {name} cannot be read: {error}");
        match error.kind() {
            io::ErrorKind::FileTooLarge => {
                Error::new(Code::TooLarge, message, "check that it is the config file")
            }
            io::ErrorKind::InvalidData => Error::invalid(message, "save the file as UTF-8"),
            _ => Error::invalid(message, "correct the path"),
        }
    };
    let path = std::path::absolute(path).map_err(unreadable)?;
    let mut text = read_text(&path, MAX_CONFIG_BYTES).map_err(unreadable)?;
    // TOML has no other use for a lone carriage return.
    if !text.trim_end().contains('\n') {
        text = text.replace('\r', "\n");
    }
    shutfast_protect::check_links(&path)?;
    let config = Config::parse(&text, &path, std::env::home_dir().as_deref())?;
    for (name, policy) in config.profiles() {
        Gate::new(&policy.gate).map_err(|error| Error {
            message: format!(
                "{}: profile {}: {}",
                path.display(),
                quoted(name),
                error.message
            ),
            ..error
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
    for path in secret_files.iter().flat_map(|file| ways_to(file)) {
        check_hidden(&path)?;
    }
    let private = token_files
        .chain(secret_files)
        .chain([&*path])
        .flat_map(ways_to)
        .collect();
    Ok((config, private))
}

/// The file that an absolute path leads to, and each link on the way.
pub fn ways_to(path: &Path) -> Vec<PathBuf> {
    match ResolvedPath::follow(path) {
        Ok(resolved_path) => resolved_path.stops().map(Path::to_owned).collect(),
        // A path that cannot be followed, such as a pipe's, names no file that a grant could overlap.
        Err(_) => Vec::new(),
    }
}

/// Refuses a file that every sandbox would see.
pub fn check_hidden(path: &Path) -> Result<(), Error> {
    if !path.is_symlink() && is_system_path(path) {
        let message = format!(
            "{} is in a system folder, which every sandbox sees",
            quoted(&path.to_string_lossy())
        );
        return Err(Error::invalid(
            message,
            "keep it somewhere else, such as /etc/shutfast or /var/lib/shutfast",
        ));
    }
    Ok(())
}
