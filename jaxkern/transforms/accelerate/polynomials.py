"""Small polynomials in x and in functions of x, in one form however they were written."""

import math
from collections import defaultdict
from functools import reduce
from typing import Any

# Sorted pairs of a monomial and its coefficient. A monomial is a sorted tuple of factors, each the
# name of a function and the polynomial that it takes.
Polynomial = tuple[tuple[Any, float], ...]

X: Polynomial = (((("x", ()),), 1.0),)
MAX_TERMS, MAX_DEGREE = 6, 4


class Unknown(Exception):
    """The expression is too large, or of another kind, to be an activation."""


def constant(number: float) -> Polynomial:
    return (((), float(number)),) if number else ()


def add(*terms: Polynomial) -> Polynomial:
    totals: dict[Any, float] = defaultdict(float)
    for monomial, coefficient in (pair for each in terms for pair in each):
        totals[monomial] += coefficient
    if len(totals) > MAX_TERMS or any(len(monomial) > MAX_DEGREE for monomial in totals):
        raise Unknown
    return tuple(sorted(pair for pair in totals.items() if pair[1]))


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    return add(tuple((tuple(sorted(m + n)), c * d) for m, c in a for n, d in b))


def scaled(a: Polynomial, factor: float) -> Polynomial:
    return multiply(a, constant(factor))


def function(name: str, a: Polynomial) -> Polynomial:
    return ((((name, a),), 1.0),)


def erf(a: Polynomial) -> Polynomial:
    sign = math.copysign(1, a[0][1]) if a else 1
    return scaled(function("erf", scaled(a, sign)), sign)


def reciprocal(a: Polynomial) -> Polynomial:
    return constant(1 / a[0][1]) if len(a) == 1 and not a[0][0] else function("reciprocal", a)


def power(a: Polynomial, exponent: Any) -> Polynomial:
    if exponent not in (-1, 1, 2, 3):
        raise Unknown
    return reciprocal(a) if exponent < 0 else reduce(multiply, [a] * int(exponent))


def slope(a: Polynomial) -> float | None:
    """If it is a multiple of x."""
    return 0 if not a else a[0][1] if len(a) == 1 and a[0][0] == X[0][0] else None


def is_close(a: Any, b: Any, tolerance: float) -> bool:
    """Round coefficients in `b` must be met exactly, since no dtype would have rounded them."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(
            is_close(*pair, tolerance) for pair in zip(a, b, strict=True)
        )
    if isinstance(a, float) and isinstance(b, float) and b not in (1, -1, 0.5):
        return math.isclose(a, b, rel_tol=tolerance)
    return a == b
