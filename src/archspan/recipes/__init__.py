"""The shipped settings files. The first line of each says what it is for."""

from pathlib import Path


def recipe_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
