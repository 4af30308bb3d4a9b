//! One look at a sandbox's grants: what to hide, and what to protect.

use std::io;
use std::time::Instant;

use crate::baseline::ProtectedPaths;
use crate::errors::quoted_path;
use crate::files::UnlockedFolders;
use crate::patterns::Patterns;
use crate::private::{PrivateFolder, changes_folder};
use crate::scan::{MAX_DEPTH, ScanEntry, ScanOptions, ScanResult, Scanner};
use crate::scope::Scope;
use crate::secrets::{self, SecretPaths};
use crate::venv::{self, PackageEnvironment};

/// The most folders that are scanned in one grant.
const MAX_FOLDERS: usize = 500_000;

pub(crate) struct Inspector {
    pub private: PrivateFolder,
    pub scope: Scope,
    pub patterns: Patterns,
    pub scanner: Scanner,
}

pub(crate) struct Inspection {
    pub taken: Instant,
    pub secrets: SecretPaths,
    pub environments: Vec<PackageEnvironment>,
    pub protected: ProtectedPaths,
    /// Locked folders stay open until this is dropped, so that the paths in them can be used.
    unlocked: UnlockedFolders,
}

impl Inspection {
    /// The inspection, unless keeping it would keep folders unlocked.
    pub fn if_reusable(self) -> Option<Self> {
        self.unlocked.is_empty().then_some(self)
    }
}

impl Inspector {
    pub fn inspect(&mut self) -> io::Result<Inspection> {
        let Self {
            scope,
            patterns,
            scanner,
            ..
        } = self;
        let skips = |entry: &ScanEntry| secrets::is_hidden_whole(entry, scope, patterns);
        let options = ScanOptions {
            only_writable: patterns.show_everything(),
            max_folders: MAX_FOLDERS,
            skips: &skips,
        };
        let mut unlocked = UnlockedFolders::default();
        let found = scanner.scan(scope, patterns, &options, &mut unlocked)?;
        if let Some(folder) = found.too_deep.first() {
            let cause = format!(
                "{} lies over {MAX_DEPTH} folders deep, or its path is too long",
                quoted_path(folder)
            );
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, cause));
        }
        let secrets = self.secrets(&found)?;
        let environments = venv::environments(&found)?;
        let protected = ProtectedPaths::find(&self.scope, &found, &secrets, &environments)?;
        Ok(Inspection {
            taken: Instant::now(),
            secrets,
            environments,
            protected,
            unlocked,
        })
    }

    pub fn secrets(&self, found: &ScanResult) -> io::Result<SecretPaths> {
        let mut secrets = secrets::find(&self.scope, &self.patterns, found)?;
        // With no such folder yet, there are no changes to hide.
        let changes = changes_folder().and_then(|folder| folder.canonicalize().ok());
        for private in changes.as_deref().into_iter().chain([self.private.path()]) {
            if self.scope.is_visible(private)
                && !secrets
                    .hidden
                    .iter()
                    .any(|folder| private.starts_with(folder))
            {
                secrets.hidden.retain(|path| !path.starts_with(private));
                secrets.hidden.insert(private.to_owned());
            }
        }
        Ok(secrets)
    }
}
