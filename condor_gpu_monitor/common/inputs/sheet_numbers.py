"""Numbers as spreadsheets save them, in any country."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal

from condor_gpu_monitor.common.errors import UserError


def read_number(column: str, text: str, delimiter: str, expected: str, symbols: str = "") -> Decimal:
    """A number of at least 0; `expected` says what kind, for the error.

    With `symbols`, a pattern of currency signs, it is a price.
    Other numbers may have the thousands mark that goes with the file's `delimiter`.
    """
    digits = re.sub(r"[\s'’]", "", re.sub(symbols, "", unicodedata.normalize("NFKC", text[:200])))
    mark = {",": ",", ";": "."}.get(delimiter)
    if mark and not symbols and re.fullmatch(rf"[1-9]\d{{0,2}}([{mark}]\d{{3}})+", digits):
        digits = digits.replace(mark, "")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits) or (
        delimiter == ";" and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", digits)
    ):
        raise UserError(
            f"{column} is {text!r}, which could be thousands or decimals: add a 0 or drop the mark"
        )
    if re.fullmatch(r"\d{1,3}(,\d{3})+\.\d+", digits):
        digits = digits.replace(",", "")
    elif re.fullmatch(r"\d{1,3}(\.\d{3})+,\d+", digits):
        digits = digits.replace(".", "")
    digits = digits.replace(",", ".")
    if not re.fullmatch(r"\+?(\d{1,9}\.?\d{0,20}|\.\d{1,20})([eE](-\d\d?|\+?0?\d))?", digits, re.ASCII):
        raise UserError(f"{column} is {text[:200]!r}, not {expected}")
    return Decimal(digits)
