"""Telling a table's rows from its header, the titles above that, and its footer."""

import re
import statistics

from qatkit.jobs.reading import columns

_MOST_TITLE_ROWS, _MOST_UNKNOWN_TITLE_ROWS = 20, 3
_MOSTLY = 0.8
_NAME = re.compile(r"[^\W\d][\w-]*( [\w-]+)?")
_TOTAL = re.compile(
    r"((grand |sub)?totals?|sum|summe|gesamt|totaa?le?|count|average|合计|合計|итого)( \w+)?\W*(\d[\d,.]*( \w+)?)?"
    r"|\(?\d[\d,.]* (rows?|records?|items?)\b.*",
    re.IGNORECASE,
)
_NOTE = re.compile(r"(sources?|notes?):|(exported|generated|printed|created) (on|by|at|from)\b|[#*©`]", re.IGNORECASE)


def split(rows: list[list[str]], wanted: columns.ColumnNames) -> tuple[list[str], int]:
    """Return the header, which is blank if there is none, and where the rows below it start."""
    index = find(rows, wanted)
    if index is None:
        filled = statistics.mode(sum(map(bool, row)) for row in rows)
        index = next(i for i, row in enumerate(rows) if sum(map(bool, row)) >= min(filled, 2))
        if not _is_lone_name(rows) if filled == 1 else is_data(rows[index], rows):
            return [""] * statistics.mode(map(len, rows)), index
    return rows[index], index + 1


def _is_lone_name(rows: list[list[str]]) -> bool:
    """Whether a single column starts with a word or two, above longer texts."""
    first, *below = (bool(_NAME.fullmatch(row[0])) and len(row[0]) <= 30 for row in rows)
    return first and below.count(False) >= max(2, _MOSTLY * len(below))


def is_footer(row: list[str], fields: int) -> bool:
    """Whether a row would be a sum or a note, if it came last in a table whose rows have so many fields."""
    first, *others = filter(None, row)
    if _TOTAL.fullmatch(first):
        return not any(c.isalpha() for cell in others for c in cell)
    return fields > 1 and not others and bool(_NOTE.match(first))


def known_names(row: list[str], wanted: columns.ColumnNames) -> int:
    """Return for how many of the text and the label a row has a name, as a header would: 0, 1 or 2."""
    texts = [names[0] for names in wanted.text_names()]
    return sum(columns.first_of(row, names) is not None for names in (texts, wanted.label_names()))


def find(rows: list[list[str]], wanted: columns.ColumnNames) -> int | None:
    """Return the header's index, if there is one.

    Known names for both the text and the label settle it. Then the form counts, and last a single known name, which a
    title or a sample may hold too.
    """
    if not rows:
        return None
    filled = [sum(map(bool, row)) for row in rows]

    def likeness(index: int) -> tuple[int, bool, bool]:
        known = known_names(rows[index], wanted)
        return known, filled[index] > 1, bool(known) and not is_data(rows[index], rows)

    index = max(range(min(len(rows), _MOST_TITLE_ROWS)), key=likeness)
    known, has_columns, is_only_names = likeness(index)
    if known < 2 and (by_form := _last_above_data(rows)) is not None:
        return max(by_form, index) if is_only_names else by_form
    if not known or not index:
        return index if known else None
    if not has_columns:  # It is below a title, or else a text that happens to be such a word.
        return index if index <= _MOST_UNKNOWN_TITLE_ROWS and statistics.mode(filled) == 1 else None
    return index if known == 2 or is_only_names else None


def _last_above_data(rows: list[list[str]]) -> int | None:
    """Find a header by its form: a few short names, above rows that all have a number or a label."""
    if rows and [cell for cell in rows[0] if cell] == [str(i) for i in range(sum(map(bool, rows[0])))] != ["0"]:
        return 0  # Columns without names, as pandas writes them.
    for index in reversed(range(min(len(rows) - 1, _MOST_UNKNOWN_TITLE_ROWS + 1))):
        row, below = rows[index], rows[index + 1 :]
        if sum(map(bool, row)) > 1 and all(len(cell) <= 30 and cell.count(" ") < 3 for cell in row):
            alike = sum(len(other) == len(row) and is_data(other, below) for other in below)
            if alike >= _MOSTLY * len(below) and not is_data(row, rows):
                return index
    return None


def is_data(row: list[str], rows: list[list[str]]) -> bool:
    """Whether a row is like the others: its label comes again, or it has a number."""
    others = [other for other in rows if other is not row and other != row]
    again = any(cell and [cell] == other[i : i + 1] for i, cell in enumerate(row) for other in others)
    return again or any(re.fullmatch(r"-?\d+([.,]\d+)?", cell) for cell in row)
