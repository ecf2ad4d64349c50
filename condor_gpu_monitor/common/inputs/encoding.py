"""Bytes as people's editors and spreadsheets save them, to text."""

from __future__ import annotations

from charset_normalizer import CharsetMatch, from_bytes

# In order of preference. The library's own ranking takes a short UTF-8 file with € in it for cp1252.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "utf_16_le", "utf_16_be"]


def decoded(data: bytes) -> CharsetMatch | None:
    """Detect the encoding of `data`, or return None if it isn't text.

    `str()` of the result is the text, and `.encoding` is the codec.
    """
    fits = (fit for fit in from_bytes(data, cp_isolation=_ENCODINGS, threshold=9) if "\0" not in str(fit))
    return min(fits, key=lambda fit: ("\n" not in str(fit), _ENCODINGS.index(fit.encoding)), default=None)
