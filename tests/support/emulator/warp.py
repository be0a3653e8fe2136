"""One warp: its registers, and the scheduling of its lanes."""

import numpy as np

from . import arithmetic, collective, memory
from .parsing import parse_immediate
from .values import LANES, decode

INSTRUCTIONS = arithmetic.INSTRUCTIONS | collective.INSTRUCTIONS | memory.INSTRUCTIONS
WARP_WIDE = {"bar", *collective.INSTRUCTIONS}
UNWRITTEN = np.full(32, 0xDEADBEEF7FC07FC0, np.uint64)  # NaN in every float type, and an invalid address


class Warp:
    def __init__(self, program, registers, shared, global_memory):
        self.program, self.shared, self.memory = program, shared, global_memory
        self.registers = registers | {"%laneid": LANES.astype(np.uint64)}
        self.mask = np.ones(32, bool)
        self.copy_groups = [[]]  # of `cp.async`, oldest first

    def read(self, operand, kind=None):
        if operand[0] == "!":
            return ~self.read(operand[1:], "pred")
        bits = self.registers.get(operand, UNWRITTEN) if operand[0] == "%" else parse_immediate(operand)
        return bits if kind is None else decode(bits, kind)

    def write(self, register, bits):
        self.registers[register] = np.where(self.mask, bits, self.registers.get(register, UNWRITTEN))

    def address(self, operand):
        base, _, offset = operand[1:-1].partition("+")
        return self.read(base, "s64") + int(offset or 0)

    def run(self):
        """Yield at each barrier. Divergent lanes run in order of their program counter, so they reconverge."""
        code, lanes_at = self.program.code, {0: self.mask}

        def send(address, lanes):
            if lanes.any():
                lanes_at[address] = lanes_at.get(address, lanes) | lanes

        while lanes_at:
            ready = [at for at, lanes in lanes_at.items() if code[at].words[0] not in WARP_WIDE or lanes.all()]
            assert ready, "only some lanes reached an instruction that needs them all"
            address = min(ready)
            active, (guard, words, operands, text) = lanes_at.pop(address), code[address]
            self.mask = active if guard is None else active & self.read(guard, "pred")
            if words[0] in ("bra", "ret"):
                active = active & ~self.mask
                if operands:
                    send(self.program.labels[operands[0]], self.mask)
            elif words[:2] == ["bar", "sync"]:
                yield True
            elif words[0] not in ("bar", "fence") and self.mask.any():
                try:
                    INSTRUCTIONS[words[0]](self, words, *operands)
                except Exception as error:
                    error.add_note(f"in: {text}")
                    raise
            send(address + 1, active)
