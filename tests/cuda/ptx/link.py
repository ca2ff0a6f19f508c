"""Turns a kernel and the functions that it calls into the arrays that the interpreter takes.

Every operand becomes the number of a register, constants too. Nothing recurses, so each function's
registers, parameters and stack have one fixed place for each thread.
"""

import collections
import re

import numpy as np

from tests.cuda.ptx.flow import in_meeting_order
from tests.cuda.ptx.parse import PtxError

# These four are as in native/machine.h. A generic address has its space's window in its top byte.
WINDOWS = {"global": 0, "const": 0, "shared": 1 << 56, "local": 2 << 56, "param": 3 << 56}
SPECIAL_REGISTERS = ["%tid.x", "%ntid.x", "%ctaid.x", "%nctaid.x", "_"]
OPERANDS = 6
INSTRUCTION = np.dtype(
    [
        ("execute", "u8"),
        ("window", "u8"),
        ("offset", "i8"),
        ("operands", "i4", OPERANDS),
        ("guard", "i4"),
        ("guard_is_negated", "?"),
        ("others_may_see", "?"),
        ("is_counted", "?"),
    ],
    align=True,
)

# Memory is sequentially consistent here, so these change nothing.
IGNORED_QUALIFIERS = {"uni", "volatile", "relaxed"}


class Registers:
    def __init__(self):
        self.count = len(SPECIAL_REGISTERS)
        self.constants = {}  # From a value to its register.

    def new(self):
        self.count += 1
        return self.count - 1

    def constant(self, value):
        value %= 2**64
        if value not in self.constants:
            self.constants[value] = self.new()
        return self.constants[value]


class Program:
    """`find_opcode` gives the address of the interpreter's function for a name, or None."""

    def __init__(self, module, kernel, find_opcode):
        self.module, self.kernel, self._find_opcode = module, kernel, find_opcode
        self.sizes = collections.Counter()  # The bytes used in each space.
        self.globals = []  # Arrays that hold the module's variables.
        self.source = []  # The instruction that each row of `code` came from.
        self.registers = Registers()
        self._rows, self._linked = [], {}
        self._module_symbols = {x.name: self._place(x, x.space) for x in module.variables}
        self.entry, places, _ = self._link(kernel)
        self.parameter_offsets = [offset for _, offset in places]
        self.code = np.array(self._rows, INSTRUCTION)

    def where(self, instruction):
        text = f"{instruction.opcode} {', '.join(instruction.operands)}".strip()
        return f"`{text}` at {self.module.filename}:{instruction.line}"

    def _place(self, variable, space):
        """Make room for a variable. Returns its space and its address there."""
        if space in ("global", "const"):
            memory = np.zeros(variable.size + variable.alignment, np.uint8)
            memory = memory[-memory.ctypes.data % variable.alignment :][: variable.size]
            memory[: len(variable.initial)] = list(variable.initial)
            self.globals.append(memory)
            return space, memory.ctypes.data
        offset = self.sizes[space] + -self.sizes[space] % variable.alignment
        self.sizes[space] = offset + variable.size
        return space, offset

    def _link(self, function):
        """Returns its first row, its parameters' places, and its return address's register."""
        if function.name in self._linked:
            return self._linked[function.name]
        own = "param" if function.is_kernel else "local"
        places = [self._place(parameter, own) for parameter in function.parameters]
        symbols = dict(zip((x.name for x in function.parameters), places, strict=True))
        symbols |= self._module_symbols
        symbols |= {
            x.name: self._place(x, x.space) for x in function.body.variables if x.space != "param"
        }
        code = in_meeting_order(function.body.code)
        # A callee gets lower addresses than its caller, so that lanes inside a call go first.
        for item in code:
            if not isinstance(item, str) and item.opcode.startswith("call"):
                arguments = [x for x in item.operands if x not in self.module.functions]
                symbols |= zip(arguments, self._link(self._callee(item))[1], strict=True)

        first, labels, instructions = len(self._rows), {}, []
        for item in code:
            if isinstance(item, str):
                labels[item] = first + len(instructions)
            else:
                instructions.append(item)
        scope = _Scope(self.registers, function, symbols, labels)
        for instruction in instructions:
            try:
                self._rows.append(self._encode(instruction, scope))
            except PtxError as error:
                raise PtxError(f"{self.where(instruction)}: {error}") from None
        self.source += instructions
        self._linked[function.name] = first, places, scope.return_address
        return self._linked[function.name]

    def _callee(self, call):
        for operand in call.operands:
            if operand in self.module.functions:
                return self.module.functions[operand]
        raise PtxError(f"{self.where(call)}: the callee is not in this file")

    def _encode(self, instruction, scope):
        name, *qualifiers = (
            x for x in instruction.opcode.split(".") if x not in IGNORED_QUALIFIERS
        )
        operands, window, offset, others_may_see = instruction.operands, 0, 0, False
        space = next((x for x in qualifiers if x in WINDOWS), "global")
        if name == "bra":
            registers, offset = [], scope.labels[operands[0]]
        elif name == "call":
            offset, _, return_address = self._link(self._callee(instruction))
            registers = [return_address]
        elif name == "ret":
            name, registers = "exit" if scope.function.is_kernel else name, [scope.return_address]
        elif name == "cvta":
            shift = -WINDOWS[space] if "to" in qualifiers else WINDOWS[space]
            name, qualifiers = "add", qualifiers[-1:]
            registers = [*map(scope.register, operands), self.registers.constant(shift)]
        elif name in ("ld", "st", "atom"):  # The address goes first.
            (address,) = (x for x in operands if x.startswith("["))
            base, _, displacement = address.strip("[]").partition("+")
            if space == "param":  # Those of a call are on the thread's stack.
                space = scope.symbols[base][0] if base in scope.symbols else scope.parameter_space
            qualifiers = [x for x in qualifiers if x not in WINDOWS]
            registers = [scope.register(x) for x in [base, *operands] if x != address]
            window, offset = WINDOWS[space], int(displacement or 0)
            others_may_see = name != "ld" and space == "global"
        else:
            registers = [*map(scope.register, operands)]
        execute = self._execute(".".join([name, *qualifiers]), len(registers))
        guard = scope.register(instruction.guard.lstrip("!")) if instruction.guard else -1
        registers += [0] * (OPERANDS - len(registers))
        negated = instruction.guard.startswith("!")
        # Moves are not counted as work, since ptxas removes most of them.
        is_counted = instruction.line > 0 and name != "mov"
        return execute, window, offset, registers, guard, negated, others_may_see, is_counted

    def _execute(self, opcode, operands):
        if re.fullmatch(r"(add|sub|mul)\.f(32|64)", opcode):
            raise PtxError(
                "it names no rounding, so ptxas may fuse it into a multiply-add. "
                "Build with -fmad=false"
            )
        execute = self._find_opcode(opcode, operands)
        if execute is None:
            raise PtxError(f"the runner does not know {opcode} with {operands} operands")
        return execute


class _Scope:
    """The names inside one function."""

    def __init__(self, registers, function, symbols, labels):
        self.function, self.symbols, self.labels = function, symbols, labels
        self.parameter_space = "param" if function.is_kernel else "local"
        self.return_address = registers.new()
        self._all = registers
        self._registers = {name: i for i, name in enumerate(SPECIAL_REGISTERS)}

    def register(self, operand):
        if operand in self._registers:
            return self._registers[operand]
        if operand in self.function.body.registers:
            return self._registers.setdefault(operand, self._all.new())
        if operand in self.symbols:
            return self._all.constant(self.symbols[operand][1])
        if re.fullmatch(r"0[fdx][\dA-F]+U?", operand, re.IGNORECASE):  # Floats are given as bits.
            return self._all.constant(int(operand[2:].rstrip("U"), 16))
        if re.fullmatch(r"-?\d+U?", operand):
            return self._all.constant(int(operand.rstrip("U")))
        raise PtxError(f"the runner does not know the operand {operand}")
