"""Makes random file calls in each folder here, seeded by its name, and prints the results."""

import errno
import mmap
import os
import random
import shutil
import stat

NAMES = "abc"


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)


def read(path):
    with open(path) as file:
        return file.read()


def write_through_a_map(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[0] = ord("M")


def inside(path, name):
    start = os.getcwd()
    os.chdir(path)
    try:
        write(name, "a", "inside")
        return os.path.relpath(os.getcwd(), start), sorted(os.listdir()), sorted(os.listdir(".."))
    finally:
        os.chdir(start)


def rename(path, other):
    """If both paths are wrong, either may be reported."""
    try:
        os.rename(path, other)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return "no such path"
        raise


def describe(path):
    status = os.lstat(path)
    is_file = stat.S_ISREG(status.st_mode)
    return stat.S_IFMT(status.st_mode), is_file and (status.st_size, status.st_mode)


CALLS = [
    lambda path, other: write(path, "w", other),
    lambda path, other: write(path, "a", other),
    lambda path, other: write(path, "x", other),
    lambda path, other: write(path, "r+", "?"),
    lambda path, other: write_through_a_map(path),
    lambda path, other: read(path),
    lambda path, other: describe(path),
    lambda path, other: sorted(os.listdir(path)),
    lambda path, other: os.mkdir(path),
    lambda path, other: os.makedirs(path, exist_ok=True),
    lambda path, other: os.remove(path),
    lambda path, other: os.rmdir(path),
    lambda path, other: shutil.rmtree(path),
    lambda path, other: rename(path, other),
    lambda path, other: rename(other, path),
    lambda path, other: os.symlink(other[-1], path),
    lambda path, other: os.readlink(path),
    lambda path, other: os.truncate(path, 2),
    lambda path, other: os.path.isfile(path) and os.chmod(path, 0o640),
    lambda path, other: shutil.copy(path, other),
    lambda path, other: inside(path, other[-1]),
]


def random_path(choose):
    return "/".join(choose.choice(NAMES) for _ in range(choose.choice([1, 1, 2, 2, 3])))


top = os.getcwd()
for seed in sorted(os.listdir()):
    os.chdir(f"{top}/{seed}")
    choose = random.Random(seed)
    for _ in range(40):
        number, path, other = choose.randrange(len(CALLS)), random_path(choose), random_path(choose)
        try:
            result = CALLS[number](path, other)
        except (OSError, ValueError) as error:
            result = type(error).__name__, errno.errorcode.get(getattr(error, "errno", None))
        print(seed, number, path, other, result)
    everything = [f"{at}/{name}" for at, *names in os.walk(".") for name in names[0] + names[1]]
    for path in sorted(everything):
        print(seed, path, describe(path), os.path.isfile(path) and read(path))
