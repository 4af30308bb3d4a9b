//! A fake host in a temporary folder. `work` is its working folder and its writable grant.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use shutfast_api::Error;

use crate::caller::HostEnvironment;
use crate::toolchain::Toolchain;

pub(crate) struct FakeHost {
    root: PathBuf,
    _folder: tempfile::TempDir,
}

impl FakeHost {
    pub(crate) fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        for name in ["home", "work"] {
            fs::create_dir(folder.path().join(name)).unwrap();
        }
        Self {
            root: folder.path().canonicalize().unwrap(),
            _folder: folder,
        }
    }

    pub(crate) fn at(&self, path: &str) -> PathBuf {
        self.root.join(path)
    }

    fn place(&self, path: &str) -> PathBuf {
        let path = self.at(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub(crate) fn file(&self, path: &str, text: &str) -> PathBuf {
        let path = self.place(path);
        fs::write(&path, text).unwrap();
        path
    }

    pub(crate) fn program(&self, path: &str, text: &str) -> PathBuf {
        let path = self.file(path, text);
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }

    pub(crate) fn link(&self, path: &str, target: impl AsRef<Path>) -> PathBuf {
        let path = self.place(path);
        symlink(target, &path).unwrap();
        path
    }

    /// Makes an install and returns its `python3`.
    pub(crate) fn python(&self, prefix: &str) -> PathBuf {
        self.file(&format!("{prefix}/lib/python3.12/os.py"), "");
        self.program(&format!("{prefix}/bin/python3.12"), prefix);
        self.link(&format!("{prefix}/bin/python3"), "python3.12")
    }

    /// Makes an install and returns its `node`.
    pub(crate) fn node(&self, prefix: &str) -> PathBuf {
        self.file(&format!("{prefix}/lib/node_modules/npm/package.json"), "");
        self.program(&format!("{prefix}/bin/node"), "")
    }

    pub(crate) fn venv(&self, prefix: &str, python: PathBuf) {
        self.file(&format!("{prefix}/pyvenv.cfg"), "");
        self.file(&format!("{prefix}/lib/python3.12/site-packages/x.py"), "");
        self.link(&format!("{prefix}/bin/python"), python);
    }

    pub(crate) fn caller(&self, path: &[&str]) -> HostEnvironment {
        let path = path.iter().map(|folder| self.at(folder)).collect();
        HostEnvironment {
            path,
            home: Some(self.at("home")),
            cwd: Some(self.at("work")),
            ..HostEnvironment::default()
        }
    }

    pub(crate) fn find(&self, path: &[&str], program: &str) -> Result<Option<Toolchain>, Error> {
        self.caller(path)
            .interpreter(program.as_ref(), &[self.at("work")])
    }

    pub(crate) fn read(&self, tool: &Toolchain) -> Vec<String> {
        self.relative(&tool.read)
    }

    pub(crate) fn relative(&self, paths: &[PathBuf]) -> Vec<String> {
        paths
            .iter()
            .map(|path| path.strip_prefix(&self.root).unwrap().display().to_string())
            .collect()
    }
}
