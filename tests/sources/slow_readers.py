"""Slow, obvious readers. Each gives every record's values, or None for a bad record."""

import json
import math
from decimal import Decimal, InvalidOperation

import numpy as np


def lines(data):
    parts = data.removeprefix(b"\xef\xbb\xbf").split(b"\n")
    return [decoded(part.removesuffix(b"\r")) for part in (parts if parts[-1] else parts[:-1])]


def decoded(data):
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def quoted_records(text, separator):
    """The fields of the records before the first that is misquoted, and whether there is one."""
    records, fields, field, state = [], [], "", "start"
    text += "\n" * (not text.endswith("\n") and text != "")
    at = record_start = 0
    while at < len(text):
        end = next((each for each in ("\r\r\n", "\r\n") if text.startswith(each, at)), "\n")
        if state == "quoted" and text.startswith('""', at):
            field, at = field + '"', at + 2
        elif state == "quoted":
            field, state = (field, "closed") if text[at] == '"' else (field + text[at], state)
            at += 1
        elif text[at] == separator:
            fields, field, state, at = [*fields, field], "", "start", at + 1
        elif text.startswith(end, at):
            raw = text[record_start:at]
            if raw.strip(separator) and (fields or raw.strip(" \t\r\x0b\x0c")):
                records.append([*fields, field])
            fields, field, state = [], "", "start"
            at = record_start = at + len(end)
        elif state == "closed":
            return records, True
        else:
            opens = state == "start" and text[at] == '"'
            field, state, at = ("", "quoted", at + 1) if opens else (field + text[at], "", at + 1)
    return records, state == "quoted"


def number(text, dtype):
    dtype = np.dtype(dtype)
    try:
        value = None if "_" in text else float(text) if dtype.kind == "f" else Decimal(text)
    except (ValueError, InvalidOperation):
        return None
    return None if value is None else fitted(value, dtype)


def fitted(value, dtype):
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            try:
                result = dtype.type(float(value))
            except OverflowError:
                return None
        return None if math.isinf(result) and not math.isinf(value) else result.item()
    limits = np.iinfo(dtype)
    fits = Decimal(value).is_finite() and limits.min <= value <= limits.max and value == int(value)
    return int(value) if fits else None


def json_record(line, dtypes):
    """`dtypes` has `str` or a numeric dtype for each column."""
    try:
        record = json.loads(line)
    except (TypeError, ValueError, RecursionError):
        return None
    row = {}
    for name, dtype in dtypes.items():
        value = record.get(name) if isinstance(record, dict) else None
        if dtype is str:
            is_text = isinstance(value, str) and decoded(value.encode(errors="surrogatepass"))
            row[name] = value if is_text or value == "" else None
        else:
            row[name] = fitted(value, np.dtype(dtype)) if type(value) in (int, float) else None
    return None if None in row.values() else row
