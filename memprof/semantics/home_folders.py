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

CUT = ".../"  # stands for folders that were left out
_MOST_FOLDERS = 32

_ROOT = re.compile(r"/|~[\w.-]*/|[A-Za-z]:/|\.\./|file:/")
_HOME = re.compile(r"(?i)(?:^|.*?/)(?:(?:home\w*|users?)/)+[^/]+|(?:/var)?/root(?![^/])")
_HOME_ANYWHERE = re.compile(r"(?:^|/)(?:home|Users)/[^/]+/")
_CACHE_OF_A_USER = re.compile(r"torchinductor_[^/\\\s]+(?=[/\\])")

# In other text, a path has no quotes around it. Only the name of a home may have spaces.
_NAME = r"""[^\s/\\'"`<>|:;,()\[\]{}=]++"""
_HOME_NAME = rf"(?<=Users[/\\]){_NAME}(?:(?: {_NAME}){{1,3}}(?=[/\\])|(?: (?=[A-Z]){_NAME})*+)"
_IN_TEXT = re.compile(
    r"(?:(?<!\w)(?:file:/{0,3}[A-Za-z]:|file:|[A-Za-z]:(?=[/\\])|~[\w.-]++|\.\.(?<!\.\.\.))"
    r"|(?<![\w.~/\\-])(?:home|Users)(?=/[^/\s]++/)"
    r"|(?<![\w.~/\\*)\]-])(?!(?<=:)//)|(?<!\.\.\.)(?=/(?:home|Users)/))"
    rf"(?:[/\\]++(?:{_HOME_NAME}|{_NAME}))++"
)
# What tells a path from a scope such as /encoder/layer1/attention, if it has no home in it.
_ON_A_DISK = re.compile(
    r"(?i)[a-z]:/|~|/.+/[^/]+\.[a-z]\w{0,11}$"
    r"|/(?:mnt|media|net|[a-z]*fs[\w-]*|lustre|scratch|data|work|storage|export|cluster|global"
    r"|projects?|volumes|private|srv|opt|var|usr|tmp|u|n)(?:space|sets)?[\d_-]*/"
)


class PathShortener:
    """Shortens the source files of one trace, and the paths in its other text."""

    def __init__(self, files: Iterable[str], taken: Iterable[str]) -> None:
        """`taken` are texts that no other may turn into, so that what differed still does."""
        self._own_home = _normal(os.path.expanduser("~"))
        self._taken = set(taken)
        self._repeats: Counter[str] = Counter()
        paths = {file: _normal(file) for file in files if _is_outside(_normal(file))}
        self._folders = {parent for path in paths.values() for parent in _parents(path)}
        roots = self._roots([path for path in paths.values() if not library_parts(path)])
        names = {path: self._file_name(path, roots) for path in dict.fromkeys(paths.values())}
        self._texts = {file: names[path] for file, path in paths.items()}

    def text(self, text: str) -> str:
        """`text` with only the last part of each path in it, and `~` for a home itself."""
        if "/" not in text and "\\" not in text:
            return text
        if text not in self._texts:
            short = _IN_TEXT.sub(self._shorten_match, self._without_own_home(text))
            if short == text:
                return text
            self._texts[text] = self._unused(short, lambda number: f"{short} ({number})")
        return self._texts[text]

    def _without_own_home(self, text: str) -> str:
        """This one is known, so it may have any name and stand anywhere."""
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
            return CUT.rstrip("/")
        is_beside_code = "/".join(path.split("/")[:3]) in self._folders and path.count("/") > 2
        is_on_a_disk = _ON_A_DISK.match(path) or match[0].startswith("\\\\")
        if not (home or is_beside_code or is_on_a_disk):
            return match[0]
        is_shallow = path.count("/") < 3 and "." not in path and not home  # as /scratch/name is
        return CUT.rstrip("/") if is_shallow else CUT + posixpath.basename(path)

    def _home_of(self, path: str) -> str:
        """The start of `path` that is known to lie in a home, or an empty text."""
        found = _HOME.match(path)
        is_own = f"{path}/".startswith(f"{self._own_home}/")
        return max(found[0] if found else "", self._own_home if is_own else "", key=len)

    def _roots(self, paths: list[str]) -> set[str]:
        """Folders whose subfolders belong to a project, and so are not homes."""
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
        parts = [CUT + part for part in library_parts(path[len(home) :])]
        # A user's typing.py must not turn into Python's, nor a file of torch into the user's.
        choices = [*parts, own, CUT + own, CUT + posixpath.basename(path)]
        name = next((each for each in choices if is_users(each) == is_users(path)), own)
        name = _CACHE_OF_A_USER.sub("torchinductor_user", name)
        return self._unused(name, lambda number: f"folder-{number}/{name.removeprefix(CUT)}")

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
    """Whether a path starts outside its project. The profiler may have cut its first slash off."""
    is_described = path.startswith("<")  # as in `<eval_with_key>.0 from /a/b.py:7 in forward`
    return bool(_ROOT.match(path) or _HOME_ANYWHERE.search(path)) and not is_described


def _parents(path: str) -> list[str]:
    """No real path has so many folders that its first ones do not tell."""
    parts = path.split("/")[:-1][:_MOST_FOLDERS]
    return ["/".join(parts[: at + 1]) for at in range(len(parts))]
