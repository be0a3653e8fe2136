"""Parses the text of a PTX kernel into a list of instructions."""

import functools
import re
from typing import NamedTuple

import numpy as np


class Instruction(NamedTuple):
    guard: str | None  # a predicate, optionally negated by "!"
    words: list  # the opcode, split at dots
    operands: list  # strings, or lists of them for a vector
    text: str


class Program(NamedTuple):
    parameters: list  # (type, name)
    code: list
    labels: dict


@functools.cache
def parse(ptx):
    text = re.sub(r"//.*|(?m:^\s*\.(loc|file|pragma)\b.*)", "", ptx).partition(".entry")[2].partition(".section")[0]
    header, _, body = text.partition("{")
    program = Program(re.findall(r"\.param \.(\w+).* (\w+)", header), [], {})
    for statement in body.split(";"):
        for label in re.findall(r"(\$\w+):", statement):
            program.labels[label] = len(program.code)
        statement = re.sub(r"\$\w+:", "", statement).lstrip("{} \t\n")
        if statement and not statement.startswith("."):
            guard, opcode, rest = re.match(r"(?:@(\S+)\s+)?(\S+)(.*)", statement, re.DOTALL).groups()
            operands = re.findall(r"\{.*?\}|\[.*?\]|[^,]+", re.sub(r"\s", "", rest))
            operands = [each[1:-1].split(",") if each[0] == "{" else each for each in operands]
            program.code.append(Instruction(guard, opcode.replace("::cta", "").split("."), operands, statement))
    return program


@functools.cache
def parse_immediate(text):
    if text.startswith("global_smem"):
        value = int(text.removeprefix("global_smem") or 0)
    else:
        value = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
    return np.full(32, value % 2**64, np.uint64)
