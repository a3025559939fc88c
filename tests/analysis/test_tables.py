import csv
import io
import re
import shutil
import string
import subprocess
from pathlib import Path

import numpy as np
import pytest

from i2i_zoo.analysis.tables import Statistic, Table, escape_latex


def create_random_texts(count):
    random = np.random.default_rng(0)
    return ["".join(random.choice([*string.punctuation, *"ab1 \t\r\n"], 6)) for _ in range(count)]


def test_no_csv_text_starts_a_formula_and_negative_numbers_stay_numbers():
    texts = ["=1+1", " @SUM(A1)", "\t-2+3", "\uff1d1", 'a";=1', "plain", *create_random_texts(300)]
    rows = [{"=name": text, "kid": Statistic(-0.25, None)} for text in texts]
    output = Table(["=name", "kid"], rows, {}).format_csv()
    header, *lines = csv.reader(io.StringIO(output), quoting=csv.QUOTE_NONNUMERIC)
    assert header == ["'=name", "kid", "kid std"]
    assert [line[0] for line in lines[:6]] == ["'=1+1", "' @SUM(A1)", "' -2+3", "'\uff1d1", 'a";=1', "plain"]
    for text, (cell, kid, _) in zip(texts, lines, strict=True):
        assert not cell.lstrip().startswith(tuple("=+-@")) and cell.endswith(re.sub(r"\s", " ", text)) and kid == -0.25


def test_escaped_latex_has_no_active_character():
    assert escape_latex(r"[a]_\input{x} 5% --") == r"{[}a{]}\_\textbackslash{}input\{x\} 5\% -{}-"
    for text in create_random_texts(300):
        remainder = re.sub(r"\\[#$%&_{}]|\\text[a-z]+\{(\\char34)?\}|\{[][*]?\}", "", escape_latex(text))
        assert not set(remainder) & set("\\#$%&_{}~^[*\r\n")


def test_a_column_has_one_number_of_decimals():
    cells = [Statistic(0.012345678, 0.0011), Statistic(0.5, None), Statistic(float("nan"), None), None]
    lines = Table(["kid"], [dict(kid=cell) for cell in cells], {}).format_markdown().splitlines()[2:]
    assert [line.strip("| ") for line in lines] == ["0.01235 ± 0.00110", "0.50000", "nan", "-"]


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_the_latex_table_compiles_to_its_text():
    texts = ["first", "[1cm]x", "*a&b#c", r"\input{missing}", "50%<$x$>|", "a--b", string.punctuation]
    table = Table(["run", "fid"], [dict(run=text, fid=Statistic(1.0, 0.5)) for text in texts], dict(data="a\n\\b"))
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("paper.tex").write_text(f"{preamble}\n{table.format_latex()}\n\\end{{document}}")
    subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"], check=True, stdin=subprocess.DEVNULL
    )
    typeset = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], text=True).replace(" ", "")
    assert all(f"{text}1.000±0.500" in typeset for text in texts[:-1])
