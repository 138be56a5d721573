"""Generates the Python stubs from protos/, or checks that the committed ones are current."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path("agentreach/v1")
COMMITTED = ROOT / "sdk/python" / PACKAGE


def generate() -> dict[str, str]:
    plugins = Path(sys.executable).parent
    protos = sorted(str(path) for path in (ROOT / "protos" / PACKAGE).glob("*.proto"))
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'protos'}"]
        for plugin in ("mypy", "mypy_grpc"):
            command.append(f"--plugin=protoc-gen-{plugin}={plugins / f'protoc-gen-{plugin}'}")
            command.append(f"--{plugin}_out=quiet:{out}")
        command += [f"--python_out={out}", f"--grpc_python_out={out}", *protos]
        subprocess.run(command, check=True)
        return read_stubs(Path(out) / PACKAGE)


def read_stubs(folder: Path) -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in folder.glob("*_pb2*")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    fresh, committed = generate(), read_stubs(COMMITTED)
    differing = sorted(name for name in fresh | committed if fresh.get(name) != committed.get(name))
    if check and differing:
        sys.exit(f"stubs differ from protos/; run `make protos`: {', '.join(differing)}")
    for name in differing:
        if name in fresh:
            (COMMITTED / name).write_text(fresh[name], "utf-8")
        else:
            (COMMITTED / name).unlink()


if __name__ == "__main__":
    main()
