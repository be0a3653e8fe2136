"""A register is 32 lanes of uint64. These functions read and write its bits as a PTX type."""

import numpy as np

LANES = np.arange(32)
KINDS = {"b": "u", "u": "u", "s": "i", "f": "f"}


def size_of(kind):
    return 2 if kind == "bf16" else int(kind[1:]) // 8


def get_dtype(kind):
    return np.dtype(f"{KINDS[kind[0]]}{size_of(kind)}")


def decode(bits, kind):
    if kind == "pred":
        return bits != 0
    if kind == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return bits.astype(f"u{size_of(kind)}", copy=False).view(get_dtype(kind))


def encode(values, kind):
    if kind == "pred":
        return values.astype(np.uint64)
    if kind == "bf16":  # rounds to the nearest, and ties to even
        bits = encode(values, "f32")
        return np.where(np.isnan(values), np.uint64(0x7FFF), (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    values = values.astype(get_dtype(kind), copy=False)
    if kind[0] == "s":
        return values.astype(np.int64).view(np.uint64)
    return values.view(f"u{size_of(kind)}").astype(np.uint64)


def flush_subnormals(values):
    """Flush subnormals to 0."""
    return np.where(np.abs(values) < np.float32(2.0**-126), values * 0, values)


def join_bits(pieces, width):
    return sum((piece & (2**width - 1)) << (width * index) for index, piece in enumerate(pieces))
