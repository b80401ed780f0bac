"""Writes what memprof says of some files, so that two versions can be compared with `diff -r`.

    python -m benchmarks.behaviour FOLDER FILE...

FOLDER/numbers has the labels, findings, leaks and suggestions without their wording, and
FOLDER/words has the reasons, messages and notes.
"""

import sys
import warnings
from pathlib import Path

import memprof

WORDS = ["reason", "message", "fix", "code", "cost"]
CHANGES = [
    {"checkpoint": "*.*", "batch_scale": 2},
    {"accumulate": 2, "optimizer": "adafactor"},
    {"shard": 4, "fused_optimizer": True},
]


def _peak_of(profile, change):
    return profile.what_if(**change).peak().by("category").reset_index()


def describe(profile):
    """Gives the text of the numbers, and that of the words."""
    questions = {
        "allocations": lambda: profile.allocations.drop(columns="key"),
        "parameters": lambda: profile.parameters,
        "findings": profile.findings,
        "leaks": profile.leaks,
        "suggestions": profile.suggest,
        "plan": lambda: profile.suggest(profile.peak().bytes * 3 // 4),
        **{str(each): lambda change=each: _peak_of(profile, change) for each in CHANGES},
    }
    numbers, words = [], [repr(profile), *profile.notes]
    for name, ask in questions.items():
        try:
            table = ask()
        except memprof.MemprofError as error:
            numbers.append(f"# {name}: refused")
            words.append(f"# {name}: {error}")
            continue
        numbers += f"# {name}", table.drop(columns=WORDS, errors="ignore").to_csv()
        words += f"# {name}", table.filter(WORDS).astype(str).drop_duplicates().to_csv(index=False)
    return "\n".join(numbers), "\n".join(words)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder, *paths = map(Path, sys.argv[1:])
    for path in paths:
        try:
            texts = describe(memprof.load(path))
        except memprof.MemprofError as error:
            texts = "refused", str(error)
        for kind, text in zip(("numbers", "words"), texts, strict=True):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            (folder / kind / f"{path.parent.name}-{path.name}.txt").write_text(text)
