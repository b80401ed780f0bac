"""Shortening paths so that they name no one's home folder.

A home can be anywhere, so the rule for source files does not look for one. It keeps only what lies
below a folder that holds the run's own code, as the profiler does when it cuts `sys.path` off.
"""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from memprof.semantics.frames import is_users, library_parts

ELLIPSIS = ".../"  # stands for folders that were left out
_MAX_FOLDERS = 32

_ROOT = re.compile(r"/|~[\w.-]*/|[A-Za-z]:/|\.\./|file:/")
_HOME = re.compile(r"(?i)(?:^|.*?/)(?:(?:home\w*|users?)/)+[^/]+|(?:/var)?/root(?![^/])")
_HOME_ANYWHERE = re.compile(r"(?:^|/)(?:home|Users)/[^/]+/")
_INDUCTOR_CACHE = re.compile(r"torchinductor_[^/\\\s]+(?=[/\\])")

# In other text, a path has no quotes around it. Only the name of a home may have spaces.
_NAME = r"""[^\s/\\'"`<>|:;,()\[\]{}=]++"""
_HOME_NAME = rf"(?<=Users[/\\]){_NAME}(?:(?: {_NAME}){{1,3}}(?=[/\\])|(?: (?=[A-Z]){_NAME})*+)"
_IN_TEXT = re.compile(
    r"(?:(?<!\w)(?:file:/{0,3}[A-Za-z]:|file:|[A-Za-z]:(?=[/\\])|~[\w.-]++|\.\.(?<!\.\.\.))"
    r"|(?<![\w.~/\\-])(?:home|Users)(?=/[^/\s]++/)"
    r"|(?<![\w.~/\\*)\]-])(?!(?<=:)//)|(?<!\.\.\.)(?=/(?:home|Users)/))"
    rf"(?:[/\\]++(?:{_HOME_NAME}|{_NAME}))++"
)
# Distinguishes a path without a home folder from a scope such as /encoder/layer1/attention.
_LOOKS_LIKE_A_PATH = re.compile(
    r"(?i)[a-z]:/|~|/.+/[^/]+\.[a-z]\w{0,11}$"
    r"|/(?:mnt|media|net|[a-z]*fs[\w-]*|lustre|scratch|data|work|storage|export|cluster|global"
    r"|projects?|volumes|private|srv|opt|var|usr|tmp|u|n)(?:space|sets)?[\d_-]*/"
)


class PathShortener:
    """Shortens the source files of one trace, and the paths in its other text."""

    def __init__(self, files: Iterable[str], taken: Iterable[str]) -> None:
        """`taken` are existing strings that no result may equal, so that names stay distinct."""
        self._own_home = _normal(os.path.expanduser("~"))
        self._taken = set(taken)
        self._repeats: Counter[str] = Counter()
        paths = {file: _normal(file) for file in files if _is_outside(_normal(file))}
        self._folders = {parent for path in paths.values() for parent in _parents(path)}
        roots = self._roots([path for path in paths.values() if not library_parts(path)])
        names = {path: self._file_name(path, roots) for path in dict.fromkeys(paths.values())}
        self._texts = {file: names[path] for file, path in paths.items()}

    def text(self, text: str) -> str:
        """Returns `text` with each path cut to its last part, and a bare home folder as `~`."""
        if "/" not in text and "\\" not in text:
            return text
        if text not in self._texts:
            short = _IN_TEXT.sub(self._shorten_match, self._without_own_home(text))
            if short == text:
                return text
            self._texts[text] = self._unused(short, lambda number: f"{short} ({number})")
        return self._texts[text]

    def _without_own_home(self, text: str) -> str:
        """Replaces the current user's home, which is known whatever its name or location."""
        if self._own_home.count("/") < 2:
            return text
        spelled = r"[/\\]+".join(map(re.escape, self._own_home.split("/")))
        return re.sub(rf"{spelled}(?![\w-])", "/home/user", text)

    def _shorten_match(self, match: re.Match[str]) -> str:
        path = _normal(match[0].removeprefix("file:"))
        home = self._home_of(path)
        if path == home:
            return "~"
        if path.count("/") > 1 and path in self._folders:  # any of them may be a home
            return ELLIPSIS.rstrip("/")
        is_beside_code = "/".join(path.split("/")[:3]) in self._folders and path.count("/") > 2
        looks_like_a_path = _LOOKS_LIKE_A_PATH.match(path) or match[0].startswith("\\\\")
        if not (home or is_beside_code or looks_like_a_path):
            return match[0]
        is_shallow = path.count("/") < 3 and "." not in path and not home  # as /scratch/name is
        return ELLIPSIS.rstrip("/") if is_shallow else ELLIPSIS + posixpath.basename(path)

    def _home_of(self, path: str) -> str:
        """Returns the prefix of `path` that is known to be a home folder, or "" if there is
        none."""
        found = _HOME.match(path)
        is_own = f"{path}/".startswith(f"{self._own_home}/")
        return max(found[0] if found else "", self._own_home if is_own else "", key=len)

    def _roots(self, paths: list[str]) -> set[str]:
        """Returns the folders whose subfolders belong to a project, and so are not home folders."""
        roots = {posixpath.dirname(path) for path in paths}
        projects = defaultdict(list)
        for path in paths:
            if home := self._home_of(path):
                projects[home, path[len(home) + 1 :].partition("/")[0]].append(path)
        for own in projects.values():
            roots.add(posixpath.commonprefix(own).rpartition("/")[0])
        return {root for root in roots if root.count("/") > 1 or root == self._home_of(root)}

    def _file_name(self, path: str, roots: set[str]) -> str:
        home = self._home_of(path)
        inside = (each for each in _parents(path) if each in roots and len(each) >= len(home))
        root = min(inside, key=len, default=posixpath.dirname(path))
        own = path[len(root) :].lstrip("/")
        parts = [ELLIPSIS + part for part in library_parts(path[len(home) :])]
        # A user's typing.py must not turn into Python's, nor a file of torch into the user's.
        choices = [*parts, own, ELLIPSIS + own, ELLIPSIS + posixpath.basename(path)]
        name = next((each for each in choices if is_users(each) == is_users(path)), own)
        name = _INDUCTOR_CACHE.sub("torchinductor_user", name)
        return self._unused(name, lambda number: f"folder-{number}/{name.removeprefix(ELLIPSIS)}")

    def _unused(self, wanted: str, numbered: Callable[[int], str]) -> str:
        name = wanted
        while name in self._taken:
            self._repeats[wanted] += 1
            name = numbered(self._repeats[wanted] + 1)
        self._taken.add(name)
        return name


def _normal(path: str) -> str:
    return posixpath.normpath(re.sub(r"[/\\]+", "/", path))


def _is_outside(path: str) -> bool:
    """Returns whether a path starts outside its project, even if its first slash was stripped."""
    is_described = path.startswith("<")  # as in `<eval_with_key>.0 from /a/b.py:7 in forward`
    return bool(_ROOT.match(path) or _HOME_ANYWHERE.search(path)) and not is_described


def _parents(path: str) -> list[str]:
    """Returns the parent folders of `path`, outermost first, up to a depth that no real path
    needs."""
    parts = path.split("/")[:-1][:_MAX_FOLDERS]
    return ["/".join(parts[: at + 1]) for at in range(len(parts))]
