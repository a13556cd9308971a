"""Reading one protobuf varint: seven bits a byte, lowest first, with the top bit for "more"."""

#: A place beyond the end of any message.
BEYOND_END = 1 << 40


def read_varint(data: bytes | memoryview, at: int, limit: int) -> tuple[int, int]:
    """The value at `at` and where it ends, which is `BEYOND_END` if it is too long or cut short."""
    if at < limit and (value := data[at]) < 128:
        return value, at + 1
    value = 0
    for place in range(at, min(at + 10, limit)):
        value |= (data[place] & 127) << 7 * (place - at)
        if data[place] < 128:
            return value & (1 << 64) - 1, place + 1
    return 0, BEYOND_END
