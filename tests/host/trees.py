"""Writes folders of skills."""

import json
from textwrap import dedent


def write(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = dedent(content) if isinstance(content, str) else json.dumps(content)
        path.write_bytes(text.encode())


def shared(*callers):
    return {"enabled": True, "allowed_callers": callers}


def tool(folder, body=None, sharing=None, required=(), **fields):
    """By default it answers with its own folder."""
    parameters = {"type": "object", "required": required}
    function = {"name": folder.rpartition("/")[2], "parameters": parameters}
    files = {
        f"{folder}/config.json": {"type": "function", "function": function, **fields},
        f"{folder}/handler.py": body or f"def execute(args, context): return {folder!r}",
    }
    return files if sharing is None else files | {f"{folder}/callable.json": sharing}
