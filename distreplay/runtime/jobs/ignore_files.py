"""Which paths the user's ignore files name, by git's rules."""

import codecs
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from distreplay.core.errors import InputError

# pathspec also matches a path by the folders above it, which git decides on one by one. So patterns and paths are put
# between these two parts, which leaves only a match of the whole path.
_START = "/start/"
_END = "/\0"


@dataclass(frozen=True)
class _Pattern:
    source: Path  # the file that holds it
    base: Path  # the folder from which it matches
    spec: GitIgnoreSpec
    negated: bool
    folders_only: bool


class IgnoreFiles:
    """The ignore files that bear on a folder: git's, up to the `root` of its repository, and each `.rayignore`.

    The two kinds are read apart, so a negation in one does not bring back what the other ignores.
    """

    def __init__(self, folder: Path) -> None:
        repository = next((above for above in (folder, *folder.parents) if (above / ".git").exists()), None)
        self.root = repository or folder
        self._ignores_case = _git_setting(self.root, "core.ignoreCase", "bool") == "true"
        self._patterns: dict[tuple[Path, str], list[_Pattern]] = {}

    def naming(self, path: Path) -> Path | None:
        """Return the file that ignores this very path, or None. The folders above the path are not considered."""
        if path == self.root:
            return None
        for name in (".gitignore", ".rayignore"):
            patterns = reversed(self._in_force(path.parent, name))
            last = next((pattern for pattern in patterns if self._matches(pattern, path)), None)
            if last and not last.negated:
                return last.source
        return None

    def _in_force(self, folder: Path, name: str) -> list[_Pattern]:
        """List the patterns of the files called `name` from the root down to `folder`. Later ones win."""
        if (folder, name) not in self._patterns:
            above = [] if folder == self.root else self._in_force(folder.parent, name)
            files = [folder / name]
            if name == ".gitignore" and (folder / ".git").exists():
                files = [*_exclude_files(folder), *files]
            self._patterns[folder, name] = above + [pattern for file in files for pattern in self._read(file, folder)]
        return self._patterns[folder, name]

    def _matches(self, pattern: _Pattern, path: Path) -> bool:
        if pattern.folders_only and not path.is_dir():
            return False
        relative = path.relative_to(pattern.base).as_posix()
        return pattern.spec.match_file(_START + (relative.lower() if self._ignores_case else relative) + _END)

    def _read(self, file: Path, base: Path) -> list[_Pattern]:
        if not file.is_file():
            return []
        try:
            text = _decode(file.read_bytes())
        except OSError as error:
            raise InputError(f"{file} cannot be read ({error.strerror}), and it says which files stay here.") from None
        lines = re.split(r"\r\n?|\n", text.lower() if self._ignores_case else text)
        return [pattern for line in lines if (pattern := _parse(line, file, base))]


def _parse(line: str, source: Path, base: Path) -> _Pattern | None:
    """Return a line's pattern. None for a comment, a blank line, or one that git cannot match either."""
    line = re.sub(r"(?<!\\) +$", "", line)
    glob = line.removeprefix("!").removesuffix("/")
    if not glob or line.startswith("#"):
        return None
    glob = glob.removeprefix("/") if "/" in glob else f"**/{glob}"
    if glob.rpartition("/")[2] == "**":  # what is inside a folder, and not the folder itself
        glob += "/*"
    try:
        spec = GitIgnoreSpec.from_lines([_START + glob + _END])
    except ValueError:
        return None
    return _Pattern(source, base, spec, negated=line.startswith("!"), folders_only=line.endswith("/"))


def _decode(data: bytes) -> str:
    """Decode an ignore file as its author meant it, also in the encodings that Windows saves and git misreads."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    data = data.replace(b"\0", b"")  # PowerShell's `>>` appends UTF-16 to a file of any encoding
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _exclude_files(repository: Path) -> list[Path]:
    """Return the user's global ignore file, and the repository's `info/exclude`."""
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore").expanduser()
    chosen = _git_setting(repository, "core.excludesFile", "path")
    git_folder = repository / ".git"
    if git_folder.is_file():  # a submodule's or a worktree's, which says where the folder is
        git_folder = repository / os.fsdecode(git_folder.read_bytes()).removeprefix("gitdir:").strip()
    if (git_folder / "commondir").is_file():
        git_folder /= os.fsdecode((git_folder / "commondir").read_bytes()).strip()
    return [repository / chosen if chosen else usual, git_folder / "info/exclude"]


def _git_setting(repository: Path, name: str, kind: str) -> str:
    """Return a setting of git's, or "" if it is unset or git is not installed."""
    if not shutil.which("git"):
        return ""
    line = ["git", "config", f"--type={kind}", "--get", name]
    return os.fsdecode(subprocess.run(line, cwd=repository, capture_output=True).stdout).strip()
