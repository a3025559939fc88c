"""Parsing CelebA's annotation lists."""

from pathlib import Path

import pytest

from i2i_zoo.data.public import celeba
from i2i_zoo.data.public.sources import Sources
from i2i_zoo.errors import UserError

OFFICIAL = (
    "3\n5_o_Clock_Shadow Eyeglasses Male Young \n"
    + "000001.jpg -1  1 -1  1\n000002.jpg  1 -1  1 -1\n000003.jpg -1 -1  1  1\n"
)
KAGGLE = (
    "image_id,5_o_Clock_Shadow,Eyeglasses,Male,Young\n"
    + "000001.jpg,-1,1,-1,1\n000002.jpg,1,-1,1,-1\n000003.jpg,-1,-1,1,1\n"
)
ROWS = [line.split(",") for line in KAGGLE.splitlines()]


def join_rows(rows, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows)


def parse_list(text, name="list_attr_celeba.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    with Sources([Path()], "celeba") as sources:
        return celeba.read_partition(sources) if "partition" in name else celeba.read_attribute(sources, "Male")


@pytest.mark.parametrize(
    "text",
    [
        OFFICIAL,
        KAGGLE,
        "\ufeff" + KAGGLE.replace("\n", "\r\n"),
        KAGGLE.replace("\n", "\r"),
        "sep=;\n" + join_rows(ROWS, ";"),
        join_rows(ROWS, "\t"),
        join_rows([[f'"{cell}"' for cell in row] for row in ROWS]),
        "Male and other attributes,,\n,,,\n" + KAGGLE.replace("\n", ",,\n,,\n"),
        KAGGLE.replace("1,", "1.0,").replace("-", "\N{MINUS SIGN}"),
        KAGGLE.replace(",-1", ",FALSE").replace(",1", ",TRUE"),
        KAGGLE.upper(),
        join_rows([ROWS[0], *ROWS[:0:-1]]),
        join_rows([row[::-1] for row in ROWS]),
        join_rows([[str(index or ""), *row] for index, row in enumerate(ROWS)]),
        join_rows([line.split() for line in OFFICIAL.splitlines()]),
        join_rows([[f'"{line}"'] for line in OFFICIAL.splitlines()]),
    ],
)
def test_every_format_gives_the_same_attribute(text):
    assert list(parse_list(text).items()) == [("000001", 0), ("000002", 1), ("000003", 1)]


@pytest.mark.parametrize(
    "text", ["000001.jpg 0\n000002.jpg 2\n", "image_id;partition\r\n000001.jpg;0.0\r\n000002.jpg;2"]
)
def test_the_partition_header_is_optional(text):
    assert parse_list(text, "list_eval_partition.txt") == {"000001": 0, "000002": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (KAGGLE.replace("Male", "Mail"), "no column named male"),
        (KAGGLE.replace("2.jpg,1,", "2.jpg,,"), "line 3: its 4 cells"),
        (OFFICIAL.replace("2.jpg  1", "2.jpg"), "line 4: its 4 cells"),
        (KAGGLE.replace("-1,1\n", "-1,1,note\n"), "line 2: its 6 cells"),
        (KAGGLE.replace("-1,1,1", "-1,10,1"), "line 4: Male is '10'"),
        (KAGGLE + "000001.jpg,1,1,1,1\n", "000001 was listed before"),
        ("", "lists no images"),
    ],
)
def test_a_list_that_could_be_misread_is_rejected(text, message):
    with pytest.raises(UserError, match=message):
        parse_list(text)


def test_utf_16_is_rejected_with_the_remedy():
    with pytest.raises(UserError, match="UTF-8"):
        parse_list(KAGGLE, encoding="utf-16")
