"""Warp-collective instructions: shuffles, votes and tensor-core matmuls."""

import numpy as np

from .arithmetic import FUNCTIONS, NAN_PROPAGATING
from .values import LANES, decode, encode

ROW, PAIR = LANES // 4, 2 * (LANES % 4)  # where a lane's two halves lie in an 8 × 8 fragment
SWIZZLE_BYTES = {1: 128, 2: 64, 3: 32}


def shuffle(warp, words, target, source, lane, *_):
    lane = (warp.read(lane) & 31).astype(int)
    lanes = {"bfly": LANES ^ lane, "idx": lane, "up": np.where(lane <= LANES, LANES - lane, LANES)}[words[2]]
    warp.write(target, warp.read(source)[lanes])


def ballot(warp, words, target, source, _):
    warp.write(target, np.full(32, ((warp.read(source) != 0) << LANES).sum(), np.uint64))


def reduce(warp, words, target, source, members):
    assert warp.read(members, "s32")[0] == -1
    values = warp.read(source, words[-1])
    total = values.sum() if words[2] == "add" else (NAN_PROPAGATING if "NaN" in words else FUNCTIONS)[words[2]](*values)
    warp.write(target, encode(np.full(32, total), words[-1]))


def get_fragment_indices(warp, words, address, index):
    rows = warp.address(address)[8 * index : 8 * index + 8] & 0xFFFFFFFF
    assert not (rows % 16).any(), "misaligned"
    cells = rows[:, None] // 2 + np.arange(8)
    return (cells.T if "trans" in words else cells).reshape(64)


def load_matrix(warp, words, targets, address):
    fragments = [
        warp.shared.view(np.uint16)[get_fragment_indices(warp, words, address, i)] for i in range(len(targets))
    ]
    for target, fragment in zip(targets, fragments, strict=True):
        warp.write(target, fragment.view(np.uint32).astype(np.uint64))


def store_matrix(warp, words, address, sources):
    for index, source in enumerate(sources):
        cells = get_fragment_indices(warp, words, address, index)
        warp.shared.view(np.uint16)[cells] = warp.read(source, "u32").view(np.uint16)


def assemble_matrix(warp, sources, height, kind):
    """Return the [height, 16] matrix in the lanes' registers, whose 8 × 8 fragments are in column-major order."""
    matrix = np.zeros((height, 16))
    for index, source in enumerate(sources):
        across, down = divmod(index, height // 8)
        pairs = decode(warp.read(source, "u32").view(np.uint16), kind).reshape(32, 2)
        matrix[(ROW + 8 * down)[:, None], (PAIR + 8 * across)[:, None] + np.arange(2)] = pairs
    return matrix


def accumulate(warp, targets, product, addends):
    """Round once, to nearest. Real tensor cores round towards zero, so their error is slightly larger."""
    for index, (target, addend) in enumerate(zip(targets, addends, strict=True)):
        warp.write(
            target, encode(product[ROW + 8 * (index // 2 % 2), 8 * (index // 4) + PAIR + index % 2] + addend, "f32")
        )


def multiply(warp, words, targets, left, right, addends):
    product = assemble_matrix(warp, left, 16, words[-2]) @ assemble_matrix(warp, right, 8, words[-2]).T
    accumulate(warp, targets, product, [warp.read(addend, "f32") for addend in addends])


def read_shared_operand(warp, descriptor, is_transposed, indices, kind):
    """Return [16, len(indices)]: the columns of B, or the rows of A, that a `wgmma` matrix descriptor points to."""
    bits = int(warp.read(descriptor)[0])
    start, leading, stride = ((bits >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width, k = SWIZZLE_BYTES[bits >> 62], np.arange(16)[:, None]
    if int(is_transposed):
        cells = start + 2 * indices // width * leading + 2 * indices % width + k // 8 * stride + k % 8 * width
    else:
        cells = start + indices // 8 * stride + indices % 8 * width + 2 * k
    cells ^= (cells >> 7 & width // 16 - 1) << 4
    return decode(warp.shared.view(np.uint16)[cells // 2], kind).astype(np.float64)


def multiply_group(warp, words, *operands):
    """Compute this warp's 16 rows of a `wgmma`. It completes synchronously."""
    if words[1] != "mma_async":
        return
    (targets, left, right, keep, _, _, *transposed), kind = operands, words[-1]
    if isinstance(left, list):
        left = assemble_matrix(warp, left, 16, kind)
    else:
        rows = int(warp.read("%tid.x")[0]) // 32 % 4 * 16 + np.arange(16)
        left = read_shared_operand(warp, left, transposed[0], rows, kind).T
    product = left @ read_shared_operand(warp, right, transposed[-1], np.arange(2 * len(targets)), kind)
    addends = [decode(warp.read(target), "f32") if warp.read(keep)[0] else 0 for target in targets]
    accumulate(warp, targets, product, addends)


INSTRUCTIONS = {
    "shfl": shuffle,
    "vote": ballot,
    "redux": reduce,
    "ldmatrix": load_matrix,
    "stmatrix": store_matrix,
    "mma": multiply,
    "wgmma": multiply_group,
}
