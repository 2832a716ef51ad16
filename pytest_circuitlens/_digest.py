"""A hash of any values with a stable repr. Unlike `hash`, it is the same in every process."""

import xxhash


def digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode(errors="backslashreplace"))
