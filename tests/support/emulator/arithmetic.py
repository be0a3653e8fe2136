"""Per-lane instructions."""

import functools

import numpy as np

from .values import decode, encode, flush_subnormals, get_dtype, join_bits, size_of


def compute_remainder(a, b):
    return np.fmod(a, np.where(b == 0, 1, b).astype(a.dtype))


def make_variadic(function):
    """Extend a binary `function` to any number of operands: Blackwell has three-operand min and max."""
    return lambda *values: functools.reduce(function, values)


FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - compute_remainder(a, b)) // b,
    "rem": compute_remainder,
    "max": make_variadic(np.fmax),
    "min": make_variadic(np.fmin),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "popc": np.bitwise_count,
    "neg": np.negative,
    "abs": np.abs,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}
NAN_PROPAGATING = {"max": make_variadic(np.maximum), "min": make_variadic(np.minimum)}
COMPARISONS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "num": lambda a, b: ~np.isnan(a) & ~np.isnan(b),
}


def unpack_operands(warp, kind, sources):
    """Return the operands' values: one list, or one per half of a packed type such as bf16x2."""
    half = kind.removesuffix("x2")
    shifts = (0,) if half == kind else (0, 8 * size_of(half))
    return [[decode(warp.read(source) >> shift, half) for source in sources] for shift in shifts]


def compute(warp, words, target, *sources):
    function, kind = (NAN_PROPAGATING if "NaN" in words else FUNCTIONS)[words[0]], words[-1]
    if "wide" in words:
        wide = f"{kind[0]}{16 * size_of(kind)}"
        factors = [warp.read(source, kind).astype(get_dtype(wide)) for source in sources[:2]]
        bits = encode(function(*factors, *(warp.read(source, wide) for source in sources[2:])), wide)
    elif words[-2] == "f32":  # Blackwell's mixed precision: only the last operand and the result are fp32
        narrow = [warp.read(source, kind).astype(np.float32) for source in sources[:-1]]
        bits = encode(function(*narrow, warp.read(sources[-1], "f32")), "f32")
    elif "xorsign" in words:  # a clamp to ±limit: the smaller magnitude, with the sign of the product
        a, b = (warp.read(source, kind) for source in sources)
        bits = encode(function(abs(a), abs(b)) * np.copysign(1, a) * np.copysign(1, b), kind)
    elif "hi" in words:
        product = function(*(warp.read(source, kind).astype(object) for source in sources))
        bits = ((product >> 8 * size_of(kind)) % 2**64).astype(np.uint64)
    else:
        trim = flush_subnormals if "ftz" in words else np.asarray
        results = [trim(function(*map(trim, values))) for values in unpack_operands(warp, kind, sources)]
        half = kind.removesuffix("x2")
        halves = [encode(result, half) for result in results]
        bits = halves[0] if half == kind else join_bits(halves, 8 * size_of(half))
    warp.write(target, bits)


def compare(warp, words, targets, *sources):
    test = words[1]
    for target, (a, b) in zip(targets.split("|"), unpack_operands(warp, words[-1], sources), strict=True):
        holds = (
            COMPARISONS[test](a, b) if test in COMPARISONS else COMPARISONS[test[:-1]](a, b) | COMPARISONS["nan"](a, b)
        )
        warp.write(target, encode(holds, "pred"))


def move(warp, words, target, source):
    if isinstance(source, list):
        warp.write(target, join_bits(map(warp.read, source), 8 * size_of(words[-1]) // len(source)))
    elif isinstance(target, list):
        bits, width = warp.read(source), 8 * size_of(words[-1]) // len(target)
        for index, piece in enumerate(target):
            warp.write(piece, (bits >> width * index) & (2**width - 1))
    else:
        warp.write(target, encode(warp.read(source, words[-1]), words[-1]))


def select(warp, words, target, chosen, other, condition):
    warp.write(target, np.where(warp.read(condition, "pred"), warp.read(chosen), warp.read(other)))


def convert(warp, words, target, *sources):
    rounding = np.floor if "rmi" in words else np.trunc if "rzi" in words else np.asarray
    results = [encode(rounding(warp.read(source, words[-1])), words[-2].removesuffix("x2")) for source in sources]
    warp.write(target, results[0] if len(results) == 1 else join_bits(results[::-1], 16))


def shift(warp, words, target, source, amount):
    values = warp.read(source, words[-1])
    amount = np.minimum(warp.read(amount, "u32"), 8 * values.itemsize).astype(values.dtype)
    warp.write(target, encode(values << amount if words[0] == "shl" else values >> amount, words[-1]))


def permute_bytes(warp, words, target, low, high, selectors):
    both, picked = join_bits([warp.read(low), warp.read(high)], 32), []
    for index in range(4):
        selector = warp.read(selectors) >> 4 * index
        byte = (both >> (selector & 7) * 8) & 255
        picked.append(np.where(selector & 8, (byte >> 7) * 255, byte))  # selector bit 3 replicates the sign
    warp.write(target, join_bits(picked, 8))


def extract_field(warp, words, target, source, start, length):
    start, length = int(warp.read(start)[0]), int(warp.read(length)[0])
    field = (warp.read(source, "s64") >> start) & (2**length - 1)
    warp.write(target, encode(field - (field >> length - 1 << length) if words[-1][0] == "s" else field, words[-1]))


def insert_field(warp, words, target, field, into, start, length):
    mask = ((1 << warp.read(length)) - 1) << warp.read(start)
    warp.write(target, warp.read(into) & ~mask | warp.read(field) << warp.read(start) & mask)


INSTRUCTIONS = dict.fromkeys(FUNCTIONS, compute) | {
    "setp": compare,
    "mov": move,
    "selp": select,
    "cvt": convert,
    "shl": shift,
    "shr": shift,
    "prmt": permute_bytes,
    "bfe": extract_field,
    "bfi": insert_field,
}
