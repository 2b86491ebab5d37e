"""Who used what: from a CSV file, or from Debian's package index."""

import csv
import datetime
import math
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from options import InputError, named_encoding


class Lists(NamedTuple):
    """Each user's distinct items: the oldest first if they are `timed`, and else sorted."""

    items: dict[str, list[str]]
    timed: bool


def _moment(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        moment = datetime.datetime.fromisoformat(text)
        seconds = moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
    if not math.isfinite(seconds):
        raise ValueError(text)
    return seconds


def _rows(path: Path, encoding: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, with the numbers of their lines."""
    line = 1
    try:
        with named_encoding(path, encoding), path.open(encoding=encoding, newline="") as file:
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
            for row in reader:
                if any(fields := [field.strip() for field in row]):
                    yield line, fields
                line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}.") from None


def read_csv(path: Path, columns: Sequence[str], encoding: str, delimiter: str) -> Lists:
    """`columns` are the header's names for the user, the item and the time, which may be absent."""
    rows = _rows(path, encoding, delimiter)
    line, header = next(rows, (1, []))
    header, wanted = ([name.casefold() for name in names] for names in (header, columns))
    if any(header.count(name) != 1 for name in wanted[:2]):
        raise InputError(
            f"{path}, line {line}: expected a header with one column each named {columns[0]!r} and "
            f"{columns[1]!r}, got {header}. Add one, or see --columns and --delimiter."
        )
    places = [header.index(name) for name in wanted if name in header]
    first_uses: dict[str, dict[str, tuple[float, int]]] = {}
    for line, row in rows:
        if [field.casefold() for field in row] == header:  # Files that were joined.
            continue
        where, fields = f"{path}, line {line}", [*row, *[""] * len(header)]
        user, item, *time = values = [fields[place] for place in places]
        if not all(values) or any(row[len(header) :]):
            raise InputError(f"{where}: expected a value for each of {header}, got {row}.")
        try:
            use = (_moment(*time), line) if time else (0, 0)
        except ValueError:
            raise InputError(
                f"{where}: the time must be a number or like 2026-01-31 09:30, got {time[0]!r}."
            ) from None
        uses = first_uses.setdefault(user, {})
        uses[item] = min(uses.get(item, use), use)
    ordered = {
        user: sorted(sorted(uses), key=uses.__getitem__)
        for user, uses in sorted(first_uses.items())
    }
    return Lists(ordered, len(places) > 2)


def debian_lists() -> Lists:
    """What each package depends on, where that is two packages or more."""
    advice = "Give a CSV file, or on Debian run `apt-get update`."
    try:
        index = subprocess.run(["apt-cache", "dumpavail"], capture_output=True, text=True).stdout
    except FileNotFoundError:
        raise InputError(f"There is no apt-cache. {advice}") from None
    lists = {}
    for entry in filter(str.strip, index.split("\n\n")):
        fields = dict(re.findall(r"^(Package|Depends): (.*)", entry, re.MULTILINE))
        needed = sorted(set(re.findall(r"(?:^|, )([^\s,:]+)", fields.get("Depends", ""))))
        if len(needed) > 1:
            lists[fields["Package"]] = needed
    if not lists:
        raise InputError(f"The package index is empty. {advice}")
    return Lists(dict(sorted(lists.items())), False)
