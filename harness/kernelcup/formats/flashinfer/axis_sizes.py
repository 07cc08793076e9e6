"""The size of an axis that is given as arithmetic over the others."""

import ast
import operator
from collections.abc import Callable, Mapping

MAX_SIZE = 2**63 - 1
MAX_EXPRESSION_CHARACTERS = 400

_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    # Any larger power is too large as well, and would take for ever.
    ast.Pow: lambda base, exponent: base ** min(exponent, 64),
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def evaluate_size(expression: str, sizes: Mapping[str, int]) -> int:
    """Runs no code. Raises `ValueError` for anything that does not come to a size."""
    if len(expression) > MAX_EXPRESSION_CHARACTERS:
        raise ValueError(f"an expression may have {MAX_EXPRESSION_CHARACTERS} characters")
    try:
        value = _evaluate(ast.parse(expression.strip(), mode="eval").body, sizes)
        if value < 0 or value != int(value):
            raise ValueError(f"it comes to {value}")
    except (SyntaxError, ArithmeticError, TypeError, ValueError) as error:
        raise ValueError(f"`{expression}` is not a size: {error}") from None
    return int(value)


def _evaluate(node: ast.expr, sizes: Mapping[str, int]) -> float:
    match node:
        case ast.Constant(int() | float() as number):
            value = number
        case ast.Name(name) if name in sizes:
            value = sizes[name]
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            value = _OPERATORS[type(operation)](_evaluate(left, sizes), _evaluate(right, sizes))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_evaluate(operand, sizes))
        case _:
            raise ValueError(f"`{ast.unparse(node)}` is neither arithmetic nor an earlier axis")
    if abs(value) > MAX_SIZE:
        raise ValueError("it is too large")
    return value
