"""TFRecord and protobuf written out the slow, obvious way."""

import struct

from google_crc32c import value as crc32c

KINDS = {1: "bytes", 2: "float32", 3: "int64"}


class Malformed(Exception):
    pass


def checksum(data):
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def header(length):
    return struct.pack("<Q", length) + checksum(struct.pack("<Q", length))


def frame(payloads):
    return b"".join(header(len(payload)) + payload + checksum(payload) for payload in payloads)


def unframe(data):
    """The payloads before any damage, and its offset or None."""
    payloads, at = [], 0
    while at < len(data):
        length = int.from_bytes(data[at : at + 8], "little")
        payload = data[at + 12 : at + 12 + length]
        if len(payload) < length or data[at : at + 16 + length] != frame([payload]):
            return payloads, at
        payloads.append(payload)
        at += 16 + length
    return payloads, None


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, body):
    return varint(number << 3 | 2) + varint(len(body)) + body


def feature(kind, values, packed=True):
    if kind is None:
        return b""
    if kind == "bytes":
        return field(1, b"".join(field(1, value) for value in values))
    number, tag = (2, b"\x0d") if kind == "float32" else (3, b"\x08")
    items = [struct.pack("<f", value) if kind == "float32" else varint(value) for value in values]
    return field(number, field(1, b"".join(items)) if packed else b"".join(tag + i for i in items))


def entry(name, value):
    return field(1, field(1, name.encode()) + field(2, value))


def example(features, lists=None):
    """Features are `(kind, values)`, and lists are `(kind, steps)`."""
    data = field(1, b"".join(entry(name, feature(*each)) for name, each in features.items()))
    for name, (kind, steps) in (lists or {}).items():
        data += field(2, entry(name, b"".join(field(1, feature(kind, step)) for step in steps)))
    return data


def read_varint(data, at):
    value = 0
    for i, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * i
        if byte < 128:
            return value % 2**64, at + i + 1
    raise Malformed


def fields(data):
    """Each field's tag and bytes."""
    found, at = [], 0
    while at < len(data):
        tag, start = read_varint(data, at)
        if not 8 <= tag < 2**32 or tag & 7 not in (0, 1, 2, 5):
            raise Malformed
        if tag & 7 == 2:
            size, start = read_varint(data, start)
        else:
            size = {1: 8, 5: 4}.get(tag & 7) or read_varint(data, start)[1] - start
        if (at := start + size) > len(data):
            raise Malformed
        found.append((tag, data[start:at]))
    return found


def inside(messages, number):
    """The bodies of one field in all the messages, which protobuf merges."""
    return [body for each in messages for tag, body in fields(each) if tag == number << 3 | 2]


def parse_feature(messages):
    kind, bodies = None, []
    for tag, body in (each for message in messages for each in fields(message)):
        if tag in (0x0A, 0x12, 0x1A):
            kind, bodies = KINDS[tag >> 3], [*bodies, body] if KINDS[tag >> 3] == kind else [body]
    values = []
    for tag, item in (each for body in bodies for each in fields(body)):
        if kind == "bytes" and tag == 0x0A:
            values.append(item)
        elif kind == "float32" and tag in (0x0A, 0x0D):
            if len(item) % 4:
                raise Malformed
            values += struct.unpack(f"<{len(item) // 4}f", item)
        elif kind == "int64" and tag in (0x0A, 0x08):
            at = 0
            while at < len(item):
                value, at = read_varint(item, at)
                values.append(value - 2**64 * (value >> 63))
    return kind, values


def entries(record, number):
    """The context (1) or the feature lists (2), as each name's messages."""
    return {
        [b"", *inside([each], 1)][-1]: inside([each], 2)
        for each in inside(inside([record], number), 1)
    }


def parse_var_len(record, dtypes, list_dtypes=None):
    """What `VarLenFeature`s of these dtypes give, as lists."""

    def values_of(messages, dtype):
        kind, values = parse_feature(messages)
        if kind not in (None, dtype):
            raise Malformed
        return values

    maps = inside([record], 1) + inside([record], 2)
    context, is_empty = entries(record, 1), record in (b"", b"\n\0", b"\x12\0", b"\n\0\x12\0")
    if not is_empty and not inside(inside(maps, 1), 2):  # Another type of message.
        raise Malformed
    row = {name: values_of(context.get(name.encode(), []), kind) for name, kind in dtypes.items()}
    for name, kind in (list_dtypes or {}).items():
        steps = inside(entries(record, 2).get(name.encode(), []), 1)
        steps = [values_of([step], kind) for step in steps]
        row[name] = [value for step in steps for value in step]
        row[f"{name}_lengths"] = list(map(len, steps))
    return row


def parse_sentence_pair(record):
    sides = {name: inside(inside([record], n), 1) for name, n in (("src", 1), ("tgt", 2))}
    try:
        return {name: [b"", *texts][-1].decode() for name, texts in sides.items()}
    except UnicodeDecodeError:
        raise Malformed from None


def agreeing(parse, records, *arguments):
    """What a slow parser gives for the records that it accepts."""
    rows = []
    for record in records:
        try:  # noqa: SIM105
            rows.append(parse(record, *arguments))
        except Malformed:
            pass
    return rows


def as_lists(rows):
    return [{k: v.tolist() if hasattr(v, "tolist") else v for k, v in row.items()} for row in rows]
