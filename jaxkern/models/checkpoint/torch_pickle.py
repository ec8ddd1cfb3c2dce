"""Bounds the work that a pickle can ask for, before it is loaded.

A pickle may refer to an object any number of times, so a small one can describe a huge structure,
which hashing or copying it would walk in full. This follows the pickle's stack without building
anything, and counts each reference as a copy of its target.
"""

import pickletools
from dataclasses import dataclass
from itertools import pairwise

MAX_BYTES = 64 << 20
MAX_DEPTH = 100
MAX_UNUSUAL_KEYS = 4096  # strings hash at random, but others can be chosen to collide

_USUAL_KEYS = {"BINUNICODE", "SHORT_BINUNICODE", "UNICODE", "BININT", "BININT1", "BININT2", "NONE"}
_EXTENDING = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}
# Which of the objects that an opcode takes are hashed.
_KEYS = {
    "SETITEM": slice(1, None, 2),
    "SETITEMS": slice(1, None, 2),
    "DICT": slice(0, None, 2),
    "ADDITEMS": slice(1, None),
    "FROZENSET": slice(0, None),
}


@dataclass(slots=True)
class _Object:
    size: int  # in bytes of pickle
    depth: int = 0
    is_usual_key: bool = False


def check_pickle(data: bytes) -> None:
    """Raises `ValueError` if `data` is past a limit. If it is damaged, it may raise anything."""
    stack: list[_Object] = []
    marks: list[int] = []
    memo: dict[int, _Object] = {}
    total, unusual_keys = len(data), 0
    # The last opcode, STOP, has no effect.
    for (opcode, argument, start), (*_, end) in pairwise(pickletools.genops(data)):
        name = opcode.name
        if name == "MARK":
            marks.append(len(stack))
        elif name.endswith(("PUT", "MEMOIZE")):
            index = len(memo) if argument is None else argument
            if index > len(data):  # the unpickler would allocate that many
                raise ValueError("its index of tensors is damaged")
            memo[index] = stack[-1]
        elif name.endswith(("GET", "DUP")):
            stack.append(stack[-1] if argument is None else memo[argument])
            total += stack[-1].size
        elif name == "POP" and marks and marks[-1] == len(stack):
            marks.pop()
        else:
            taken = _pop_arguments(opcode, stack, marks)
            unusual_keys += sum(not key.is_usual_key for key in taken[_KEYS.get(name, slice(0))])
            if opcode.stack_after:
                stack.append(_make(name, (end or 0) - (start or 0), taken))
        if total > MAX_BYTES:
            raise ValueError(
                f"its index of tensors is over the limit of {MAX_BYTES >> 20} MiB, counting each "
                "reference as a copy"
            )
        if unusual_keys > MAX_UNUSUAL_KEYS:
            raise ValueError(
                f"it is over the limit of {MAX_UNUSUAL_KEYS} keys that are neither strings nor "
                "32-bit integers"
            )


def _pop_arguments(
    opcode: pickletools.OpcodeInfo, stack: list[_Object], marks: list[int]
) -> list[_Object]:
    if pickletools.markobject in opcode.stack_before:
        first = marks.pop() - opcode.stack_before.index(pickletools.markobject)
    else:
        first = len(stack) - len(opcode.stack_before)
    taken = stack[first:]
    del stack[first:]
    return taken


def _make(opcode: str, size: int, taken: list[_Object]) -> _Object:
    result = taken.pop(0) if opcode in _EXTENDING else _Object(size, 0, opcode in _USUAL_KEYS)
    for item in taken:
        result.size += item.size
        result.depth = max(result.depth, item.depth + 1)
    if result.depth > MAX_DEPTH:
        raise ValueError(f"its contents nest deeper than the limit of {MAX_DEPTH}")
    return result
