"""Finds where machine code reads a register that a load may not have written yet.

A GPU does not check this. The assembler gives each slow instruction one of six counters, and a later
instruction names the counters that it waits for. A missing wait gives a wrong answer only when
memory is busy, and neither the emulator nor compute-sanitizer shows it.
"""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from typing import NamedTuple

_FOLDERS = f"{sysconfig.get_path('platlib')}/nvidia/cu13/bin", *os.get_exec_path()
NVDISASM = shutil.which("nvdisasm", path=os.pathsep.join(_FOLDERS))

# A line is a label, or an instruction and its two words. The second word holds the counters.
_LINE = re.compile(
    r"^(?P<label>\S+):$|/\*(?P<address>\w+)\*/ +(?P<text>(?P<guard>@\S+ )?(?P<name>[\w.]+)"
    r"(?P<operands>.*?));.*\n +/\* (?P<word>0x\w+)",
    re.MULTILINE,
)
_NO_COUNTER = 7
_SHARED = "LDS", "ATOMS", "SHFL"  # these finish in order, so a wait for one covers those before it


class Instruction(NamedTuple):
    text: str
    guard: str
    reads: frozenset
    loads: frozenset
    counter: int  # as a mask, like `waits`
    waits: int
    is_shared: bool
    target: str | None
    falls_through: bool


def _disassemble(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([NVDISASM, "-c", "-hex", "-ndf", file.name], text=True)


def _registers(operand, count=1):
    return {
        f"{kind}{int(first) + i}"
        for kind, first, pair in re.findall(r"\b(U?R)(\d+)(\.64)?", operand)
        for i in range(2 if pair else count)
    }


def _instruction(line):
    name, operands, word = line["name"], line["operands"].split(","), int(line["word"], 16)
    family, counter, waits = name.partition(".")[0], word >> 46 & 7, word >> 52 & 63
    width = {"64": 2, "128": 4}.get(next(iter(re.findall(r"\.(64|128)\b", name)), None), 1)
    if family in ("SHFL", "ATOM", "ATOMG"):  # a predicate comes before their result
        del operands[0]
    has_result = re.fullmatch(r" *U?R\w+ *", operands[0]) and family not in ("WARPSYNC", "RET")
    result = operands.pop(0) if has_result else ""
    is_shared = family in _SHARED
    if family == "DEPBAR":  # it waits for all but the latest few uses of a counter
        waits |= 1 << int(re.search(r"SB(\d)", line["operands"])[1])
    target = re.search(r"`\((\S+)\)", line["operands"]) if family in ("BRA", "CALL") else None
    always_leaves = family in ("BRA", "EXIT", "RET") and not line["guard"]
    return Instruction(
        f"{line['address']}: {line['text'].strip()}",
        line["guard"] or "",
        frozenset(_registers(",".join(operands))),
        frozenset(_registers(result, width) if is_shared or counter != _NO_COUNTER else ()),
        1 << counter & 63,
        waits,
        is_shared,
        target and target[1],
        not always_leaves or (family == "BRA" and "," in line["operands"]),
    )


def _exclude(guard, other):
    return guard != other and guard.replace("!", "") == other.replace("!", "")


def early_reads(cubin):
    """Follows every path from each load until a wait covers it, and describes the reads on them."""
    code, labels, found = [], {}, []
    for line in _LINE.finditer(_disassemble(cubin)):
        if line["label"]:
            labels[line["label"]] = len(code)
        else:
            code.append(_instruction(line))
    assert any(instruction.loads for instruction in code)

    for start, load in enumerate(code):
        seen, pending = set(), [(start + 1, load.counter)] if load.loads else []
        while pending:
            at, covers = state = pending.pop()
            if state in seen or at == len(code) or (now := code[at]).waits & covers:
                continue
            seen.add(state)
            if now.reads & load.loads and not _exclude(now.guard, load.guard):
                found.append(f"{now.text} does not wait for {load.text}")
                break
            if load.is_shared and now.is_shared:
                covers |= now.counter
            pending += [(at + 1, covers)] * now.falls_through
            pending += [(labels[now.target], covers)] if now.target else []
    return found
