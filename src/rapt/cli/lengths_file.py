"""Finds the lines of a saved file that hold lengths."""

import os
import re
from typing import NamedTuple

# A million lengths as NumPy saves them, at 25 bytes each, fit.
LARGEST_FILE_BYTES = 32 << 20
MOST_LINES = 2 << 20

# Neither may swallow a missing value, such as a spreadsheet's #N/A.
_COMMENT = re.compile(r"#(\s.*|$)")
_COLUMN_NAME = re.compile(r"[\"']?(?!(nan|inf|n/?a|null|none)\b)([^\W\d][^\d,;\t]*|[^\W\d]{2}\w*[\"']?)", re.IGNORECASE)
_JSON_LIST = re.compile(r"\s*\[\s*[1-9]\d*(?:\s*,\s*(?:0|[1-9]\d*))*+\s*\]\s*")
_PADDING = ",; \t"  # a spreadsheet fills each row out to its widest


class Saved(NamedTuple):
    lines: list[tuple[str, str]]  # each after the words that say where it is
    is_column: bool  # then each line must hold one length


def read_lengths_file(option: str, name: str) -> Saved:
    """Leaves out comments, a column's name, and empty lines that stand for no cell."""
    text = _read(option, name)
    if _JSON_LIST.fullmatch(text):
        return Saved([(f"{option}: {name}", text.replace(",", ", "))], False)  # no comma here separates thousands
    if max(text.count("\n"), text.count("\r")) > MOST_LINES:
        raise ValueError(f"{option} names the file {name!r}, which has more than {MOST_LINES:,} lines")
    rows = text.splitlines()
    cells = [_COMMENT.sub("", row).strip() for row in rows]
    filled = [index for index, cell in enumerate(cells) if cell.strip(_PADDING)]
    has_name = bool(filled and _COLUMN_NAME.fullmatch(cells[filled[0]].strip(_PADDING)))
    data = filled[has_name:]
    # A table's other columns would be taken for lengths.
    if sum(cells[index].count("[") for index in data) > 1:
        raise ValueError(f"{option} names the file {name!r}, which holds several lists; it must hold one")
    if data and cells[data[0]].startswith("["):
        return Saved([(f"{option}: {name}", " ".join(cells[data[0] :]))], False)
    if len(filled) < 2:
        return Saved([(f"{option}: line {index + 1} of {name}", cells[index]) for index in data], False)
    # A spreadsheet saves a column's empty cell as an empty line. One that sets off a comment was typed.
    for index in range(filled[0], filled[-1]):
        if not rows[index].strip().strip(_PADDING) and not _COMMENT.match(rows[index + 1].strip()):
            raise ValueError(
                f"{option}: line {index + 1} of {name} is an empty cell; give its length or delete the line"
            )
    return Saved([(f"{option}: line {index + 1} of {name}", cells[index].strip(_PADDING)) for index in data], True)


def _read(option: str, name: str) -> str:
    subject = f"{option} names the file {name!r}, which"
    try:
        with open(os.path.expanduser(name), "rb") as file:
            saved = file.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{subject} cannot be read: {error.strerror}") from error
    if len(saved) > LARGEST_FILE_BYTES:
        raise ValueError(f"{subject} is over {LARGEST_FILE_BYTES >> 20} MiB; 127x1k is a short way to repeat a length")
    try:
        return saved.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{subject} is not text in UTF-8; save it in that encoding") from error
