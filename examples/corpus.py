"""English text that comes with Python, split into a part to train on and a part to test on."""

import ast
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics


def python_documentation() -> str:
    """The language reference of `help()`, and the docstrings of the standard library's modules."""
    return "\n\n".join([*topics.values(), *_docstrings()])


def read(path: Path) -> str:
    """The text of a UTF-8 file. Every failure is an `OSError` that names the file."""
    try:
        return path.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise OSError(f"{path} is not UTF-8 text: {error}") from error


def split(text: str) -> tuple[str, str]:
    """Holds out one paragraph in twenty, and returns the rest and those.

    A paragraph's own words decide its side, so a repeat cannot land on the other one, and another
    version of Python gives the same split of the paragraphs that it shares with this one.
    """
    sides: tuple[list[str], list[str]] = [], []
    for paragraph in dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n")):
        if paragraph:
            sides[zlib.crc32(paragraph.encode()) % 20 == 0].append(paragraph)
    return "\n".join(sides[0]), "\n".join(sides[1])


def _docstrings() -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        scopes: list[ast.AST] = [ast.parse(path.read_bytes())]
        for scope in scopes:
            if isinstance(scope, ast.Module | ast.ClassDef | ast.FunctionDef):
                yield ast.get_docstring(scope) or ""
                scopes.extend(scope.body)
