"""From PTX text to a `Kernel`.

Calls are inlined, with their parameters in local memory, and a guarded instruction becomes a branch around it.
Literals and the addresses of variables get register slots. What runs later thus has few cases to tell apart.
"""

from __future__ import annotations

import codecs
import itertools
import math
import os
import re
import struct
from collections import ChainMap
from typing import NamedTuple

import numpy as np

from torch_tiles.emulator.kernel import SHARED_START, TYPES, UNSIGNED, WARP, Dim3, Instruction, Kernel, Parameter
from torch_tiles.errors import CompilationError

COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
TOKEN = re.compile(
    r"""\s*(?:
      (?P<loc>\.loc\s[^\n]*)
    | (?P<file>\.file\s[^\n]*)
    | (?P<skip>\.(?:version|target|address_size)\s[^\n]* | \.section\s[^{]*\{[^}]*\} | \.pragma\s[^;]*; | ;)
    | (?P<open>\{) | (?P<close>\})
    | (?P<header>(?:\.(?:visible|weak|extern)\s+)*\.(?:entry|func)\b[^{;]*)
    | (?P<targets>[\w$%]+\s*:\s*\.branchtargets[^;]*);
    | (?P<label>[\w$%]+)\s*:(?!:)
    | (?P<declaration>\.[^;]*);
    | (?P<instruction>[^;]+);
    | (?P<stray>\S.*)
    )""",
    re.VERBOSE,
)
HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?(.*)", re.DOTALL)
VARIABLE = re.compile(r"(.*?)([\w$%]+)\s*((?:\[\d*\])*)\s*(?:=(.*))?", re.DOTALL)
INSTRUCTION = re.compile(r"(?:@(!?)\s*([\w$%]+)\s+)?([\w.:]+)(.*)", re.DOTALL)
OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s][^,]*")
NAME = re.compile(r"[^\s,{}()|]+")
WITHOUT_OUTPUT = re.compile(r"nanosleep|setmaxnreg|cp\.|wgmma\.wait|bar(rier)?\.(?!.*red)")
SPECIAL = re.compile(
    r"%(n?(tid|ctaid|clusterid)|cluster_n?ctaid)\.[xyz]|%(laneid|n?warpid|n?smid|cluster_n?ctarank"
    r"|lanemask_(eq|lt|le|gt|ge)|dynamic_smem_size|clock|clock64|globaltimer)"
)
BUILT_IN_FUNCTIONS = ("vprintf", "__assertfail")

Token = tuple[str, str]


class Function(NamedTuple):
    parameters: list[str]  # Declarations, results first.
    directives: str
    body: list[Token]


class Variable(NamedTuple):
    name: str
    words: list[str]
    dtype: np.dtype
    nbytes: int
    alignment: int
    initializer: str | None


class Symbol(NamedTuple):
    slot: int
    space: str = "reg"


def parse(ptx: str) -> Kernel:
    return _Parser(ptx).kernel


def _variable(text: str) -> Variable:
    match = VARIABLE.fullmatch(text.strip())
    words = match[1].replace(".", " ").split() if match else []
    dtype = next((TYPES[word] for word in words if word in TYPES), None)
    if not match or dtype is None:
        raise CompilationError(f"the emulator does not know the PTX directive {text.strip()}")
    count = math.prod(int(size or 0) for size in re.findall(r"\[(\d*)\]", match[3]))
    aligned = "align" in words and "ptr" not in words  # After .ptr, the alignment is the pointee's.
    alignment = int(words[words.index("align") + 1]) if aligned else dtype.itemsize
    return Variable(match[2], words, dtype, count * dtype.itemsize, alignment, match[4])


def _literal(text: str, type_name: str) -> int:
    """The bits of a literal in an instruction of this type."""
    if text[:2] in ("0f", "0F", "0d", "0D"):
        code = text[1].lower()
        if type_name != {"f": "f64", "d": "f32"}[code]:
            return int(text[2:], 16)
        (value,) = struct.unpack(f">{code}", bytes.fromhex(text[2:]))
    elif re.fullmatch(r"-?\d+(\.\d*)?([eE][-+]?\d+)?", text) and not text.lstrip("-").isdigit():
        value = float(text)
    else:
        digits = text.removesuffix("U")
        return int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0) % 2**64
    return int.from_bytes(np.array(value, "f8" if type_name.endswith("64") else "f4").tobytes(), "little")


def _dimensions(directive: str, text: str) -> Dim3 | None:
    if not (match := re.search(rf"\.{directive}\s+([\d,\s]+)", text)):
        return None
    x, y, z, *_ = (*map(int, match[1].split(",")), 1, 1)
    return x, y, z


def _round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


class _Parser:
    def __init__(self, ptx: str) -> None:
        self.kernel = Kernel()
        self.functions: dict[str, Function] = {}
        self.module: ChainMap[str, Symbol] = ChainMap()
        self.literals: dict[int, int] = {}
        self.dynamic_shared: list[tuple[int, int]] = []
        self.branch_tables: dict[str, list[str]] = {}
        self.calling: list[str] = []
        self.serial = itertools.count()
        self.local_top = 0
        self.line = (0, 0)
        self.carry = self.new_slot(TYPES["pred"])
        self.entry(self.read_module(ptx))

    def read_module(self, ptx: str) -> str:
        """Collect functions, variables and file names, and give the name of the entry."""
        matches = TOKEN.finditer(COMMENT.sub(r"\1", ptx))
        entries, depth = [], 0
        body: list[Token] = []
        for kind, text in ((str(match.lastgroup), match[str(match.lastgroup)]) for match in matches):
            if kind == "file" and (file := re.match(r'\.file\s+(\d+)\s+"((?:[^"\\]|\\.)*)"', text)):
                self.kernel.files[int(file[1])] = os.fsdecode(codecs.escape_decode(file[2].encode())[0])
            elif kind == "stray":
                raise CompilationError(f"the emulator cannot read this PTX: {text}")
            elif depth or kind == "open":
                depth += (kind == "open") - (kind == "close")
                body.append((kind, text))
            elif kind == "header" and (header := HEADER.search(text)):
                role, results, name, parameters, directives = header.groups("")
                declarations = [part for part in f"{results},{parameters}".split(",") if part.strip()]
                self.functions[name] = Function(declarations, directives, body := [])
                entries += [name] * (role == "entry")
            elif kind == "declaration":
                self.declare(text, self.module)
        if len(entries) != 1:
            raise CompilationError(f"the emulator runs PTX with one .entry, and this has {len(entries)}")
        return entries[0]

    def entry(self, name: str) -> None:
        kernel, function, scope = self.kernel, self.functions[name], self.module.new_child()
        block = _dimensions("reqntid", function.directives)
        if not block or math.prod(block) % WARP:
            raise CompilationError(f"the emulator needs {name} to give a whole number of warps in .reqntid")
        kernel.name, kernel.block = name, block
        kernel.cluster = _dimensions("reqnctapercluster", function.directives) or (1, 1, 1)
        kernel.max_registers = (_dimensions("maxnreg", function.directives) or (0,))[0]
        offset = 0
        for variable in map(_variable, function.parameters):
            kernel.parameters.append(Parameter(offset, variable.nbytes, "ptr" in variable.words))
            scope[variable.name] = Symbol(self.constant(offset), "param")
            offset += variable.nbytes
        self.lower(function.body, scope, None)
        self.emit("exit")
        if self.dynamic_shared:
            alignment = max(alignment for _, alignment in self.dynamic_shared)
            kernel.static_shared_bytes = _round_up(kernel.static_shared_bytes, alignment)
        for slot, _ in self.dynamic_shared:
            kernel.constants[slot] = SHARED_START + kernel.static_shared_bytes

    def new_slot(self, dtype: np.dtype) -> int:
        self.kernel.slots.append(dtype if dtype.kind == "b" else UNSIGNED[dtype.itemsize])
        return len(self.kernel.slots) - 1

    def constant(self, bits: int) -> int:
        if bits not in self.literals:
            self.literals[bits] = slot = self.new_slot(TYPES["b64"])
            self.kernel.constants[slot] = bits
        return self.literals[bits]

    def declare(self, text: str, scope: ChainMap[str, Symbol]) -> None:
        kernel = self.kernel
        if registers := re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", text, re.DOTALL):
            if registers[1] not in TYPES:
                raise CompilationError(f"the emulator does not know registers of type .{registers[1]}")
            for name, count in re.findall(r"([\w$%]+)\s*(?:<(\d+)>)?", registers[2]):
                for each in [f"{name}{number}" for number in range(int(count))] if count else [name]:
                    scope[each] = Symbol(self.new_slot(TYPES[registers[1]]))
            return
        name, words, dtype, nbytes, alignment, initializer = _variable(text)
        if "shared" in words and "extern" in words:
            scope[name] = Symbol(self.new_slot(TYPES["b64"]), "shared")
            self.dynamic_shared.append((scope[name].slot, alignment))
        elif "shared" in words:
            start = _round_up(kernel.static_shared_bytes, alignment)
            scope[name] = Symbol(self.constant(SHARED_START + start), "shared")
            kernel.static_shared_bytes = start + nbytes
        elif "local" in words or "param" in words:
            start = _round_up(self.local_top, alignment)
            scope[name] = Symbol(self.constant(start), "local")
            self.local_top = start + nbytes
            kernel.local_bytes = max(kernel.local_bytes, _round_up(self.local_top, 16))
        else:
            bits = [_literal(item, f"f{dtype.itemsize * 8}") for item in NAME.findall(initializer or "")]
            values = np.array(bits, np.uint64).astype(UNSIGNED[dtype.itemsize]).view(np.uint8)
            backing = np.zeros(max(nbytes, values.size) + alignment, np.uint8)
            kernel.tables[name] = table = backing[-backing.ctypes.data % alignment :][: backing.size - alignment]
            table[: values.size] = values
            scope[name] = Symbol(self.constant(table.ctypes.data), "global")

    def lower(self, body: list[Token], scope: ChainMap[str, Symbol], return_label: str | None) -> None:
        # Labels are local to their braces and may be used before they appear, so find them all first.
        labels: ChainMap[str, str] = ChainMap()
        labels_at = []
        for kind, text in body:
            labels = labels.new_child() if kind == "open" else labels.parents if kind == "close" else labels
            if kind == "label":
                labels[text] = f"{text}#{next(self.serial)}"
            labels_at.append(labels)
        local_tops = []
        for (kind, text), labels in zip(body, labels_at, strict=True):
            if kind == "instruction":
                self.instruction(text, scope, labels, return_label)
            elif kind == "loc":
                file, line = map(int, re.findall(r"\d+", text)[:2])
                self.line = (file, line) if line else self.line
            elif kind == "label":
                self.place(labels[text])
            elif kind == "declaration":
                self.declare(text, scope)
            elif kind == "targets":
                name, _, *targets = NAME.findall(text.replace(":", " "))
                self.branch_tables[name] = targets
            elif kind == "open":
                scope = scope.new_child()
                local_tops.append(self.local_top)
            elif kind == "close":
                scope, self.local_top = scope.parents, local_tops.pop()

    def place(self, label: str) -> None:
        self.kernel.labels[label] = len(self.kernel.instructions)

    def emit(self, name: str, **fields: list) -> None:
        self.kernel.instructions.append(Instruction(name, line=self.line, **fields))  # type: ignore[arg-type]

    def instruction(
        self, text: str, scope: ChainMap[str, Symbol], labels: ChainMap[str, str], return_label: str | None
    ) -> None:
        if not (match := INSTRUCTION.fullmatch(text)):
            raise CompilationError(f"the emulator cannot read this PTX: {text}")
        negated, guard, name, rest = match.groups()
        opcode, operands = name.partition(".")[0], [operand.strip() for operand in OPERAND.findall(rest)]
        targets = self.branch_tables.get(operands[-1], operands[-1:]) if opcode in ("bra", "brx") and operands else []
        if missing := [target for target in targets if target not in labels]:
            raise CompilationError(f"{name} goes to {missing[0]}, which is not a label")
        targets = [labels[target] for target in targets]
        if guard:
            # A branch goes to the target that its input selects: the first when false, the second when true.
            skip, run = f"#{next(self.serial)}", targets[0] if opcode == "bra" else f"#{next(self.serial)}"
            self.emit("bra", inputs=[self.slot(guard, scope)], targets=[run, skip] if negated else [skip, run])
            if opcode == "bra":
                return self.place(skip)
            self.place(run)
        if opcode in ("bra", "brx"):
            self.emit("bra", inputs=[self.slot(index, scope) for index in operands[:-1]], targets=targets)
        elif opcode == "ret" and return_label:
            self.emit("bra", targets=[return_label])
        elif opcode in ("ret", "exit"):
            self.emit("exit")
        elif opcode == "call":
            self.call(operands, scope)
        else:
            self.operation(name, operands, scope)
        if guard:
            self.place(skip)

    def operation(self, name: str, operands: list[str], scope: ChainMap[str, Symbol]) -> None:
        outputs, inputs, bases, offsets = [], [], [], []
        type_name = name.rpartition(".")[2]
        for position, operand in enumerate(operands):
            if operand[0] == "[":
                address, _, coordinates = operand[1:-1].partition(",")  # Those of a box follow its tensor map.
                base, _, offset = address.replace(" ", "").partition("+")
                inputs += [self.slot(part, scope) for part in NAME.findall(coordinates)]
                bases.append(self.slot(base, scope))
                offsets.append(int(offset or "0", 0))
                if ".param" in name and base in scope and scope[base].space == "local":
                    name = name.replace(".param", ".local")
            elif position == 0 and not WITHOUT_OUTPUT.match(name):
                outputs = [self.slot(part, scope) for part in NAME.findall(operand)]
            else:
                inputs += [self.slot(part, scope, type_name) for part in NAME.findall(operand)]
        if name.startswith(("addc", "subc", "madc")):
            inputs.append(self.carry)
        if name.startswith("wgmma.mma_async"):
            inputs += outputs
        if ".cc." in name:
            outputs.append(self.carry)
        self.emit(name, outputs=outputs, inputs=bases + inputs, offsets=offsets)

    def slot(self, text: str, scope: ChainMap[str, Symbol], type_name: str = "") -> int:
        for names in scope.maps:
            if text in names:
                return names[text].slot
        if text[0] == "!":
            negation = self.new_slot(TYPES["pred"])
            self.emit("not.pred", outputs=[negation], inputs=[self.slot(text[1:], scope)])
            return negation
        if text == "_":
            return self.new_slot(TYPES["b64"])
        if SPECIAL.fullmatch(text):
            if text not in self.kernel.special:
                self.kernel.special[text] = self.new_slot(TYPES["b64"])
            return self.kernel.special[text]
        try:
            return self.constant(WARP if text == "WARP_SZ" else _literal(text, type_name))
        except ValueError:
            raise CompilationError(f"the emulator does not know the PTX operand {text}") from None

    def call(self, operands: list[str], scope: ChainMap[str, Symbol]) -> None:
        name = next(operand for operand in operands if operand[0] != "(")
        arguments = [scope[part] for operand in operands if operand[0] == "(" for part in NAME.findall(operand)]
        if name in BUILT_IN_FUNCTIONS:
            return self.emit("call", inputs=[argument.slot for argument in arguments], targets=[name])
        if name not in self.functions or not self.functions[name].body or name in self.calling:
            raise CompilationError(f"the emulator cannot call {name}: it is indirect, external or recursive")
        function, end, line = self.functions[name], f"#{next(self.serial)}", self.line
        names = [_variable(parameter).name for parameter in function.parameters]
        self.calling.append(name)
        self.lower(function.body, self.module.new_child(dict(zip(names, arguments, strict=True))), end)
        self.calling.pop()
        self.place(end)
        self.line = line
