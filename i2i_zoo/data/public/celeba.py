"""Parsing CelebA's annotation lists: the official files, Kaggle's CSV files, and either as saved by a spreadsheet."""

import re
from collections.abc import Iterable, Iterator, Mapping

from i2i_zoo.data.public.sources import SourceFile, Sources
from i2i_zoo.errors import UserError

# No name or value contains these characters, so all of them can be treated as delimiters.
_DELIMITERS = str.maketrans(dict.fromkeys(""",;|"'""", " ") | {"\N{MINUS SIGN}": "-"})
_FILE_NAME = re.compile(r"(?<!\S)(\d{6})\.(?:jpg|png)(?!\S)")
_ATTRIBUTE_VALUES = {"1": 1, "true": 1, "-1": 0, "0": 0, "false": 0}
_PARTITION_VALUES = {"0": 0, "1": 1, "2": 2}


def read_attribute(sources: Sources, name: str) -> dict[str, int]:
    """Return, by image id, 1 if the image has the attribute `name` and otherwise 0."""
    return read_column(_find_list_files(sources, "list_attr_celeba"), name, _ATTRIBUTE_VALUES)


def read_partition(sources: Sources) -> dict[str, int]:
    """Return the partition by image id: 0 for training, 1 for validation or 2 for testing."""
    return read_column(
        _find_list_files(sources, "list_eval_partition"), "partition", _PARTITION_VALUES, ["image_id", "partition"]
    )


def _find_list_files(sources: Sources, stem: str) -> list[SourceFile]:
    pattern = re.compile(rf"/{stem}[^/]*\.(txt|csv|tsv)$", re.IGNORECASE)
    if not (files := [file for name, file in sources.files if pattern.search(name)]):
        raise UserError(f"There is no {stem}.txt or {stem}.csv among the sources.")
    return files


def read_column(
    files: Iterable[SourceFile], column: str, values_by_cell: Mapping[str, int], header: list[str] = []
) -> dict[str, int]:
    """Return the values of one column by image id.

    Args:
        files: Copies of one list, which must agree.
        column: The column's name, in any case.
        values_by_cell: The value of each valid lowercase cell.
        header: The column names of a list that has no header row.
    """
    values: dict[str, int] = {}
    for file in files:
        for line_number, image_id, cell in _iterate_cells(file, column.lower(), header):
            value = values_by_cell.get(_normalize_cell(cell))
            if value is None:
                raise UserError(
                    f"'{file}', line {line_number}: {column} is '{cell}', not one of {', '.join(values_by_cell)}."
                )
            if values.setdefault(image_id, value) != value:
                raise UserError(
                    f"'{file}', line {line_number}: image {image_id} was listed before with a different {column}."
                )
    return dict(sorted(values.items()))


def _normalize_cell(cell: str) -> str:
    try:
        return f"{float(cell):g}"
    except ValueError:
        return cell


def _iterate_cells(file: SourceFile, column: str, header: list[str]) -> Iterator[tuple[int, str, str]]:
    text, has_rows = file.open().read().decode("utf-8-sig", errors="replace").lower().translate(_DELIMITERS), False
    for line_number, row in enumerate(text.splitlines(), 1):
        cells, name = row.split(), _FILE_NAME.search(row)
        if name is None:
            header = cells if column in cells else header
            continue
        if column not in header:
            raise UserError(f"'{file}' has no column named {column} above line {line_number}.")
        # Columns are matched from the right: a header may omit the file name column, as the official one does,
        # and an index column.
        named_cells = dict(zip(reversed(header), reversed(cells), strict=False))
        unnamed_cells = cells[: -len(header)]
        file_name = named_cells.get("image_id", unnamed_cells[-1] if unnamed_cells else None)
        if len(cells) < len(header) or file_name != name[0]:
            raise UserError(
                f"'{file}', line {line_number}: its {len(cells)} cells do not match the {len(header)} column names."
            )
        has_rows = True
        yield line_number, name[1], named_cells[column]
    if not has_rows:
        raise UserError(f"'{file}' lists no images such as 000001.jpg. It must be saved as text or CSV, in UTF-8.")
