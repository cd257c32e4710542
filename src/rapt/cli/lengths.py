"""Lengths as people type or save them."""

import re
from decimal import Decimal
from itertools import islice

from rapt.cli.lengths_file import Saved, read_lengths_file
from rapt.problem.spec import MAX_ROWS

MULTIPLIERS = {"": 1, "k": 1 << 10, "m": 1 << 20}
MAX_REQUESTS = 1 << 20
_LONGEST_QUOTE = 40

_TIMES = re.compile(r"(?<=\d) ?[x*\N{MULTIPLICATION SIGN}] ?")
_SEPARATORS = re.compile(r"(?:[\s,;\[\]()]|(?<!\de)\+)+")
_TERM = re.compile(r"(?:(?P<count>\d{1,9})x)?(?P<number>\d+(?:\.\d+)?(?:e[+-]?\d\d?)?)(?P<suffix>[km]?)")
_THOUSANDS = re.compile(r"(?<![\w.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\w)")
# As spreadsheets write thousands: in a quoted cell, or with a space that nobody types between two numbers.
_GROUPED_NUMBER = re.compile(r'"\d{1,3}(?:[, ]\d{3})+"|\b\d{1,3}(?:[\u00a0\u2009\u202f]\d{3})+\b')
# Quotes around nothing, a separator that follows another or the start, or two tabs.
_EMPTY_CELL = re.compile(r"""(?<!\w)("\s*+"|'\s*+')(?!\w)|(^|[,;\[(])\s*+[,;]|(?<=\S) *+\t *+\t""")
_NUMBER = re.compile(r"\d[^\s,;+]*")


def parse_lengths(option: str, text: str) -> list[int]:
    """'128k, 3 x 1k 77' is [131072, 1024, 1024, 1024, 77], and '@name' stands for the lengths in that file."""
    lengths: list[int] = []
    lines, is_column = read_lengths_file(option, text[1:]) if text.startswith("@") else Saved([(option, text)], False)
    too_many = ValueError(f"{option} has more than {MAX_REQUESTS:,} lengths")
    # Parsing a file's worth takes many seconds, so first a rough count: a term such as '3 x 1k' has two numbers.
    numbers = (number for _, line in lines for number in _NUMBER.finditer(line))
    if len(lines) > MAX_REQUESTS or any(islice(numbers, 2 * MAX_REQUESTS, None)):
        raise too_many
    for where, line in lines:
        terms = _terms(where, line)
        if is_column and len(terms) > 1:
            raise ValueError(f"{where} has {_quoted(line)}; put one length on each line, or all on one line")
        for term in terms:
            count, length = _run_of(where, term)
            if len(lengths) + count > MAX_REQUESTS:
                raise too_many
            lengths += [length] * count
    if not lengths:
        raise ValueError(f"{option} has no lengths; write some such as 777, 128k or 127x1k")
    return lengths


def parse_length(option: str, text: str) -> int:
    length, *others = parse_lengths(option, text)
    if others:
        raise ValueError(f"{option} has {_quoted(text)}; it takes one length, such as 4095 or 4k")
    return length


def _refuse_empty_cell(where: str, text: str) -> None:
    """Separators after the last length are only padding."""
    if empty := _EMPTY_CELL.search(text.rstrip(",;]) \t\r\n")):
        earlier = [cell for cell in _SEPARATORS.split(text[: empty.start()]) if cell]
        place = f" after entry {len(earlier)}, {_quoted(earlier[-1])}" if earlier else " at its start"
        raise ValueError(f"{where} has an empty cell{place}; give its length or delete it")


def _terms(where: str, text: str) -> list[str]:
    _refuse_empty_cell(where, text)
    if one_number := _GROUPED_NUMBER.search(text):
        raise ValueError(f"{where} has {_quoted(one_number[0])}; write a length with nothing between its thousands")
    plain = " ".join(re.sub(r"(?<=\d)_(?=\d)|\N{BYTE ORDER MARK}", "", text.lower()).split())
    has_spaces = re.search(r"\w[,;]? \d", plain)
    for grouped in _THOUSANDS.findall(plain):
        # Alone, 100,200 is two lengths. But 16,384 is round, and beside a space a comma is unlikely to be a separator.
        if ",0" in grouped or int(grouped.replace(",", "")[-10:]) % 1024 == 0 or has_spaces:
            raise ValueError(
                f"{where} has {_quoted(grouped)}; write one length without commas, or several with a space after each"
            )
    compact = re.sub(r"(?<=\d) (?=[km]\b)", "", _TIMES.sub("x", plain))
    return [term for quoted in _SEPARATORS.split(compact) if (term := quoted.strip("\"'"))]


def _run_of(where: str, term: str) -> tuple[int, int]:
    """A term's count and length."""
    match = _TERM.fullmatch(term)
    if match is None:
        raise ValueError(f"{where} has {_quoted(term)}; write lengths such as 777, 128k or 127x1k, or @FILE")
    if re.fullmatch(r"0\d\d|\d{1,3}\.\d{3}", match["number"] + match["suffix"]):
        raise ValueError(f"{where} has {_quoted(term)}; write a length without a space or a dot between its thousands")
    length = Decimal(match["number"]) * MULTIPLIERS[match["suffix"]]
    if length > MAX_ROWS or length % 1:
        raise ValueError(f"{where} has {_quoted(term)}; a length must be a whole number up to {MAX_ROWS:,}")
    return int(match["count"] or 1), int(length)


def _quoted(text: str) -> str:
    return repr(text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}...")
