"""The names that a copy of a host folder leaves out, as a server does for a folder that is granted."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO

_SECRETS = """
    .env .env.* !.env*example* !.env*sample* !.env*template* !.env*.dist
    !.env*defaults* !.env*schema* !.env*.tpl
    .ssh .gnupg .password-store .aws .azure .oci .kube .docker .vault-token .terraform.d .s3cfg .mozilla
    .netrc .git-credentials .pgpass .my.cnf .pypirc .npmrc .gem .config .local
    **/.cargo/credentials* **/.cache/huggingface/*token* **/.streamlit/secrets.toml
    **/.claude/.credentials.json **/.codex/auth.json **/.gemini/oauth_creds.json
    *.set-aside-secret **/etc/*shadow* **/etc/ssl/private **/etc/ssh/*_key
"""
# What git, an editor, an agent or a shell runs because someone opened the folder.
_AUTO_EXECUTED = """
    .gitconfig .gitmodules .githooks .husky .pre-commit-config.y*ml lefthook*.y*ml .lefthook* .hg .hgrc .jj
    .vscode *.code-workspace .idea .zed .helix .devcontainer .devcontainer.json .exrc .vimrc .vim .nvimrc
    .nvim.lua .lazy.lua .dir-locals.el .emacs .emacs.d .gdbinit .lldbinit .pdbrc .rprofile
    .mcp.json .claude .claude.json .codex .gemini .qwen .cursor .windsurf .continue .kiro .roo .amazonq
    .opencode opencode.json opencode.jsonc .aider.conf.yml **/.github/hooks
    .profile .bashrc .bash_* .zshrc .zshenv .zprofile .zlogin .zlogout .oh-my-zsh .cshrc .tcshrc .kshrc
    .inputrc .tmux.conf .envrc .direnv mise.toml mise.local.toml .mise.toml .mise.local.toml
    .ssh .xprofile .xinitrc .xsession .xsessionrc .pam_environment .ipython .cargo .config .local .venv
    sitecustomize* usercustomize*
"""
# The parts of `.git` that hold history and no settings.
_GIT_DATA = re.compile(
    r"(objects(?!/info/)|refs|logs)(/.*)?|HEAD|ORIG_HEAD|COMMIT_EDITMSG|index|packed-refs", re.DOTALL
)
_GIT_PATH_SETTING = re.compile(
    r'^\s*(?:hookspath|fsmonitor|path)\s*=\s*"?([^"\n#;]+)', re.IGNORECASE | re.MULTILINE
)
_GIT_CONFIG = re.compile(r"(^|/)\.git/(.*/)?config(\.worktree)?$")
_GIT_PASSWORD = re.compile(
    rb"(?<=://)(?<!ssh://)[^/\s]*@|^[ \t]*(?:extraheader|password|smtppass)[ \t]*=.*$",
    re.IGNORECASE | re.MULTILINE,
)


def without_passwords(path: Path) -> IO[bytes]:
    """Opens a file. A repository's config comes without its logins, which CI and clone URLs put there."""
    if _GIT_CONFIG.search(path.as_posix()):
        return io.BytesIO(_GIT_PASSWORD.sub(b"", path.read_bytes()))
    return open(path, "rb")


def is_hidden(folder: Path, name: str, patterns: Sequence[str]) -> bool:
    """`name` is relative to `folder`, and `patterns` are the `hide` option's."""
    return _matches([*_SECRETS.split(), *patterns], folder, name)


class Protection:
    """Which names in `folder` may not change.

    `incoming` are the regular files that the sandbox now has, and `others` are more paths to protect.
    """

    def __init__(self, folder: Path, incoming: Collection[str], others: Sequence[Path]) -> None:
        self._folder = folder
        self._incoming = incoming
        self._paths = [*map(Path.resolve, others), *_git_targets(folder)]

    def covers(self, name: str) -> bool:
        path = PurePosixPath(name)
        if _matches(_AUTO_EXECUTED.split(), self._folder, name):
            return True
        if any((self._folder / name).is_relative_to(target) for target in self._paths):
            return True
        parts = (self._folder / name).parts
        if ".git" in parts:
            inner = "/".join(parts[parts.index(".git") + 1 :])
            # A file named `.git` points to a repository anywhere.
            return not _GIT_DATA.fullmatch(inner) if inner else name in self._incoming
        # With this file, git takes any folder for a bare repository and obeys its `config`.
        if path.name == "HEAD":
            return True
        if any(_is_bare_repository(self._folder / parent) for parent in path.parents):
            return True
        return any(self._is_venv(parent) for parent in [path, *path.parents[:-1]])

    def is_on_the_way(self, name: str) -> bool:
        """Whether a link of this name could give a protected path beneath it the contents of another."""
        path = self._folder / name
        in_repository = ".git" in path.parts
        is_above_hooks = self.covers(f"{name}/hooks")
        return in_repository or is_above_hooks or any(each.is_relative_to(path) for each in self._paths)

    def _is_venv(self, path: PurePosixPath) -> bool:
        settings = path / "pyvenv.cfg"
        return str(settings) in self._incoming or os.path.isfile(self._folder / settings)


def _is_bare_repository(folder: Path) -> bool:
    return os.path.isfile(folder / "HEAD") and os.path.isdir(folder / "objects")


def _git_targets(folder: Path) -> Iterator[Path]:
    """Files in a working tree that a repository's settings or hooks lead to."""
    repositories = [top for top in folder.parents if os.path.isdir(top / ".git")]
    repositories += [Path(top) for top, folders, _ in os.walk(folder) if ".git" in folders]
    for top in repositories:
        yield from map(Path.resolve, (top / ".git/hooks").glob("*"))
        yield (top / ".git/hooks").resolve()
        # Git cannot obey a config file that is missing or unreadable.
        with suppress(OSError):
            for value in _GIT_PATH_SETTING.findall((top / ".git/config").read_text(errors="replace")):
                # A hooks path starts from the working tree, and an included file from `.git`.
                for start in top, top / ".git":
                    yield (start / os.path.expanduser(value.strip())).resolve()


def _matches(patterns: Sequence[str], folder: Path, name: str) -> bool:
    """The last pattern that matches the name, or a folder above it, in any letter case, decides."""
    relative = PurePosixPath(name.lower()).parts
    matched = False
    for given in patterns:
        pattern = os.path.expanduser(given.removeprefix("!")).rstrip("/").lower()
        if "/" not in pattern:
            found = any(fnmatchcase(part, pattern) for part in relative)
        elif pattern.startswith("/"):
            found = any(
                _starts_with(PurePosixPath(str(top / name).lower()).parts, PurePosixPath(pattern).parts)
                for top in (folder, folder.resolve())
            )
        else:
            found = _starts_with(relative, PurePosixPath(pattern).parts)
        if found:
            matched = not given.startswith("!")
    return matched


def _starts_with(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_starts_with(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and _starts_with(parts[1:], pattern[1:])
