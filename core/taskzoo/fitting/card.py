"""Model cards."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any


def write_card(folder: Path, title: str, metadata: Mapping[str, Any], sections: Mapping[str, str]) -> None:
    """Write README.md. `metadata` is the head that the Hub reads, and `sections` maps a heading to Markdown."""
    # JSON values are YAML too.
    head = "".join(f"{key}: {json.dumps(value)}\n" for key, value in metadata.items() if value is not None)
    body = "".join(f"\n## {heading}\n\n{text.strip()}\n" for heading, text in sections.items())
    write_text(folder / "README.md", f"---\n{head}---\n\n# {title}\n{body}")


def write_text(path: Path, text: str) -> None:
    """For the record of a run, which a file name that is not UTF-8 must not cost its result."""
    path.write_text(text, "utf-8", "replace")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(" ".join(str(cell).split()).replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(header), "|" + "---|" * len(header), *map(line, rows)])
