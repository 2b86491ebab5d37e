"""Who used what: from a CSV file, or from Debian's package index."""

import contextlib
import csv
import decimal
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from debian import read_packages
from options import InputError, named_encoding

DELIMITERS, MOST_TITLE_LINES = ",;\t|", 50


class Lists(NamedTuple):
    """Each user's distinct items. If `timed`, the oldest comes first. Otherwise they are sorted."""

    items: dict[str, list[str]]
    timed: bool


def _moment(text: str, time_format: str | None) -> decimal.Decimal:
    """Parses a time as an exact number. A float could not tell nearby nanoseconds apart."""
    if not time_format and re.fullmatch(r"[-+]?\d*\.?\d+([eE][-+]?\d{1,3})?", text):
        return decimal.Decimal(text)
    date = re.search(r"(?<![\d:./-])(\d\d?)([./-])(\d\d?)\2(\d+)", text)
    if not time_format and date and (len(date[4]) < 4 or max(int(date[1]), int(date[3])) <= 12):
        raise ValueError(f"the date {text!r} could be read either way round")
    with contextlib.suppress(ValueError, OverflowError):
        if time_format or re.search(r"\d{4}", text):  # Without a year, pandas would invent one.
            moment = pd.to_datetime(text, format=time_format) if time_format else pd.Timestamp(text)
            if moment is not pd.NaT:
                return decimal.Decimal(moment.value).scaleb(-9)
    raise ValueError(f"the time must be a number or like 2026-01-31 09:30, got {text!r}")


def _header(
    path: Path, lines: Iterator[str], needed: Sequence[str], delimiter: str | None
) -> tuple[int, list[str], str]:
    """Reads up to the header. Returns the number of its line, its names and its delimiter."""
    seen = []
    for number, line in enumerate(itertools.islice(lines, MOST_TITLE_LINES), 1):
        with contextlib.suppress(csv.Error):  # A title line above the header has no delimiter.
            found = delimiter or csv.Sniffer().sniff(line, DELIMITERS).delimiter
            names = next(csv.reader([line], delimiter=found, skipinitialspace=True))
            seen.append(names := [name.strip().casefold() for name in names])
            if all(names.count(name.casefold()) == 1 for name in needed):
                return number, names, found
    nearest = max(seen, key=lambda names: sum(x.casefold() in names for x in needed), default=[])
    raise InputError(
        f"{path}: expected a header with one column each named {' and '.join(map(repr, needed))}, "
        f"got {nearest}. Add one, or see --columns and --delimiter."
    )


def _rows(
    path: Path, encoding: str, needed: Sequence[str], delimiter: str | None
) -> Iterator[tuple[int, list[str]]]:
    """Yields the header and then the rows that are not blank, with the numbers of their lines."""
    with named_encoding(path, encoding), path.open(encoding=encoding, newline="") as file:
        first, header, delimiter = _header(path, file, needed, delimiter)
        yield first, header
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        line = first + 1
        try:
            for row in reader:
                if any(fields := [field.strip() for field in row]):
                    yield line, fields
                line = first + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{path}, line {line}: {error}.") from None


def read_csv(
    path: Path,
    columns: Sequence[str] | None,
    encoding: str,
    delimiter: str | None = None,
    time_format: str | None = None,
) -> Lists:
    """Reads a file. `columns` names the user's, the item's and optionally the time's column.

    If `columns` is None, the names are "user", "item" and, if the file has such a column, "time".
    """
    rows = _rows(path, encoding, columns or ["user", "item"], delimiter)
    _, header = next(rows)
    wanted = [name.casefold() for name in columns or ["user", "item", "time"]]
    places = [header.index(name) for name in wanted if name in header]
    first_uses: dict[str, dict[str, tuple[decimal.Decimal | int, int]]] = {}
    for line, row in rows:
        # A repeated header, from files that were concatenated.
        if [field.casefold() for field in row] == header:
            continue
        where, fields = f"{path}, line {line}", [*row, *[""] * len(header)]
        user, item, *time = values = [fields[place] for place in places]
        if not all(values) or any(row[len(header) :]):
            raise InputError(f"{where}: expected a value for each of {header}, got {row}.")
        try:
            use = (_moment(time[0], time_format), line) if time else (0, 0)
        except ValueError as error:
            raise InputError(f"{where}: {error}. Give its form with --time-format.") from None
        uses = first_uses.setdefault(user, {})
        uses[item] = min(uses.get(item, use), use)
    ordered = {
        user: sorted(sorted(uses), key=uses.__getitem__)
        for user, uses in sorted(first_uses.items())
    }
    return Lists(ordered, len(places) > 2)


def debian_lists() -> Lists:
    """Returns the dependencies of each package that has at least two."""
    packages = read_packages("Give a CSV file, or on Debian run `apt-get update`.")
    return Lists({p.name: p.dependencies for p in packages if len(p.dependencies) > 1}, False)
