use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use shutfast_backends::Trail;
use shutfast_gate::Gate;
use shutfast_policy::text::quoted;
use shutfast_policy::{Config, MAX_CONFIG_BYTES, Refusal};

/// The config, and the paths that must stay out of every sandbox's reach for it to be trusted again.
pub fn load_config(path: &Path) -> Result<(Config, Vec<PathBuf>), Refusal> {
    let read = || {
        let (path, mut bytes) = (std::path::absolute(path)?, Vec::new());
        File::open(&path)?.take(MAX_CONFIG_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        io::Result::Ok((path, bytes))
    };
    let (path, bytes) = read().map_err(|error| {
        let message = format!("the config file {} cannot be read: {error}", quoted(&path.to_string_lossy()));
        Refusal::invalid(message, "correct the path")
    })?;
    let config = Config::parse(&bytes, &path, std::env::home_dir().as_deref())?;
    for (name, policy) in config.profiles() {
        Gate::new(&policy.gate).map_err(|refusal| Refusal {
            message: format!("{}: profile {}: {}", path.display(), quoted(name), refusal.message),
            ..refusal
        })?;
    }
    Ok((config, ways_to(&path)))
}

/// An absolute path's end, and each link that leads there. A pipe has neither.
pub(crate) fn ways_to(path: &Path) -> Vec<PathBuf> {
    Trail::follow(path).iter().flat_map(Trail::stops).map(Path::to_owned).collect()
}
