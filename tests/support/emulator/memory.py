"""Loads, stores and atomics, with bounds and alignment checks on every address."""

import ctypes

import numpy as np

from .values import LANES, decode, encode, size_of


class GlobalMemory:
    """The storages of a launch's tensors, at their real addresses."""

    def __init__(self, tensors):
        storages = [tensor.untyped_storage() for tensor in tensors if tensor.numel()]
        self.regions = [
            (each.data_ptr(), np.frombuffer((ctypes.c_uint8 * each.nbytes()).from_address(each.data_ptr()), np.uint8))
            for each in storages
        ]

    def find_region(self, address):
        matches = [(start, data) for start, data in self.regions if start <= address < start + len(data)]
        assert matches, "an address lies in no argument"
        return matches[0]


def locate(warp, words, operand, count):
    """Return the memory as elements of the instruction's type, and each active lane's first element index."""
    size, addresses = size_of(words[-1]), warp.address(operand)[warp.mask]
    if "shared" in words:
        addresses, start, data = addresses & 0xFFFFFFFF, 0, warp.shared
    else:
        start, data = warp.memory.find_region(addresses[0])
    assert not (addresses % (size * count)).any(), "misaligned"
    assert start <= addresses.min() <= addresses.max() <= start + len(data) - size * count, "out of bounds"
    return data[: len(data) // size * size].view(f"u{size}"), (addresses - start) // size


def as_list(operand):
    return operand if isinstance(operand, list) else [operand]


def load(warp, words, targets, source):
    kind = words[-1]
    if "param" in words:
        name, _, offset = source[1:-1].partition("+")
        warp.write(targets, encode(decode(warp.registers[name] >> 8 * int(offset or 0), kind), kind))
        return
    data, first = locate(warp, words, source, len(as_list(targets)))
    for index, target in enumerate(as_list(targets)):
        bits = np.zeros(32, np.uint64)
        bits[warp.mask] = data[first + index]
        warp.write(target, encode(decode(bits, kind), kind))


def store(warp, words, target, sources):
    data, first = locate(warp, words, target, len(as_list(sources)))
    for index, source in enumerate(as_list(sources)):
        data[first + index] = warp.read(source)[warp.mask].astype(data.dtype)


def atomic(warp, words, target, address, addend):
    assert "add" in words and words[-1][0] == "u", "only integer sums are deterministic"
    data, elements = locate(warp, words, address, 1)
    before, addends = np.zeros(32, np.uint64), warp.read(addend).astype(data.dtype)
    for lane, element in zip(LANES[warp.mask], elements, strict=True):
        before[lane] = data[element]
        data[element] += addends[lane]
    warp.write(target, before)


def reduce(warp, words, address, addend):
    atomic(warp, words, "_", address, addend)


def copy_asynchronously(warp, words, *operands):
    """`cp.async`. The destination holds NaN until the `wait_group` that completes the copy, so an early read shows."""
    if words[2] == "commit_group":
        warp.copy_groups.append([])
    elif words[2] == "wait_group":
        while len(warp.copy_groups) > int(operands[0]) + 1:  # the last group is not committed
            for indices, values in warp.copy_groups.pop(0):
                warp.shared[indices] = values
    else:
        target, source, size, source_size = operands
        size, is_read = int(size, 0), warp.read(source_size, "u32") != 0
        assert (warp.read(source_size, "u32")[is_read] == size).all(), "partial copies are not implemented"
        _, first = locate(warp, ["shared", "u8"], target, size)
        values, active = np.zeros((len(first), size), np.uint8), warp.mask
        if (active & is_read).any():  # the other lanes write zeros, and their addresses may be invalid
            warp.mask = active & is_read
            data, source_first = locate(warp, ["global", "u8"], source, size)
            values[is_read[active]], warp.mask = data[source_first[:, None] + np.arange(size)], active
        indices = first[:, None] + np.arange(size)
        warp.shared[indices] = 255
        warp.copy_groups[-1].append((indices, values))


INSTRUCTIONS = {"ld": load, "st": store, "cp": copy_asynchronously, "atom": atomic, "red": reduce}
