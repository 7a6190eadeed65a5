"""A CSV file of image paths and labels, in the forms that spreadsheets save."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from typing import Literal, NamedTuple

from torchvision.datasets.folder import is_image_file

from ...errors import CacheError
from ...runtime.progress import say
from ..shared import counted, listed
from .image_list import ImageList

_SEPARATORS = ",;\t|"
_ACCENT_FORMS: tuple[Literal["NFC", "NFD"], ...] = "NFC", "NFD"
#: An image that exists must be named within so many rows.
_ROWS_SEARCHED = 100
_PATH = re.compile(r"(image|img|file)?[ _-]?(path|name|file|filename|id)?")
_LABEL = re.compile(r"(label|class|target|category)[ _-]?(s|es|id|idx|index|name)?")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
#: A number with a decimal comma, digit groups, a typeset minus, a percent sign or a currency.
_FORMATTED = re.compile(r"[('$€£\u2212+-]*\d[\d.,'\u2019\s]*[%$€£)-]?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_AS_NAMES = "To take each label for a class's name, as it is written, pass --arg classes=true."
_MISSING = re.compile(r"-|nan|null|n/a|#.+[!?]|#n/a", re.IGNORECASE)


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def image_table(
    file: str,
    /,
    root: str | None = None,
    image: str | None = None,
    label: str | None = None,
    classes: bool = False,
) -> ImageList:
    """Return the dataset. Paths start from `root`, or the file's folder. `image` and `label` name columns.

    With `classes`, every label is a class's name as it is written, even a number.
    """
    root = os.path.abspath(os.path.dirname(file) if root is None else root)
    header, rows = _header_and_rows(file, list(_rows(file, _separator(file, root))))
    names = [_folded(cell) for cell in header.cells] if header else [""] * len(rows[0].cells)
    paths = _image_column(file, names, rows[0], image)
    for row in rows:
        if len(row.cells) > len(names):
            raise CacheError(
                f"{file}, line {row.line} has {len(row.cells)} cells, and the first row has {len(names)}.",
                "Name every column, and put a value that contains the separator in double quotes.",
            )
        if not is_image_file(row.cell(paths)):
            raise CacheError(
                f"{file}, line {row.line}: {row.cell(paths)!r} is not the path of an image.",
                "Correct or remove that row.",
            )
    files = [_resolved(root, row.cells[paths]) for row in rows]
    if repeats := len(files) - len(set(files)):
        say(f"{file} repeats an image in {counted(repeats, 'row')}, and each row is a sample")
    labels = _label_column(file, names, rows, paths, label)
    if others := [name for column, name in enumerate(names) if name and column not in (paths, labels)]:
        say(f"all rows of {file} are used, and these columns are not: {listed(others)}")
    if labels is None:
        say(f"{file} has no labels, so a sample is the image alone")
        return ImageList(files)
    return _labelled(file, files, [(row.line, row.cell(labels)) for row in rows], classes)


def _rows(file: str, separator: str, strict: bool = True) -> Iterator[_Row]:
    """Yield the rows that are not empty, without the empty cells at their ends."""
    with open(file, encoding="utf-8-sig", newline="") as text:
        reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield _Row(reader.line_num, cells)
        except UnicodeDecodeError:
            raise CacheError(f'{file} is not UTF-8 text. Save it as "CSV UTF-8".') from None
        except csv.Error as error:
            raise CacheError(f"{file}, line {reader.line_num}: {error}. Check its double quotes.") from None


def _separator(file: str, root: str) -> str:
    """Return the one that makes a cell of an image's path. A title would mislead csv.Sniffer."""
    absent = []
    for separator in _SEPARATORS:
        for row in islice(_rows(file, separator, strict=False), _ROWS_SEARCHED):
            for cell in filter(is_image_file, row.cells):
                if os.path.isfile(_resolved(root, cell)):
                    return separator
                absent.append((row.line, len(cell), _resolved(root, cell)))
    if not absent:
        raise CacheError(
            f"{file} names no image, such as cats/1.jpg.",
            "Give each row a path with its extension, and separate cells by commas, semicolons or tabs.",
        )
    line, _, path = min(absent)
    raise CacheError(
        f"{file}, line {line}: there is no file {path}, and the rows after it name none that exists.",
        "Check their letter case, or give the folder that they start from with --arg root=FOLDER.",
    )


def _resolved(root: str, path: str) -> str:
    """An accent has two encodings, and macOS takes either for a file's name. Other systems do not."""
    forms = [path] if path.isascii() else [path, *(unicodedata.normalize(f, path) for f in _ACCENT_FORMS)]
    paths = [os.path.normpath(os.path.join(root, form.replace("\\", "/"))) for form in forms]
    return paths[0] if len(paths) == 1 else next(filter(os.path.exists, paths), paths[0])


def _folded(name: str) -> str:
    words = unicodedata.normalize("NFKC", name).casefold().split()
    return " ".join("".join(filter(str.isprintable, word)) for word in words)


def _header_and_rows(file: str, rows: list[_Row]) -> tuple[_Row | None, list[_Row]]:
    """Find the header among the rows above the first image. What is above the header is a title."""
    first = next(number for number, row in enumerate(rows) if any(map(is_image_file, row.cells)))
    above = rows[:first]
    known = [row for row in above if len(row.cells) > 1 and any(map(_is_column_name, row.cells))]
    wide = [row for row in above if len(row.cells) >= len(rows[first].cells)]
    header = next(reversed(known or wide), None)
    start = first if header is None else rows.index(header) + 1
    if titles := [str(row.line) for row in rows[:start] if row is not header]:
        say(f"these lines of {file} are taken for a title: {listed(titles)}")
    return header, rows[start:]


def _is_column_name(cell: str) -> bool:
    return bool(cell and (_PATH.fullmatch(_folded(cell)) or _LABEL.fullmatch(_folded(cell))))


def _image_column(file: str, names: list[str], first: _Row, wanted: str | None) -> int:
    if wanted is not None:
        return _named(file, names, wanted)
    columns = [column for column, cell in enumerate(first.cells) if is_image_file(cell)]
    if len(columns) > 1:
        raise _undecided(file, names, "image")
    if not columns:
        raise CacheError(f"{file}, line {first.line} has no path of an image. Correct or remove that row.")
    return columns[0]


def _label_column(
    file: str, names: list[str], rows: list[_Row], paths: int, wanted: str | None
) -> int | None:
    if wanted is not None:
        return _named(file, names, wanted)
    others = [column for column in range(len(names)) if column != paths]
    # Under a header, a column with no name is empty, or has the row numbers that pandas writes.
    others = [n for n in others if names[n] or (not any(names) and any(row.cell(n) for row in rows))]
    columns = [column for column in others if _LABEL.fullmatch(names[column])] or others
    if len(columns) > 1:
        raise _undecided(file, names, "label")
    if columns and names[columns[0]] and not _LABEL.fullmatch(names[columns[0]]):
        say(f"the labels are the column {names[columns[0]]!r}")
    return columns[0] if columns else None


def _named(file: str, names: list[str], wanted: str) -> int:
    if (count := names.count(_folded(wanted))) != 1:
        raise CacheError(f"{file} has {count} columns named {wanted!r}. Its header has: {', '.join(names)}.")
    return names.index(_folded(wanted))


def _undecided(file: str, names: list[str], what: str) -> CacheError:
    fix = f"Its header has: {', '.join(names)}. Name one" if any(names) else "Add a header, and name one"
    return CacheError(f"Several columns of {file} could be the {what}.", f"{fix} with --arg {what}=COLUMN.")


def _labelled(file: str, files: list[str], cells: list[tuple[int, str]], as_names: bool) -> ImageList:
    """Keep numbers as they are, and number names in sorted order, as ImageFolder does."""
    labels = [unicodedata.normalize("NFC", text) for _, text in cells]
    #: The first line of each label.
    lines: dict[str, int] = {}
    for (line, _), label in zip(cells, labels, strict=True):
        lines.setdefault(label, line)
    for label, line in lines.items():
        if not label or (_MISSING.fullmatch(label) and not as_names):
            problem = f"{file}, line {line} has no label" + (f", but {label!r}" if label else "")
            raise CacheError(f"{problem}. Fill it in, or remove the row.", *[_AS_NAMES] * bool(label))
    if not as_names and any(_NUMBER.fullmatch(label) or _FORMATTED.fullmatch(label) for label in lines):
        _check_numbers(file, lines)
        are_whole = all(float(label).is_integer() for label in lines)
        return ImageList(files, [int(Decimal(label)) if are_whole else float(label) for label in labels])
    if not as_names:
        _check_spellings(file, lines)
    places = {name: number for number, name in enumerate(sorted(lines))}
    return ImageList(files, [places[label] for label in labels], list(places))


def _check_numbers(file: str, lines: dict[str, int]) -> None:
    if odd := next((label for label in lines if not _NUMBER.fullmatch(label)), None):
        raise CacheError(
            f"The labels in {file} look like numbers, but {odd!r} on line {lines[odd]} is no plain one.",
            "Write numbers as in -1234.5.",
            _AS_NAMES,
        )
    dotted = [label for label in lines if "." in label]
    if 0 < len(dotted) < len(lines) and all(map(_THOUSANDS.fullmatch, dotted)):
        raise CacheError(
            f"{file}, line {lines[dotted[0]]}: the point in {dotted[0]!r} could separate thousands.",
            f"Write {dotted[0].replace('.', '')} or {dotted[0]}0.",
        )


def _check_spellings(file: str, lines: dict[str, int]) -> None:
    spellings: dict[str, str] = {}
    for name, line in lines.items():
        if (other := spellings.setdefault(_folded(name).rstrip("."), name)) != name:
            raise CacheError(
                f"{file} has the labels {other!r} (line {lines[other]}) and {name!r} (line {line}), which "
                "look like one class. Spell them alike.",
                _AS_NAMES,
            )
