"""In a CSV file, an apostrophe keeps text from becoming a spreadsheet's formula. Reading takes it off again."""

import pyarrow as pa
import pyarrow.compute as pc

# A sign before a plain word or number ("-1", "+ve", "-1|0") can call nothing, and is left as it is.
_FORMULA = r"\s*([=@]|[-+].*([^\pL\pN_ .+|-]|[^-+\d.|].*\||[A-Za-z]\d+ *[-+])|[-+].*[-+] *[A-Za-z]+\d)"


def guarded(cells: pa.Array) -> pa.Array:
    """Text that only looks guarded gets one more, so that it too is read back as it was."""
    return pc.replace_substring_regex(cells, f"(?s)^('*{_FORMULA})", r"'\1", max_replacements=1)


def unguarded(cells: pa.Array) -> pa.Array:
    if not pc.any(pc.starts_with(cells, "'")).as_py():
        return cells
    return pc.replace_substring_regex(cells, f"(?s)^'('*{_FORMULA})", r"\1", max_replacements=1)
