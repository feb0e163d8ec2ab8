"""A copy of the code, ours and the plugins', so that a job which waits or is requeued runs what was submitted."""

import importlib.util
import shutil
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import xxhash

from archspan.errors import InputError

LARGEST = 2**28  # bytes


def freeze(plugins: Iterable[str], parent: Path) -> Path:
    """Returns a folder for PYTHONPATH. It is named by its contents, so an earlier submission's stays as it is."""
    files: dict[str, Path] = {}
    for package in dict.fromkeys(["archspan", *(plugin.partition(".")[0] for plugin in plugins)]):
        spec = importlib.util.find_spec(package)
        for root in map(Path, (spec and (spec.submodule_search_locations or [str(spec.origin)])) or ()):
            found = [root] if root.is_file() else sorted(path for path in root.rglob("*") if path.is_file())
            names = {path.relative_to(root.parent): path for path in found if not path.is_relative_to(parent.parent)}
            kept = (name for name in names if not any(part.startswith((".", "__pycache__")) for part in name.parts))
            files |= {str(name): names[name] for name in kept}
        if sum(path.stat().st_size for path in files.values()) > LARGEST:
            raise InputError(f"plugins: {package} has more than {LARGEST >> 20} MiB to copy. Move its data elsewhere.")
    contents = {name: path.read_bytes() for name, path in files.items()}
    own = metadata.distribution("archspan")
    contents[f"archspan-{own.version}.dist-info/METADATA"] = str(
        own.read_text("METADATA") or own.read_text("PKG-INFO")
    ).encode()
    folder = parent / xxhash.xxh3_64_hexdigest(b"\0".join(name.encode() + data for name, data in contents.items()))
    if not folder.exists():
        shutil.rmtree(draft := parent / ".partial", ignore_errors=True)
        for name, data in contents.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(data)
        draft.rename(folder)
    return folder
