"""What a function's bytecode tells about it, even if there is no source file."""

import dis
import functools
import sys
from types import CodeType


@functools.lru_cache(maxsize=512)
def loops_of(code: CodeType) -> list[tuple[int, int]]:
    """The first and last offset of each loop, outermost first."""
    ends: dict[int, int] = {}
    for it in dis.get_instructions(code):
        if it.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
            break  # handlers come last, and jump back into code that is no loop
        if it.opname == "FOR_ITER":
            ends[it.offset] = max(ends.get(it.offset, 0), it.argval - 1)
        elif "JUMP_BACKWARD" in it.opname and "NO_INTERRUPT" not in it.opname:
            ends[it.argval] = max(ends.get(it.argval, 0), it.offset)
    return sorted(ends.items())


@functools.lru_cache(maxsize=512)
def drops_the_result(code: CodeType, call: int) -> bool:
    """Whether the call at that offset is a statement of its own."""
    after = next((it for it in dis.get_instructions(code) if it.offset > call), None)
    return after is not None and after.opname == "POP_TOP"
