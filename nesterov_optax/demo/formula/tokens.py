"""Splits a formula into numbers, names and signs, whichever way each was written."""

import itertools
import re
import unicodedata

from nesterov_optax.demo.errors import UsageError
from nesterov_optax.demo.formula.expression import FUNCTIONS

_GREEK = {"theta": "θ", "alpha": "α", "beta": "β", "phi": "φ", "omega": "ω", "pi": "π"}
# In order, after Unicode's normalization.
_REWRITES = {
    r"^\s*\{\\displaystyle(.*)\}\s*$": r"\1",
    r"\\(?:math[a-z]+|operatorname|text|boldsymbol)\s*\{([^{}]*)\}": r" \1",
    r"\\(left|right|[bB]igg?[lr]?|displaystyle)\b|\\[,;! ]|\$|[\u200b\u2061\u2062]": " ",
    r"\b(np|jnp|numpy|math)\.": " ",
    r"\\[lr]?vert\b": "|",
    r"\\(cdot|times)|[×·⋅∙∗•]": "*",
    r"\\[dt]?frac\s*([0-9a-z])(?:\s*([0-9a-z]))?": r" ⅟ {\1} \2 ",  # \frac12
    r"\\[dt]?frac": " ⅟ ",
    r"\*\*": "^",
    r"[−–—‐]": "-",
    r":=|≔": "=",
    r"[÷⁄∕]": "/",
    r"√": " sqrt ",
    r"(?<=[^\W\d])(?:_\{(\d+)\}|_(\d+)|\[(\d+)\])": r"\1\2\3",
    r"\bE(?=\^[-(]*[^\W\d])": "e",  # Wolfram's
}
_TOKEN = re.compile(
    r"(?P<number>([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?)"
    r"|(?P<word>[^\W\d_⅟]+[0-9]*)(?P<call>(?=\())?|(?P<sign>[-+*/^()\[\]{}|,=⅟])|(?P<other>\S)"
)


def tokens(text: str) -> list[str | float]:
    runs = itertools.groupby(text, lambda x: unicodedata.decomposition(x).startswith("<super>"))
    text = "".join(("^({})" if is_raised else "{}").format("".join(x)) for is_raised, x in runs)
    text = re.sub(r"([0-9]*)([¼-¾⅐-⅞])", lambda m: f"({m[1] and m[1] + '+'}{m[2]})", text)
    text = unicodedata.normalize("NFKC", text)
    for pattern, replacement in _REWRITES.items():
        text = re.sub(pattern, replacement, text)
    text = re.sub(r"\\([a-zA-Z]+)", _command, text)
    found: list[str | float] = []
    for match in _TOKEN.finditer(text):
        if match["other"]:
            raise UsageError(f"it has the sign {match[0]!r}, which is not part of a formula")
        if match["word"]:
            found += _names(match["word"], is_called=match["call"] is not None)
        else:
            found.append(match["sign"] or float(match["number"]))
    return found


def _command(match: re.Match[str]) -> str:
    """One of LaTeX's that names a function or a Greek letter."""
    if match[1] in FUNCTIONS:
        return f" {match[1]}"
    letter = match[1].removeprefix("var").replace("ambda", "amda")  # as Unicode spells it
    try:
        return " " + unicodedata.lookup(f"GREEK SMALL LETTER {letter.upper()}")
    except KeyError:
        raise UsageError(f"{match[0]} is not a known function or letter") from None


def _names(word: str, is_called: bool) -> list[str]:
    """Those that a word runs together, as xy and sinx do."""
    if word.lower() in FUNCTIONS:
        return [word.lower()]
    word = re.sub("|".join(_GREEK), lambda m: _GREEK[m[0].lower()], word, flags=re.IGNORECASE)
    letters = re.findall(r"\D[0-9]*", word)
    if len(letters) == 1 or all(x[0] in "xyz" or not x.isascii() for x in letters):
        return letters
    for name in sorted(FUNCTIONS, key=len, reverse=True):
        before, found, after = word.partition(name)
        if found and re.fullmatch(r"\D?", before) and re.fullmatch(r"([^\d][0-9]*)?", after):
            if is_called and (after or (before not in "xyz" and before.isascii())):
                break
            return [part for part in (before, name, after) if part]
    if is_called:
        raise UsageError(f"{word} is not a known function. These are: {', '.join(FUNCTIONS)}")
    if word.lower().startswith(tuple(FUNCTIONS)):
        raise UsageError(f"{word} begins as a function does. Put its argument in brackets")
    return letters if len(letters) == 2 else [word]
