"""JAX's elementwise operations, as instructions on vectors."""

import numpy as np

from jaxoffpac.backend.native import keys
from jaxoffpac.backend.native.code import BOOL, Code, Vector, filled
from jaxoffpac.backend.native.programs import Unsupported

# For floats, signed integers and unsigned ones.
INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "add_any": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "gt": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    "ge": ("fcmp oge", "icmp sge", "icmp uge"),
}
SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}
INTRINSICS = "sqrt", "floor", "ceil", "exp", "log", "pow", "sin", "cos", "round", "roundeven"
OTHERS = "max", "min", "abs", "neg", "select_n", "convert_element_type", "bitcast_convert_type"
ELEMENTWISE = frozenset((*INSTRUCTIONS, *SHIFTS, *INTRINSICS, *OTHERS, "random_fold_in"))


def compute(code: Code, name: str, dtype: np.dtype, *operands: Vector) -> Vector:
    """The operation `name`, whose result has the type `dtype`."""
    x, y, real = operands[0], operands[-1], operands[0].dtype.kind == "f"
    match name:
        case "convert_element_type":
            return convert(code, x, dtype)
        case "bitcast_convert_type" if dtype.itemsize == x.dtype.itemsize:
            return code.cast("bitcast", x, dtype)
        case "select_n" if x.dtype == BOOL and len(operands) == 3:
            return code.select(x, y, operands[1])
        case "random_fold_in":
            return keys.fold_in(code, x, y)
        case "neg":
            return compute(code, "sub", dtype, filled(-0.0, x), x)
        case "abs":
            return code.call(f"fabs.{x.suffix}", x, x) if real else _absolute(code, x)
        case "max" | "min":
            beyond = compute(code, "gt" if name == "max" else "lt", BOOL, x, y)
            extreme = code.select(beyond, x, y)
            return _or_nan(code, extreme, x) if real else extreme
        case "div" | "rem" if not real:
            return _divide(code, name, x, y)
        case _ if name in SHIFTS:
            return _shift(code, SHIFTS[name], x, y)
        case _ if name in INSTRUCTIONS and x.dtype == y.dtype:
            result = code.binary(_instruction(name, x.dtype), x, y)
            if result.dtype == dtype:
                return result
        case _ if name in INTRINSICS and real:
            return code.call(f"{name}.{x.suffix}", x, *(convert(code, z, dtype) for z in operands))
    raise Unsupported(name)


def multiply_add(code: Code, *operands: Vector) -> Vector:
    """x y + z with one rounding, where the processor can. LLVM is not left to choose the places."""
    return code.call(f"fmuladd.{operands[0].suffix}", operands[0], *operands)


def convert(code: Code, x: Vector, dtype: np.dtype) -> Vector:
    like, wider = x._replace(dtype=dtype), dtype.itemsize > x.dtype.itemsize or x.dtype == BOOL
    if like.type == x.type:
        return like
    if dtype == BOOL:
        return compute(code, "ne", BOOL, x, filled(0, x))
    match x.dtype.kind, dtype.kind:
        case "f", "f":
            return code.cast("fpext" if wider else "fptrunc", x, dtype)
        case "f", kind:
            sign = "s" if kind == "i" else "u"
            return code.call(f"fpto{sign}i.sat.{like.suffix}.{x.suffix}", like, x)
        case kind, "f":
            return code.cast("sitofp" if kind == "i" else "uitofp", x, dtype)
        case kind, _:
            return code.cast(("sext" if kind == "i" else "zext") if wider else "trunc", x, dtype)


def _instruction(name: str, dtype: np.dtype) -> str:
    return INSTRUCTIONS[name][{"f": 0, "i": 1}.get(dtype.kind, 2)]


def _or_nan(code: Code, vector: Vector, other: Vector) -> Vector:
    """`vector`, but NaN where `other` is: a float with every bit set is one."""
    bits = np.dtype(f"i{vector.dtype.itemsize}")
    missing = code.cast("sext", code.binary("fcmp uno", other, other), bits)
    return code.cast(
        "bitcast", code.binary("or", code.cast("bitcast", vector, bits), missing), vector.dtype
    )


def _absolute(code: Code, x: Vector) -> Vector:
    return compute(code, "max", x.dtype, x, compute(code, "neg", x.dtype, x))


def _divide(code: Code, name: str, x: Vector, y: Vector) -> Vector:
    """With XLA's results where the processor would trap: over 0, and the least integer over -1."""
    zero = trap = code.binary("icmp eq", y, filled(0, y))
    if x.dtype.kind == "i":
        least = code.binary("icmp eq", x, filled(np.iinfo(x.dtype).min, x))
        overflow = code.binary("and", least, code.binary("icmp eq", y, filled(-1, y)))
        trap = code.binary("or", zero, overflow)
    result = code.binary(_instruction(name, x.dtype), x, code.select(trap, filled(1, y), y))
    return code.select(zero, filled(-1, x) if name == "div" else x, result)


def _shift(code: Code, instruction: str, x: Vector, places: Vector) -> Vector:
    """XLA shifts every bit out where LLVM leaves the result undefined."""
    last = filled(8 * x.dtype.itemsize - 1, places)
    beyond = code.binary("ashr", x, last) if instruction == "ashr" else filled(0, x)
    within = code.binary("icmp ule", places, last)
    return code.select(within, code.binary(instruction, x, places), beyond)
