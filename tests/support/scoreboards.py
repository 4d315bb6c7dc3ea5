"""Finds where machine code reads a register that a load may not have written yet.

A GPU does not check this. The assembler gives each slow instruction one of six counters, and a
later instruction names the counters that it waits for. A missing wait gives a wrong answer only
when memory is busy, and neither the emulator nor compute-sanitizer shows it.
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

# An instruction has two words, on a line each. The second holds its counter and its waits.
_LINE = re.compile(
    r"^(?P<label>\S+):$|/\*(?P<address>\w+)\*/ +(?P<text>(?P<guard>(@\S+ )?)(?P<name>[\w.]+)"
    r"(?P<operands>.*?));.*\n +/\* (?P<word>0x\w+)",
    re.MULTILINE,
)


class Instruction(NamedTuple):
    text: str
    guard: str
    reads: set
    loads: set  # the registers that it writes at some later time
    counter: int  # a mask, like `waits`, and 0 if it has none
    waits: int
    is_shared: bool  # these finish in order, so a wait for one covers those before it
    successors: list


def _registers(operands, count=1):
    return {
        f"{kind}{int(first) + i}"
        for kind, first, pair in re.findall(r"\b(U?R)(\d+)(\.64)?", operands)
        for i in range(2 if pair else count)
    }


def _instruction(line, at, labels):
    (family, *modifiers), operands = line["name"].split("."), line["operands"].split(",")
    word = int(line["word"], 16)
    counter, waits = 1 << (word >> 46 & 7) & 63, word >> 52 & 63
    if family == "DEPBAR":  # it leaves the latest few uses of its counter, which this ignores
        waits |= 1 << int(re.search(r"SB(\d)", line["operands"])[1])

    if family in ("SHFL", "ATOM", "ATOMG"):  # a predicate comes before their result
        del operands[0]
    has_result = re.fullmatch(r" *U?R\w+ *", operands[0]) and family not in ("WARPSYNC", "RET")
    result = operands.pop(0) if has_result else ""
    is_shared = family in ("LDS", "ATOMS", "SHFL")
    width = 4 if "128" in modifiers else 2 if "64" in modifiers else 1
    loads = _registers(result, width) if counter or is_shared else set()

    is_conditional = line["guard"] or (family == "BRA" and "," in line["operands"])
    successors = [at + 1] if is_conditional or family not in ("BRA", "EXIT", "RET") else []
    if family in ("BRA", "CALL"):
        successors += [labels[name] for name in re.findall(r"`\((\S+)\)", line["operands"])]
    text, reads = f"{line['address']} {line['text'].strip()}", _registers(",".join(operands))
    return Instruction(text, line["guard"], reads, loads, counter, waits, is_shared, successors)


def disassemble(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([NVDISASM, "-c", "-hex", "-ndf", file.name], text=True)
    lines, labels = [], {}
    for line in _LINE.finditer(listing):
        if line["label"]:
            labels[line["label"]] = len(lines)
        else:
            lines.append(line)
    assert lines
    return [_instruction(line, at, labels) for at, line in enumerate(lines)]


def _are_opposite(guard, other):
    return guard != other and guard.replace("!", "") == other.replace("!", "")


def _early_read(code, load):
    """Follows each path from `load` until a wait covers it. Returns a read on the way, if any."""
    seen, pending = set(), [(at, load.counter) for at in load.successors]
    while pending:
        at, covers = state = pending.pop()
        if state in seen or at == len(code) or (now := code[at]).waits & covers:
            continue
        seen.add(state)
        if now.reads & load.loads and not _are_opposite(now.guard, load.guard):
            return now
        if load.is_shared and now.is_shared:
            covers |= now.counter
        pending += [(successor, covers) for successor in now.successors]
    return None


def early_reads(code):
    pairs = ((_early_read(code, load), load) for load in code if load.loads)
    return [f"{read.text} does not wait for {load.text}" for read, load in pairs if read]
