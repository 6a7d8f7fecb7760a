"""What maketables' LaTeX lacks: labels that stay text, and room for a table that is wide or long."""

import math
import re
import unicodedata
from collections.abc import Sequence
from functools import cache

import pandas as pd

from jaxmix.errors import ModelError, import_extra

_CHARACTERS_IN_A_LINE, _ROWS_ON_A_PAGE = 66, 45
_CHARACTERS_IN_A_WIDE_LINE = 80  # With the narrow margins of `document`, for as many rows.
_SIZES = {_CHARACTERS_IN_A_LINE: r"\small", 100: r"\footnotesize", 125: r"\scriptsize", math.inf: r"\tiny"}
_PLAIN = {"|": r"\textbar{}", '"': r"\texttt{\char34}", "<": r"\textless{}", ">": r"\textgreater{}"}
_ALIKE = {"≦": "≤", "≧": "≥", "✓": "√", "✔": "√", "✗": "×", "✘": "×", "★": "⋆", "●": "•"}
_FORMS = {"<super>": r"\textsuperscript{%s}", "<sub>": r"\textsubscript{%s}", "<circle>": "(%s)"}
_NEGATIVE = re.compile(r"(?:^|(?<=\[)|(?<=, ))-\d[\d.]*(?=$|[\],*e])")


def style(columns: int) -> dict[str, str | None]:
    """The options of maketables: a plain tabular, in which a section's title runs across all the `columns`."""
    section = rf"\multicolumn{{{columns}}}{{@{{}}l}}{{\emph{{%s}}}}"
    plain = dict.fromkeys(["tab_width", "first_row_addlinespace", "data_addlinespace"])
    return plain | {"data_align": "r", "group_header_format": section}


def escaped(text: str) -> str:
    """LaTeX that prints the text. A negative number gets a true minus sign."""
    text = _NEGATIVE.sub(r"$\g<0>$", "".join(map(_command, text)))
    text = re.sub(r"([-`',!?])(?=\1|`)", r"\1{}", text)  # These pairs are ligatures.
    return "{}" * text.lstrip().startswith(("[", "*")) + text  # After a row's \\, these two would be its options.


@cache
def _command(character: str) -> str:
    """Letters stay as they are, for the document's own fonts. Greek ones are set as symbols, which need no font."""
    if character in _PLAIN:
        return _PLAIN[character]
    character = _ALIKE.get(character, character)
    form, *codes = unicodedata.decomposition(character).split() or [""]
    # LaTeX lacks most of the signs that Unicode spells out in plainer ones, such as ₂, Ⅱ, ㎡ and ％.
    if form.startswith("<") and character > "ÿ" and unicodedata.category(character) != "Lo":
        parts = [_command(chr(int(code, 16))) for code in codes]
        if form == "<fraction>" and len(parts) == 3:
            return f"{_FORMS['<super>'] % parts[0]}/{_FORMS['<sub>'] % parts[2]}"
        return _FORMS.get(form, "%s") % "".join(parts)
    if character.isalpha() and not unicodedata.name(character, "").startswith(("GREEK", "MICRO")):
        return character
    encode = import_extra("pylatexenc.latexencode", "tables").unicode_to_latex
    return str(encode(character, unknown_char_warning=False))


def finished(
    made: str, cells: pd.DataFrame, title: str | None, notes: Sequence[str], label: str | None, width: int
) -> str:
    """Set the `tabular` of maketables in a float that needs only booktabs, or in a longtable if it passes a page."""
    if label is not None and not re.fullmatch(r"[\w:.-]+", label, re.ASCII):
        raise ModelError(f"A LaTeX label has only letters, digits and : . - _, unlike {label!r}.")
    lines = made[made.index(r"\begin{tabular}") : made.rindex(r"\end{tabular}")].splitlines()
    head = lines.index(r"\midrule")
    lines[head - 1] = (cells.index.names[-1] or "") + lines[head - 1]
    caption = [rf"\caption{{{escaped(title or '')}}}" + (rf"\label{{{label}}}" if label else "")] * bool(title or label)
    below = [r"{\footnotesize\raggedright", *(rf"\noindent {escaped(note)}\par" for note in notes), "}"] * bool(notes)
    is_wide = width > _CHARACTERS_IN_A_LINE
    rows = sum(1.0 if line.endswith(r"\\") else 0.4 for line in lines) * min(1, _CHARACTERS_IN_A_WIDE_LINE / width)
    if rows + sum(len(note) // 90 + 1 for note in notes) > _ROWS_ON_A_PAGE:
        size = next(size for most, size in _SIZES.items() if width <= most)
        start = [rf"{{{size}\setlength\tabcolsep{{3pt}}", lines[0].replace("tabular", "longtable", 1)]
        # As rows of the body, the first page's headings stand over their columns after a single run.
        heads = [r"\endfirsthead", *lines[1 : head + 1], r"\endhead", *(line + r" \\" for line in caption)]
        body = [*start, *heads, *lines[1:], r"\end{longtable}}"]
        return "\n".join([r"% Needs \usepackage{booktabs, longtable}", *body, *below, ""])
    body = [*lines, r"\end{tabular}"]
    if is_wide:
        shrink = r"\providecommand\resizebox[3]{#3}\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
        body = [shrink, *body[:-1], body[-1] + "}"]
    packages = "booktabs, graphicx" if is_wide else "booktabs"
    start = [rf"% Needs \usepackage{{{packages}}}", r"\begin{table}[htbp]", r"\centering", *caption, r"\smallskip"]
    return "\n".join([*start, *body, r"\par\smallskip", *below, r"\end{table}", ""])


def document(table: str) -> str:
    return "\n".join(
        [
            r"\documentclass{article}",
            r"\usepackage[margin=2cm]{geometry}",
            r"\usepackage{amssymb, booktabs, graphicx, iftex, longtable}",
            r"\ifPDFTeX\usepackage[T1]{fontenc}\fi",
            r"\begin{document}",
            table + r"\end{document}",
            "",
        ]
    )
