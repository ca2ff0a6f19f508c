"""Reads PTX text. The syntax is that of NVIDIA's "Parallel Thread Execution ISA"."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple


class PtxError(Exception):
    """The runner cannot take this PTX, or the PTX did what a kernel must not."""


class Variable(NamedTuple):
    space: str  # global, const, shared, local or param
    name: str
    size: int
    alignment: int
    initial: bytes


class Instruction(NamedTuple):
    opcode: str
    operands: list[str]  # Lists are flattened. An address keeps its square brackets.
    guard: str = ""  # The predicate under which it runs, such as %p1 or !%p1.
    line: int = 0  # 0 for one that the runner added.


@dataclass
class Body:
    code: list[Instruction | str] = field(default_factory=list)  # A str is a label.
    variables: list[Variable] = field(default_factory=list)
    registers: set[str] = field(default_factory=set)


NAME = r"[\w$%]+"
VARIABLE = re.compile(
    rf"\.(?P<space>global|const|shared|local|param)\s+(?:\.align (?P<alignment>\d+)\s+)?"
    rf"\.[a-z](?P<bits>\d+)\s+(?:\.ptr .*\s)?(?P<name>{NAME})(?:\[(?P<count>\d+)\])?"
    rf"(?:\s*=\s*\{{?(?P<initial>[-\d,\s]+)\}}?)?"
)
FUNCTION = re.compile(
    rf"(?:\.visible |\.weak )?\.(?P<kind>entry|func)\s+(?:\((?P<result>[^)]*)\)\s*)?"
    rf"(?P<name>{NAME})\s*\((?P<parameters>[^)]*)\)(?P<limits>[^;{{]*)(?:;|\{{(?P<body>.*?)^\}}$)",
    re.DOTALL | re.MULTILINE,
)
STATEMENT = re.compile(rf"[\s{{}}]*(?:(?P<label>{NAME}):|(?P<text>[^;\s{{}}][^;]*);)")
INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?(\S+)(.*)", re.DOTALL)
OPERAND = re.compile(r"\[[^]]*\]|[^\s,|{}()]+")


def parse_variable(text):
    match = VARIABLE.fullmatch(text.strip().removeprefix(".visible ").removeprefix(".weak "))
    if match is None:
        raise PtxError(f"the runner does not know the declaration `{text.strip()}`")
    width = int(match["bits"]) // 8
    numbers = map(int, match["initial"].split(",")) if match["initial"] else ()
    initial = b"".join((number % 256**width).to_bytes(width, "little") for number in numbers)
    size, alignment = width * int(match["count"] or 1), int(match["alignment"] or width)
    return Variable(match["space"], match["name"], size, alignment, initial)


class Function:
    def __init__(self, match):
        self.name, self.is_kernel = match["name"], match["kind"] == "entry"
        # A result comes first, as it does among the operands of a call.
        listed = [match["result"] or "", *match["parameters"].split(",")]
        self.parameters = [parse_variable(text) for text in listed if text.strip()]
        limit = re.search(r"\.maxntid (\d+)", match["limits"])
        self.most_threads = int(limit[1]) if limit else 1024
        self._text = match["body"]
        self._first_line = match.string.count("\n", 0, match.start("body")) + 1

    @property
    def plain_name(self):
        """The last of the names that the mangled one starts with, each after its length."""
        name, rest = self.name, self.name.removeprefix("_ZN")
        while length := re.match(r"\d+", rest):
            end = length.end() + int(length[0])
            name, rest = rest[length.end() : end], rest[end:]
        return name

    @cached_property
    def body(self):
        body, line, seen = Body(), self._first_line, 0
        # Every call declares its own param0 and so on. They get names that differ.
        renamed = {}

        def rename(operand):
            return re.sub(NAME, lambda name: renamed.get(name[0], name[0]), operand)

        for match in STATEMENT.finditer(self._text):
            start = match.start(match.lastgroup)
            line, seen = line + self._text.count("\n", seen, start), start
            text = match["text"]
            if text is None:
                body.code.append(match["label"])
            elif text.startswith(".reg"):
                body.registers.update(_declared_registers(text))
            elif text.startswith(".pragma"):
                continue
            elif text.startswith("."):
                variable = parse_variable(text)
                if variable.space == "param":
                    renamed[variable.name] = f"{variable.name}_{line}"
                body.variables.append(variable._replace(name=rename(variable.name)))
            else:
                guard, opcode, rest = INSTRUCTION.fullmatch(text).groups("")
                if ".param" in opcode or opcode.startswith("call"):
                    rest = rename(rest)
                if opcode.startswith("mov.") and "{" in rest:
                    opcode += ".split" if rest.lstrip().startswith("{") else ".join"
                body.code.append(Instruction(opcode, OPERAND.findall(rest), guard, line))
        return body


def _declared_registers(text):
    """`.reg .b32 %r<3>, t` declares %r0, %r1, %r2 and t."""
    for name, count in re.findall(rf"({NAME})(?:<(\d+)>)?", text.split(None, 2)[2]):
        yield from (f"{name}{i}" for i in range(int(count))) if count else [name]


class Module:
    """The PTX of one source file."""

    def __init__(self, text, filename):
        self.filename = filename
        text = re.sub(r"//.*", "", text)
        defined = (match for match in FUNCTION.finditer(text) if match["body"] is not None)
        self.functions = {match["name"]: Function(match) for match in defined}
        rest = re.sub(r"(?m)^\.(version|target|address_size) .*", "", FUNCTION.sub("", text))
        self.variables = [parse_variable(text) for text in rest.split(";") if text.strip()]
