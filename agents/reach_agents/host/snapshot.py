"""The files of a folder that matter to its skills, and how an edit to one is noticed."""

import os
from contextlib import suppress
from pathlib import Path

MAX_DEPTH = 10  # also ends a loop of symbolic links
MANIFESTS = ("skill.yaml", "skill.yml", "config.json")
SHARING = "callable.json"
# Each file that matters, and what changes when it is saved.
Snapshot = dict[Path, tuple[int, ...]]


def snapshot(root: Path) -> Snapshot:
    """Leaves out data files, so that a handler which writes one does not reload itself."""
    found: Snapshot = {}
    for folder, folders, files in os.walk(root, followlinks=True):
        deep = folder.count(os.sep) - str(root).count(os.sep) >= MAX_DEPTH
        skipped = deep or "pyvenv.cfg" in files
        folders[:] = [] if skipped else [each for each in folders if _is_source_folder(each)]
        for name in files:
            is_code = name.lower().endswith(".py") and name[0] != "."
            if is_code or name.lower() in (*MANIFESTS, SHARING):
                path = Path(folder, name)
                found[path] = ()  # A dangling link still counts, and fails when it is read.
                with suppress(OSError):
                    about = path.stat()
                    found[path] = (about.st_mtime_ns, about.st_ctime_ns, about.st_size)
    return found


def _is_source_folder(name: str) -> bool:
    return not name.startswith(".") and name not in ("__pycache__", "node_modules")
