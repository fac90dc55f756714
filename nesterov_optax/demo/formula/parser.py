"""Reads a formula by recursive descent: a sum of products of signed powers."""

from nesterov_optax.demo.errors import UsageError
from nesterov_optax.demo.formula.expression import FUNCTIONS, OF_TWO, Expression
from nesterov_optax.demo.formula.tokens import tokens

_LONGEST = 1000  # characters
_CLOSING = {"(": ")", "[": "]", "{": "}", "|": "|"}
_END = "the end"


def parse(text: str) -> Expression:
    """Raises a `UsageError` that names the mistake."""
    return _read(_tokens(text))


def parse_function(text: str) -> tuple[Expression, list[str]]:
    """A formula and its variables. A heading such as J(w, b) = gives their order."""
    body = _tokens(text)
    end = body.index("=") if "=" in body else -1
    heading, formula = body[: max(end, 0)], _read(body[end + 1 :])
    declared = [name for name in heading[2:-1] if name != ","]
    is_name = [isinstance(x, str) and x[0].isalpha() for x in (*heading[:1], *declared)]
    if heading and not (all(is_name) and heading[1:2] + heading[1:][-1:] in ([], ["(", ")"])):
        raise UsageError("only a name, as in J(x, y), may stand before '='")
    names = formula.variables
    for name in names:
        stem = name.rstrip("0123456789")
        if stem != name and not {f"{stem}0", f"{stem}1"} & set(names):  # as pasted from a PDF
            power = f"{stem}^{name[len(stem) :]}"
            raise UsageError(f"it has {name} but no {stem}1. For a power, write {power}")
        if declared and name not in declared and stem not in declared:
            raise UsageError(f"{name} is not an argument of {heading[0]}. Put in its number")
    is_listed = set(names) <= set(declared)
    return formula, [*dict.fromkeys(map(str, declared))] if is_listed and names else names


def _tokens(text: str) -> list[str | float]:
    if len(text) > _LONGEST:
        raise UsageError(f"it is longer than {_LONGEST:,} characters")
    return tokens(text)


def _read(tokens: list[str | float]) -> Expression:
    reader = _Reader(tokens)
    try:
        expression = reader.sum()
        str(expression)  # which recurses the deepest
    except RecursionError:
        raise UsageError("it is nested too deeply") from None
    reader.expect(_END)
    return expression


class _Reader:
    def __init__(self, tokens: list[str | float]) -> None:
        self._tokens, self._place = [*tokens, _END], 0
        self._closing = [_END]  # of each bracket that is open

    @property
    def _next(self) -> str | float:
        return self._tokens[self._place]

    def _peek(self, offset: int) -> str | float:
        return self._tokens[min(self._place + offset, len(self._tokens) - 1)]

    def _take(self) -> str | float:
        self._place += 1
        return self._tokens[self._place - 1]

    def _mistake(self, wanted: str) -> UsageError:
        after = f" after {_shown(self._tokens[self._place - 1])}" if self._place else ""
        is_decimal = self._next == "," and isinstance(self._peek(-1), float)
        hint = ". A decimal is written as 0.5" * is_decimal
        return UsageError(f"expected {wanted}{after}, but found {_shown(self._next)}{hint}")

    def expect(self, token: str) -> None:
        if self._next != token:
            raise self._mistake("a sign such as + or *" if token == _END else repr(token))
        self._take()

    def _is_at_factor(self) -> bool:
        """Whether one follows with no sign, as y does in 2y."""
        token = self._next
        if isinstance(token, float) or token in (_END, self._closing[-1]):
            return False
        return token in _CLOSING or token[0].isalpha() or token == "⅟"

    def _is_at_name(self) -> bool:
        return self._is_at_factor() and self._next not in (*FUNCTIONS, *_CLOSING)

    def _is_at_divisor(self) -> bool:
        return self._next == "/" and isinstance(self._peek(1), float)

    def _refuse_call(self) -> None:
        """A lone number or name in brackets is no factor: f(x), x(1), or an equation's (3.1)."""
        before, inside = self._peek(-1), self._peek(1)
        is_call = isinstance(inside, float) or str(before)[0].isalpha()
        if self._next == "(" and self._peek(2) == ")" and is_call:
            raise UsageError(
                f"it is not clear what {_shown(inside)} in brackets means after {_shown(before)}."
                " Write a product with *, and an entry as x1"
            )

    def sum(self) -> Expression:
        total = self._product()
        while self._next in ("+", "-"):
            total = Expression(self._take(), (total, self._product()))
        return total

    def _product(self) -> Expression:
        product, has_divided = self._signed(), False
        while self._next in ("*", "/") or self._is_at_factor():
            if has_divided and self._is_at_factor():
                raise UsageError(f"it is not clear what {product} divides by. Add brackets or a *")
            self._refuse_call()
            sign, factor = "*" if self._is_at_factor() else self._take(), self._signed()
            last = product.parts[-1] if product.head == "negative" else product
            # In 1/2 x², everyone means a half.
            has_divided = sign == "/" and not all(isinstance(x.head, float) for x in (last, factor))
            product = Expression(sign, (product, factor))
        return product

    def _signed(self) -> Expression:
        if self._next not in ("+", "-"):
            return self._raised(self._atom())
        return self._signed() if self._take() == "+" else Expression("negative", (self._signed(),))

    def _raised(self, base: Expression) -> Expression:
        if self._next != "^":
            return base
        self._take()
        is_bare, power = self._next not in _CLOSING, Expression("^", (base, self._signed()))
        exponent = power.parts[1]
        if exponent.head == "T":
            raise UsageError("it has a transposed vector. Write out its entries, as x1^2 + x2^2")
        # e^2x, e^xy, e^-x^2/2 and x^1/2, but not x^2y, e^x sin x or x^2/2.
        goes_on = self._is_at_name() if exponent.variables else self._is_at_factor()
        is_open = base.head == "e" or exponent.head == 1
        if is_bare and is_open and (goes_on or self._is_at_divisor()):
            raise UsageError(f"it is not clear where the exponent of {power} ends. Add brackets")
        return power

    def _atom(self) -> Expression:
        token = self._next
        if token in _CLOSING:
            (inner,) = self._bracketed(1)
            return Expression("abs", (inner,)) if token == "|" else inner
        if not isinstance(token, float) and not self._is_at_factor():
            raise self._mistake("a number, a name or a bracket")
        self._take()
        if token == "⅟":  # LaTeX's \frac
            return Expression("/", (self._atom(), self._atom()))
        return self._call(str(token)) if token in FUNCTIONS else Expression(token)

    def _bracketed(self, count: int) -> tuple[Expression, ...]:
        if self._next not in _CLOSING:
            raise self._mistake("a bracket")
        self._closing.append(_CLOSING[str(self._take())])
        parts = [self.sum()]
        while len(parts) < count:
            self.expect(",")
            parts.append(self.sum())
        self.expect(self._closing.pop())
        return tuple(parts)

    def _call(self, name: str) -> Expression:
        if self._next == "^":  # sin²x
            self._take()
            exponent = self._atom()
            if not isinstance(exponent.head, float):
                raise UsageError(f"{name}^({exponent}) is not clear. Put the power after {name}(…)")
            return Expression("^", (self._call(name), exponent))
        if name in OF_TWO or self._next in ("(", "[", "{"):
            return Expression(name, self._bracketed(2 if name in OF_TWO else 1))
        argument = self._signed()
        while name != "sqrt" and not argument.variables and self._is_at_name():  # sin 2πx
            argument = Expression("*", (argument, self._signed()))
        if self._is_at_name() or (argument.variables and self._is_at_divisor()):
            raise UsageError(f"it is not clear where the argument of {name} ends. Add brackets")
        return Expression(name, (argument,))


def _shown(token: str | float) -> str:
    return _END if token == _END else repr(f"{token:g}" if isinstance(token, float) else token)
