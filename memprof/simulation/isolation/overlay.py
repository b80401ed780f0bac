"""A copy-on-write view of the file system, kept in a scratch folder.

The folder mirrors the paths that the script has touched. A mirrored directory overrides some names
of a real one, and the rest show through. Before the script removes or renames a real file, an empty
stub takes its place in the mirror. So the kernel carries out every call itself, on the mirror, with
its usual checks and errors, and nothing is copied until it is opened for writing.
"""

import errno
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from memprof.simulation.isolation import sparse

_STUB_MODE = stat.S_IFREG | stat.S_ISVTX  # a stub's size is its number
_MAX_LINKS = 40
_SHARED_MEMORY = "/dev/shm"


@dataclass
class _Source:
    """The real directory that shows through a mirrored one."""

    path: str
    overridden: set[str] = field(default_factory=set)
    is_complete: bool = False  # every name is overridden


class Entry(NamedTuple):
    """A name in the script's view. The root's paths are empty strings."""

    path: str  # as the script knows it
    content: str  # where to read it
    mode: int  # 0 if it does not exist
    parent: "Entry | None"
    is_mirrored: bool = False
    source: _Source | None = None
    is_direct: bool = False  # not a file of the view: a device, /proc, or memprof's own


class Changes(NamedTuple):
    created: int = 0
    modified: int = 0
    removed: int = 0


class Overlay:
    def __init__(self, scratch: str, mirror: str) -> None:
        """`mirror` is an empty folder inside `scratch`, which the script's listings leave out."""
        self.scratch, self.mirror = scratch, mirror
        self._sources = {os.stat(mirror).st_ino: (root := _Source(""))}
        self._stubs: list[str] = []
        self._real_folders: dict[str, Entry] = {}  # found since the view last changed, for speed
        self._root = Entry("", "", stat.S_IFDIR, None, True, root)
        folder, name = os.path.split(scratch)
        source = self.mirrored(self.find(folder)[0]).source
        assert source
        source.overridden.add(name)

    def in_view(self, path: str) -> str:
        """The script's name for a path that the kernel gave."""
        is_mirrored = (path + "/").startswith(self.mirror + "/")
        return path.removeprefix(self.mirror) or "/" if is_mirrored else path

    def find(self, path: str, follows_link: bool = True) -> tuple[Entry, bool]:
        """Resolves an absolute path of the view. Also returns whether the kernel, given the same
        path, would come to the same file. Raises OSError as the kernel would."""
        folder, _, name = path.rpartition("/")
        if name and (known := self._real_folders.get(folder)):
            return self._walk(known, [name], True, follows_link)
        names, is_in_view = self.in_view(path).split("/")[::-1], not path.startswith(self.mirror)
        entry, is_same = self._walk(self._root, names, is_in_view, follows_link)
        parent = entry.parent
        if is_same and parent and not parent.is_mirrored and parent.path == folder:
            self._real_folders[folder] = parent
        return entry, is_same

    def _walk(
        self, entry: Entry, names: list[str], is_same: bool, follows_link: bool
    ) -> tuple[Entry, bool]:
        """Takes the names from last to first."""
        links = 0
        while names:
            name = names.pop()
            if not name:
                continue
            if not stat.S_ISDIR(entry.mode):
                raise OSError(errno.ENOTDIR if entry.mode else errno.ENOENT, "")
            if name in (".", ".."):
                is_same &= entry.source is None or entry.source.path == entry.path
                is_same &= entry.source is not None or not entry.is_mirrored
                entry = entry if name == "." else entry.parent or entry
                continue
            if self._is_direct(inner := f"{entry.path}/{name}"):
                whole = "/".join([inner, *names[::-1]])
                return Entry(whole, whole, 0, entry, is_direct=True), is_same
            found = self._child(entry, name)
            if not stat.S_ISLNK(found.mode) or not (names or follows_link):
                entry = found
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise OSError(errno.ELOOP, "")
            target = self.in_view(os.readlink(found.content))
            is_same &= found.content == found.path
            names += target.split("/")[::-1]
            entry = self._root if target.startswith("/") else entry
        if stat.S_ISDIR(entry.mode) and entry.content != entry.path:
            entry = self.mirrored(entry)  # so that a descriptor of it tells its path in the view
        return entry, is_same and entry.content == entry.path

    def _is_direct(self, path: str) -> bool:
        is_device = path.startswith("/dev/") and not path.startswith(_SHARED_MEMORY)
        return is_device or path in ("/proc", "/sys", self.scratch)

    def _child(self, parent: Entry, name: str) -> Entry:
        path, source = f"{parent.path}/{name}", parent.source
        if not parent.is_mirrored or (source and name not in source.overridden):
            content = f"{source.path if source else parent.content}/{name}"
            status = _status(content)
            return Entry(path, content, status.st_mode if status else 0, parent)
        content, status = self.mirror + path, _status(self.mirror + path)
        mode, source = status.st_mode if status else 0, None
        if status and mode == _STUB_MODE:
            content = self._stubs[status.st_size]
            mode = real.st_mode if (real := _status(content)) else 0
        elif status and stat.S_ISDIR(mode):
            source = self._sources.get(status.st_ino)
            if source and source.path == path and not source.overridden:
                content = path
        return Entry(path, content, mode, parent, True, source)

    def mirrored(self, entry: Entry) -> Entry:
        """Gives the entry a name in the mirror, which can then be made, removed or renamed."""
        self._real_folders.clear()
        pending, parent = [], entry
        while not parent.is_mirrored and parent.parent:
            pending.append(parent)
            parent = parent.parent
        for each in reversed(pending):
            name = os.path.basename(each.path)
            if parent.source and name not in parent.source.overridden:
                self._add_stub(each)
                parent.source.overridden.add(name)
            parent = self._child(parent, name)
        return parent

    def _add_stub(self, entry: Entry) -> None:
        place = self.mirror + entry.path
        if stat.S_ISDIR(entry.mode):
            os.mkdir(place, stat.S_IMODE(entry.mode) | stat.S_IRWXU)
            self._sources[os.stat(place).st_ino] = _Source(entry.content)
        elif stat.S_ISLNK(entry.mode):
            os.symlink(os.readlink(entry.content), place)
        elif entry.mode:
            file = os.open(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0)
            os.ftruncate(file, len(self._stubs))
            os.fchmod(file, _STUB_MODE)
            os.close(file)
            self._stubs.append(entry.content)

    def complete(self, folder: Entry) -> None:
        """Mirrors every name in a mirrored directory, so that the kernel can list it."""
        if (source := folder.source) and not source.is_complete:
            for name in set(os.listdir(source.path or "/")) - source.overridden:
                self.mirrored(self._child(folder, name))
            source.is_complete = True

    def before_removal(self, entry: Entry) -> None:
        """The kernel must see whether a directory is empty, and may reuse its inode."""
        if entry.source:
            self.complete(entry)
            del self._sources[os.stat(self.mirror + entry.path).st_ino]

    def writable(self, entry: Entry, keeps_content: bool = True) -> str:
        """The path of the entry's own copy. A new file is left for the caller to make."""
        entry = self.mirrored(entry)
        place = self.mirror + entry.path
        if stat.S_ISREG(entry.mode) and entry.content != place:
            draft = os.path.join(self.scratch, "copy")
            sparse.copy_file(entry.content, draft, keeps_content)
            os.replace(draft, place)
        return place

    def restore(self, path: str) -> None:
        """Lets the real file show through again, after its copy was taken from the mirror."""
        if source := self.find(os.path.dirname(path))[0].source:
            source.overridden.discard(os.path.basename(path))

    def location(self, entry: Entry) -> str:
        """The path to give the kernel for reading."""
        if entry.parent is None and entry.source and entry.source.overridden:
            return self.mirror
        return entry.content or "/"

    def changes(self) -> Changes:
        """Counts the files in which the view differs from the real file system. Shared memory and
        the lock files of the Hugging Face cache are left out."""
        created = modified = removed = 0
        folders = [(self._root, True)]
        while folders:
            folder, is_real = folders.pop()
            source = folder.source
            if source and source.path == folder.path:
                names = set(source.overridden)
            else:
                shown = source.path if source else self.mirror + folder.path
                names = {*_names(shown), *(_names(folder.path) if is_real else ())}
                names |= source.overridden if source else set()
            for name in names:
                path = f"{folder.path}/{name}"
                if path in (self.scratch, _SHARED_MEMORY) or name == ".locks":
                    continue
                entry, real = self._child(folder, name), _status(path) if is_real else None
                was_folder = bool(real and stat.S_ISDIR(real.st_mode))
                if stat.S_ISDIR(entry.mode):
                    folders += [(self.mirrored(entry), was_folder)] * (entry.content != path)
                    removed += bool(real) and not was_folder
                elif was_folder:
                    removed += _count_files(path)
                    created += bool(entry.mode)
                elif entry.mode and real:
                    modified += _differs(entry, real)
                else:
                    created, removed = created + bool(entry.mode), removed + bool(real)
        return Changes(created, modified, removed)

    def files(self) -> Iterator[str]:
        """The files and links that the script has made or written, by their paths in the view."""
        for folder, _, names in os.walk(self.mirror):
            for path in (os.path.join(folder, name) for name in names):
                if os.lstat(path).st_mode != _STUB_MODE:
                    yield self.in_view(path)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _names(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) and not os.path.islink(folder) else []


def _count_files(folder: str) -> int:
    return sum(
        len(files) + sum(os.path.islink(f"{at}/{name}") for name in folders)
        for at, folders, files in os.walk(folder)
    )


def _differs(entry: Entry, real: os.stat_result) -> bool:
    """A copy keeps its original's time until it is written."""
    if stat.S_ISLNK(entry.mode) and stat.S_ISLNK(real.st_mode):
        return os.readlink(entry.content) != os.readlink(entry.path)
    own = os.lstat(entry.content)
    return (own.st_size, own.st_mtime_ns) != (real.st_size, real.st_mtime_ns)
