"""Writing a table of results as Markdown, CSV and LaTeX. In each format, a cell's text is never interpreted."""

import csv
import io
import math
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from i2i_zoo.data.provenance import decode_provenance, encode_provenance
from i2i_zoo.evaluation.reports import format_markdown_table
from i2i_zoo.utils.files import open_atomic
from i2i_zoo.utils.overwriting import check_replaceable, compute_digest

Row = dict[str, Any]
FILE_NAMES = "table.md", "table.csv", "table.tex"
_SIGNIFICANT_DIGITS, _MAX_DECIMALS = 4, 8
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    # A row that starts with [ or * would be an argument of the previous row's \\.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",
    }
)
# A spreadsheet evaluates a cell that starts with one of these, or with its fullwidth form.
_FORMULA_START = re.compile(r"\s*[-=+@\uff0d\uff1d\uff0b\uff20]")


class Statistic(NamedTuple):
    """The mean of a score over seeds, and its sample standard deviation; None for a single value."""

    mean: float
    std: float | None


@dataclass(frozen=True)
class Table:
    """A table whose cells are text, numbers, a `Statistic`, a `timedelta` or None.

    Attributes:
        columns: The keys of `rows` to show, in order.
        rows: The cells of each row, by column.
        constants: Values that all rows share. They are a note under the table, and further columns in CSV.
    """

    columns: list[str]
    rows: list[Row]
    constants: Row

    def format_markdown(self) -> str:
        """Return the table, and a line with its constants."""
        text = format_markdown_table([dict(zip(self.columns, cells, strict=True)) for cells in self._format_rows()])
        return f"{text}\n\n{format_markdown_table([self.constants])}" if self.constants else text

    def format_latex(self) -> str:
        """Return a `tabular` environment, which needs the package booktabs. The constants are a comment."""
        alignment = "".join("r" if self._list_cells(name, Statistic | timedelta) else "l" for name in self.columns)
        header, *lines = (
            " & ".join(map(escape_latex, cells)) + r" \\" for cells in [self.columns, *self._format_rows()]
        )
        comments = [r"% Needs \usepackage{booktabs}."]
        comments += [f"% {name}: {escape_latex(str(value))}" for name, value in self.constants.items()]
        body = [r"\toprule", header, r"\midrule", *lines, r"\bottomrule"]
        return "\n".join([*comments, rf"\begin{{tabular}}{{{alignment}}}", *body, r"\end{tabular}"])

    def format_csv(self) -> str:
        """Return the table with unrounded numbers, a column `NAME std` for each score, and durations in seconds."""
        columns: dict[str, list[Any]] = {}
        for name in [*self.columns, *self.constants]:
            cells = [row.get(name) for row in self.rows]
            if self._list_cells(name, Statistic):
                columns[name] = [cell and cell.mean for cell in cells]
                columns[f"{name} std"] = [cell and cell.std for cell in cells]
            elif self._list_cells(name, timedelta):
                columns[f"{name} (s)"] = [None if cell is None else cell.total_seconds() for cell in cells]
            else:
                columns[name] = cells
        writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_STRINGS)
        writer.writerows(map(_escape_formula, line) for line in [list(columns), *zip(*columns.values(), strict=True)])
        return text.getvalue()

    def _list_cells(self, name: str, cell_type: Any) -> list[Any]:
        return [row[name] for row in self.rows if isinstance(row.get(name), cell_type)]

    def _format_rows(self) -> Iterator[list[str]]:
        decimals = [_count_decimals(self._list_cells(name, Statistic)) for name in self.columns]
        for row in self.rows:
            yield [_format_cell(row.get(name), count) for name, count in zip(self.columns, decimals, strict=True)]


def _count_decimals(cells: list[Statistic]) -> int:
    """Return the number of decimals of a column, which gives its median cell four significant digits."""
    magnitudes = [abs(cell.mean) for cell in cells if math.isfinite(cell.mean) and cell.mean]
    exponent = math.floor(math.log10(statistics.median_low(magnitudes or [1])))
    return min(max(_SIGNIFICANT_DIGITS - 1 - exponent, 0), _MAX_DECIMALS)


def _format_cell(cell: Any, decimal_count: int) -> str:
    if isinstance(cell, Statistic):
        return " ± ".join(f"{value:.{decimal_count}f}" for value in cell if value is not None)
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return "-" if cell is None else str(cell)


def _replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def escape_latex(text: str) -> str:
    """Return LaTeX source that typesets `text`, on one line. Letters outside ASCII stay as they are."""
    escaped = _replace_unprintable(text).translate(_LATEX_ESCAPES).replace("±", r"$\pm$")
    # TeX joins -- and ,, into one glyph.
    return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)


def _escape_formula(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    text = _replace_unprintable(cell)
    return f"'{text}" if _FORMULA_START.match(text) else text


def check_table_files(directory: Path, input_digest: str, overwrite: bool) -> None:
    """Raise `UserError` if `write_table_files` would replace a file that is not a result of `input_digest`."""
    markdown, spreadsheet, latex = (directory / name for name in FILE_NAMES)
    check_replaceable(markdown, input_digest, read_comment_digest, overwrite)
    check_replaceable(spreadsheet, input_digest, partial(_read_csv_digest, markdown), overwrite)
    check_replaceable(latex, input_digest, read_comment_digest, overwrite)


def write_table_files(table: Table, directory: Path, input_digest: str) -> None:
    """Write `table` in each format to `directory`. CSV has no comments, so table.md stores that file's checksum."""
    spreadsheet, provenance = table.format_csv(), encode_provenance(input_digest)
    checksum = compute_digest(names=[spreadsheet.encode()])
    markdown = f"{table.format_markdown()}\n\n<!-- table.csv:{checksum} -->\n<!-- {provenance} -->\n"
    for name, text in zip(
        FILE_NAMES, [markdown, spreadsheet, f"{table.format_latex()}\n% {provenance}\n"], strict=True
    ):
        with open_atomic(directory / name) as file:
            file.write(text.encode())


def read_comment_digest(path: Path) -> str | None:
    """Return the input digest in the Markdown or LaTeX comment that ends the file `path`, or None."""
    match = re.search(rb"(?:<!--|%) (\S+)(?: -->)?\s*\Z", path.read_bytes())
    return decode_provenance(match and match[1])


def _read_csv_digest(markdown_path: Path, path: Path) -> str | None:
    marker = f"table.csv:{compute_digest(names=[path.read_bytes()])}".encode()
    is_listed = markdown_path.is_file() and marker in markdown_path.read_bytes()
    return read_comment_digest(markdown_path) if is_listed else None
