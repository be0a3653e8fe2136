"""The instruction forms that the emulator implements.

Its handlers read only the modifiers that they expect, and would silently ignore others, such as `.sat` or `.rz`. A
kernel with an unlisted form is therefore rejected. To add a form, implement it and then list it here.
"""

import re

INTEGER = r"[bsu](8|16|32|64)"
FLOAT = r"(b?f16|f32|f64)"
NUMBER = rf"({INTEGER}|{FLOAT})"
PAIR = r"(b?f16|[su]16|f32)x2"

FORMS = [
    rf"(add|sub|mul|fma|div|neg|abs)(\.rn|\.full)?(\.ftz)?\.({NUMBER}|{PAIR})",
    r"(add|sub|fma)(\.rn)?\.f32\.b?f16",
    rf"(mul\.(lo|hi|wide)|mad\.(lo|wide)|rem|popc|shl|shr|bfe|bfi)\.{INTEGER}",
    rf"(max|min)(\.ftz)?(\.NaN)?\.({NUMBER}|{PAIR})",
    r"min(\.NaN)?\.xorsign\.abs\.f32",
    r"(ex2|lg2|rcp|sqrt|rsqrt)\.(approx|rn)(\.ftz)?\.f32",
    rf"(and|or|xor|not|mov|selp)\.({NUMBER}|pred)",
    rf"setp\.((eq|ne|lt|le|gt|ge)u?|nan|num)\.({NUMBER}|b?f16x2)",
    rf"cvt\.({INTEGER}\.{INTEGER}|(rn\.)?({FLOAT}|b?f16x2)\.{NUMBER}|r[mz]i(\.ftz)?\.{NUMBER}\.{FLOAT})",
    r"prmt\.b32",
    rf"(ld|st)(\.volatile)?\.(param|global|shared)(\.L1::evict_\w+|\.c[ags])?(\.v[248])?\.{NUMBER}",
    r"(atom|red)(\.(global|shared|gpu|sys|relaxed|acq_rel))+\.add\.u(32|64)",
    r"shfl\.sync\.(bfly|idx|up)\.b32|vote\.sync\.ballot\.b32",
    r"redux\.sync\.((add|max|min)\.[su]32|(max|min)(\.NaN)?\.f32)",
    r"(ld|st)matrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16",
    r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.b?f16\.b?f16\.f32",
    r"wgmma\.(fence|commit_group|wait_group)\.sync\.aligned",
    r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k16\.f32\.b?f16\.b?f16",
    r"cp\.async\.(c[ag]\.shared\.global|commit_group|wait_group)",
    r"bra(\.uni)?|ret|bar(\.warp)?\.sync|fence\.proxy\.async\.shared",
]
KNOWN = re.compile("|".join(FORMS))


def find_unknown_instructions(program):
    return sorted(form for form in {".".join(each.words) for each in program.code} if not KNOWN.fullmatch(form))
