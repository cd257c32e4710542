"""PyTorch's elementwise operators, by name, in terms of the few ops that back ends evaluate."""

import math
from collections.abc import Callable
from functools import partial

from rapt.problem.errors import UnsupportedError
from rapt.problem.functions.expression import (
    Node,
    Operand,
    apply,
    cast,
    common_kind,
    compare,
    literal,
    where,
)

_MOST_FACTORS = 16


def add(a: Operand, b: Operand, *, alpha: Operand | None = None) -> Node:
    if common_kind(a, b) == "bool":
        return bitwise("or", a, b)
    return apply("add", a, b if alpha is None else mul(b, alpha))


def sub(a: Operand, b: Operand, *, alpha: Operand | None = None) -> Node:
    return apply("sub", a, b if alpha is None else mul(b, alpha))


def mul(a: Operand, b: Operand) -> Node:
    return bitwise("and", a, b) if common_kind(a, b) == "bool" else apply("mul", a, b)


def neg(x: Operand) -> Node:
    return mul(x, literal(-1, common_kind(x, least="i32")))


def bitwise(op: str, a: Operand, b: Operand) -> Node:
    if common_kind(a, b) == "f32":
        raise TypeError(f"bitwise {op} was given a float; it takes booleans and integers")
    return apply(op, a, b, least="bool")


def _logical(op: str, a: Operand, b: Operand) -> Node:
    return bitwise(op, cast(a, "bool"), cast(b, "bool"))


def invert(x: Node) -> Node:
    return bitwise("xor", x, literal(1 if x.kind == "bool" else -1, x.kind))


def real(op: str, x: Operand) -> Node:
    return apply(op, x, least="f32")


def constant(value: float) -> Node:
    return literal(value, "f32")


def _zero_like(x: Node) -> Node:
    return literal(0, x.kind)


def _is_negative(x: Node) -> Node:
    return compare("lt", x, _zero_like(x))


def reciprocal(x: Operand) -> Node:
    return apply("div", constant(1), x)


def true_divide(a: Operand, b: Operand) -> Node:
    """Exact on indices, whose quotients are often rounded down. A score takes the quicker way."""
    return mul(a, reciprocal(b)) if isinstance(a, Node) and a.has_score else apply("div", a, b, least="f32")


def _trunc(x: Node) -> Node:
    return where(_is_negative(x), _ceil(x), _floor(x)) if x.kind == "f32" else x


def _floor(x: Node) -> Node:
    return real("floor", x) if x.kind == "f32" else x


def _ceil(x: Node) -> Node:
    return neg(real("floor", neg(x))) if x.kind == "f32" else x


def _round(x: Node) -> Node:
    """Halves go to the even neighbour."""
    if x.kind != "f32":
        return x
    low = _floor(x)
    excess, half = sub(x, low), mul(low, constant(0.5))
    is_odd_tie = bitwise("and", compare("eq", excess, constant(0.5)), compare("ne", half, _floor(half)))
    return where(bitwise("or", compare("lt", constant(0.5), excess), is_odd_tie), add(low, constant(1)), low)


def _divide_truncating(a: Operand, b: Operand) -> tuple[Node, Node]:
    """The quotient and the remainder, with C's signs."""
    kind = common_kind(a, b, least="i32")
    if kind == "f32":
        quotient = _trunc(apply("div", a, b))
        return quotient, sub(a, mul(quotient, b))
    if isinstance(b, Node):  # it may be 0 in rows and keys that no request has
        b = where(cast(b, "bool"), b, literal(1, kind))
    elif b == 0:
        raise ZeroDivisionError("integer division by zero")
    quotient = apply("quotient", a, b)
    return quotient, sub(a, mul(quotient, b))


def _divide_flooring(a: Operand, b: Operand) -> tuple[Node, Node]:
    """With Python's signs."""
    kind = common_kind(a, b, least="i32")
    a, is_positive = cast(a, kind), not isinstance(b, Node) and b > 0
    if kind != "f32" and is_positive and isinstance(b, int) and b & (b - 1) == 0:
        quotient = apply("shr", a, literal(round(math.log2(b)), kind))
        remainder = apply("and", a, literal(b - 1, kind))
    else:
        quotient, remainder = _divide_truncating(a, b)
        if not (is_positive and a.is_count):
            is_off = _is_negative(remainder)
            if not is_positive:
                is_off = bitwise("and", cast(remainder, "bool"), bitwise("xor", is_off, _is_negative(cast(b, kind))))
            quotient, remainder = sub(quotient, cast(is_off, kind)), where(is_off, add(remainder, b), remainder)
    if is_positive and kind != "f32":
        quotient.is_count, remainder.is_count = a.is_count, True
    return quotient, remainder


def _div(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return true_divide(a, b)
    return {"floor": _divide_flooring, "trunc": _divide_truncating}[rounding_mode](a, b)[0]


def _shift(op: str, a: Operand, amount: Operand) -> Node:
    kind = common_kind(a, amount, least="i32")
    if kind == "f32":
        raise TypeError("a shift was given a float; it takes integers")
    last, amount = literal(31 if kind == "i32" else 63, kind), cast(amount, kind)
    fits = compare("eq", apply("and", amount, last), amount)
    shifted = apply(op, a, where(fits, amount, last))
    return shifted if op == "shr" else where(fits, shifted, literal(0, kind))


def _pow(base: Operand, exponent: Operand) -> Node:
    kind = common_kind(base, exponent, least="i32")
    if not isinstance(exponent, Node):
        if exponent == 0.5:
            return real("sqrt", base)
        if abs(exponent) <= _MOST_FACTORS and exponent == int(exponent) and (kind == "f32" or exponent >= 0):
            power, base = literal(1, kind), cast(base, kind)
            for _ in range(abs(int(exponent))):
                power = mul(power, base)
            return power if exponent >= 0 else reciprocal(power)
    if kind != "f32":
        if isinstance(base, Node) or base != 2:
            raise UnsupportedError(f"an integer power needs a base of 2 or an exponent from 0 to {_MOST_FACTORS}")
        return _shift("shl", literal(1, kind), exponent)
    if not isinstance(base, Node) and base == 2:
        return real("exp2", exponent)
    if not isinstance(base, Node) and base > 0:
        return _positive_power(cast(base, kind), cast(exponent, kind))
    base, exponent = cast(base, kind), cast(exponent, kind)
    # The branch that is not taken must stay finite, or its derivative would be NaN.
    size = _positive_power(where(cast(base, "bool"), real("abs", base), constant(1)), exponent)
    parity = _divide_flooring(exponent, 2.0)[1]
    signed = where(cast(parity, "bool"), where(compare("eq", parity, constant(1)), neg(size), math.nan), size)
    of_zero = where(_is_negative(exponent), math.inf, where(compare("eq", exponent, constant(1)), base, constant(0)))
    is_zero = bitwise("and", compare("eq", base, constant(0)), cast(exponent, "bool"))
    return where(is_zero, of_zero, where(_is_negative(base), signed, size))


def _positive_power(base: Node, exponent: Node) -> Node:
    """The whole part of a small exponent is multiplied out, so that powers of integers can be compared."""
    if base.has_score or exponent.has_score:
        return real("exp2", mul(exponent, real("log2", base)))
    is_small = bitwise("and", compare("le", constant(0), exponent), compare("lt", exponent, constant(_MOST_FACTORS)))
    whole, power = cast(where(is_small, exponent, constant(0)), "i32"), constant(1)
    for bit in (8, 4, 2, 1):
        power = mul(mul(power, power), where(cast(apply("and", whole, literal(bit, "i32")), "bool"), base, constant(1)))
    return mul(power, real("exp2", mul(sub(exponent, whole), real("log2", base))))


def _is_nan(x: Node) -> Node:
    return compare("ne", x, x)


def _extremum(is_max: bool, a: Operand, b: Operand) -> Node:
    """A tie gives the first, and a NaN in either gives NaN."""
    kind = common_kind(a, b)
    a, b = cast(a, kind), cast(b, kind)
    keeps = compare("le", b, a) if is_max else compare("le", a, b)
    return where(bitwise("or", keeps, _is_nan(a)) if kind == "f32" else keeps, a, b)


def _shared_extremum(is_max: bool, input: Operand, other: Operand) -> Node:
    """A tie shares the gradient."""
    first = _extremum(is_max, input, other)
    if first.kind != "f32":
        return first
    return where(compare("eq", input, other), add(mul(input, constant(0.5)), mul(other, constant(0.5))), first)


def _clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    x = x if min is None else _extremum(True, x, min)
    return x if max is None else _extremum(False, x, max)


def _where(condition: Operand, input: Operand, other: Operand) -> Node:
    if common_kind(condition) != "bool":
        raise TypeError("where was given a condition that is not boolean")
    if not (isinstance(input, Node) or isinstance(other, Node)) and common_kind(input, other) == "i32":
        input = cast(input, "i64")  # as PyTorch does with two Python integers
    return where(cast(condition, "bool"), input, other)


def sign(x: Node) -> Node:
    return sub(cast(compare("lt", _zero_like(x), x), common_kind(x, least="i32")), _is_negative(x))


def _sigmoid(x: Node) -> Node:
    """Not by tanh, which rounds small results to 0."""
    small = real("exp", where(_is_negative(x), x, neg(x)))
    return apply("div", where(_is_negative(x), small, constant(1)), add(small, constant(1)))


def _near_zero(x: Node, coefficients: list[float], elsewhere: Node) -> Node:
    """The series c0 x + c1 x^2 + ..., where `elsewhere` would lose its digits to a sum with 1."""
    is_near = compare("lt", real("abs", x), constant(0.125))
    near, series = where(is_near, x, constant(0)), constant(0)
    for coefficient in reversed(coefficients):
        series = mul(add(series, constant(coefficient)), near)
    return where(is_near, series, elsewhere)


def _log1p(x: Node) -> Node:
    return _near_zero(x, [(-1) ** n / (n + 1) for n in range(7)], real("log", add(x, constant(1))))


def _expm1(x: Node) -> Node:
    return _near_zero(x, [1 / math.factorial(n + 1) for n in range(5)], sub(real("exp", x), constant(1)))


def _softplus(x: Node, beta: float = 1.0, threshold: float = 20.0) -> Node:
    scaled = mul(x, float(beta))
    smooth = _log1p(real("exp", _clamp(scaled, None, threshold)))
    return where(compare("lt", threshold, scaled), x, true_divide(smooth, beta))


def _gelu(x: Node, approximate: str = "none") -> Node:
    cubic = mul(add(x, mul(_pow(x, 3), constant(0.044715))), constant(math.sqrt(2 / math.pi)))
    curve = real("tanh", cubic) if approximate == "tanh" else real("erf", mul(x, constant(math.sqrt(0.5))))
    return mul(mul(x, constant(0.5)), add(curve, constant(1)))


def _leaky_relu(x: Node, negative_slope: float = 0.01, inplace: bool = False) -> Node:
    return where(compare("le", x, _zero_like(x)), mul(x, negative_slope), x)


def _abs(x: Node) -> Node:
    return apply("abs", x)


_BY_NAMES: dict[str, Callable[..., Node]] = {
    "add": add,
    "sub subtract": sub,
    "rsub": lambda a, b: sub(b, a),
    "mul multiply": mul,
    "neg negative": neg,
    "pos positive clone contiguous": lambda x: x,
    "detach": lambda x: Node("detach", x.kind, None, x),
    "abs absolute": _abs,
    "sign sgn": sign,
    "truediv true_divide": true_divide,
    "div divide": _div,
    "floordiv floor_divide": lambda a, b: _divide_flooring(a, b)[0],
    "mod remainder": lambda a, b: _divide_flooring(a, b)[1],
    "fmod": lambda a, b: _divide_truncating(a, b)[1],
    "reciprocal": reciprocal,
    "pow": _pow,
    "square": lambda x: mul(x, x),
    "lt less": partial(compare, "lt"),
    "le less_equal": partial(compare, "le"),
    "gt greater": lambda a, b: compare("lt", b, a),
    "ge greater_equal": lambda a, b: compare("le", b, a),
    "eq": partial(compare, "eq"),
    "ne not_equal": partial(compare, "ne"),
    **{f"{op} bitwise_{op}": partial(bitwise, op) for op in ("and", "or", "xor")},
    **{f"logical_{op}": partial(_logical, op) for op in ("and", "or", "xor")},
    "invert bitwise_not": invert,
    "logical_not": lambda x: invert(cast(x, "bool")),
    "lshift bitwise_left_shift": partial(_shift, "shl"),
    "rshift bitwise_right_shift": partial(_shift, "shr"),
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, cast(value, x.kind), x),
    "maximum max": partial(_shared_extremum, True),
    "minimum min": partial(_shared_extremum, False),
    "clamp clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "floor": _floor,
    "ceil": _ceil,
    "trunc fix": _trunc,
    "round": _round,
    **{op: partial(real, op) for op in ("exp", "exp2", "log", "log2", "sqrt", "sin", "cos", "tanh", "erf")},
    "expm1": _expm1,
    "log1p": _log1p,
    "log10": lambda x: true_divide(real("log", x), constant(math.log(10))),
    "rsqrt": lambda x: reciprocal(real("sqrt", x)),
    "tan": lambda x: true_divide(real("sin", x), real("cos", x)),
    "sigmoid": _sigmoid,
    "log_sigmoid": lambda x: neg(_softplus(neg(x))),
    "softplus": _softplus,
    "relu": lambda x, inplace=False: where(compare("le", x, _zero_like(x)), _zero_like(x), x),
    "leaky_relu": _leaky_relu,
    "silu": lambda x, inplace=False: mul(x, _sigmoid(x)),
    "gelu": _gelu,
    "isnan": _is_nan,
    "isinf": lambda x: compare("eq", real("abs", x), math.inf),
    "isfinite": lambda x: compare("lt", real("abs", x), math.inf),
}
OPERATORS = {name: operator for names, operator in _BY_NAMES.items() for name in names.split()}
