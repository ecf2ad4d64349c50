"""Ads as plain dicts: lower-case names, evaluated values, and nothing for what is undefined.

Parsing a whole job ad with `classad2` takes several times as long as all else that a report does with it.
So only the wanted lines are read, and their literals are read as JSON. `classad2` reads the rest.
"""

from __future__ import annotations

import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain, compress, groupby
from operator import itemgetter
from typing import Any, NamedTuple

import classad2
import msgspec

from condor_gpu_monitor.common.attributes import declared
from condor_gpu_monitor.common.attributes.reading import number
from condor_gpu_monitor.common.errors import UserError

Ad = dict[str, Any]

# An expression that has no value outside a match is kept under its name and this, as condor_adstash does.
UNEVALUATED = "_expr"
# One ad has one value of each, however often it repeats others.
_IDENTITY = "globaljobid", "clusterid", "procid", "owner"
_KEYWORDS = "true", "false", "undefined", "error", "is", "isnt", "currenttime"
_DETAIL = declared.DETAIL.key

_decode = msgspec.json.Decoder().decode
JSON_ERRORS = msgspec.MsgspecError, ValueError, RecursionError
_ANY_LINE = re.compile(r"^[ \t]*(\w+)[ \t]*=[ \t]*(.+)", re.ASCII | re.MULTILINE)
_USUAL_LINE = re.compile(r"\n(\w+) = (.*)", re.ASCII)
_REST_OF_LINE = ".*+" if sys.version_info >= (3, 11) else ".*"  # It is faster without backtracking.
_JSON_EXPRESSION = re.compile(r"/Expr\((.*)\)/", re.DOTALL)
# Older bindings raise built-in exceptions, and have no ClassAdException. Listing a name that is not
# UTF-8 raises SystemError.
_CLASSAD_ERRORS = (
    getattr(classad2, "ClassAdException", ValueError),
    ValueError,
    RuntimeError,
    TypeError,
    SystemError,
)

# Compiling a layout costs as much as it saves on a hundred ads, so only a common one gets compiled.
MISSES_PER_LAYOUT = 250
MOST_LAYOUT_LINES = 500
LAYOUTS_TRIED = 3  # on one ad

# The limits on an expression that is evaluated.
MOST_CHARACTERS = 256 * 1024
MOST_TERMS = 500  # names and operators, with those of each attribute that it names

_STRING = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)
_DEFINITION = re.compile(r"\b([a-z_]\w*)\s*=(?![=?!])")
_LITERAL = re.compile(r"\b(?:\d+(?:\.\d*)?(?:e[+-]?\d+)?|true|false|undefined)\b")
_TERM = re.compile(r"\w+|[^\w\s;,)\]}]")
# These evaluate text, run a pattern, or make a result far larger than their arguments.
_UNBOUNDED = re.compile(r"eval\w*|\w*regexp\w*|replace(?:all)?|countmatches|debug|'")


def needed_for(name: str, source_of: Callable[[str], str | None]) -> set[str] | None:
    """The lower-case `name` and the attributes that evaluating it reads; None if that isn't safe.

    Owners write their own ads. The parser of `classad2` overflows the stack on a long expression, and a few
    short ones that each name the one before twice take it years to evaluate.
    """
    needed, pending, terms, characters = set(), [name], 0, 0
    while pending:
        name = pending.pop()
        source = source_of(name)
        if source is None:
            continue
        needed.add(name)
        characters += len(source)
        if characters > MOST_CHARACTERS or source.count('\\"') > MOST_TERMS:
            return None
        bare = _LITERAL.sub(" ", _STRING.sub(" ", source).lower())
        found = _TERM.findall(_DEFINITION.sub(" ", bare))
        terms += len(found)
        if terms > MOST_TERMS or any(map(_UNBOUNDED.fullmatch, found)):
            return None
        if set(_DEFINITION.findall(bare)).intersection(found) or "/*" in bare or "//" in bare:
            return None  # A nested ad names its own members, or a comment hides quotes from this count.
        pending += found
    return needed


def plain(value: Any) -> Any:
    """A `classad2` value in built-in types. Nested ads keep the case of their names."""
    if isinstance(value, classad2.ExprTree):
        value = value.eval() if needed_for("", {"": repr(value)}.get) else ""
    if isinstance(value, classad2.Value):
        return None
    if isinstance(value, classad2.ClassAd):
        return {name: _evaluate(value, name) for name in value}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value if isinstance(value, (str, int, float)) else None


def from_classad(ad: classad2.ClassAd, wanted: Iterable[str] | None = None, trusted: bool = False) -> Ad:
    """The `wanted` attributes of `ad`, or all. In a `trusted` ad, a daemon's, any expression is evaluated."""
    asked = [name.lower() for name in (ad if wanted is None else wanted)]
    try:
        # `in ad` fetches the value, so that for many names it is quicker to list the ad's own.
        present: Container[str] = set(map(str.lower, ad)) if len(ad) <= len(asked) else ad
    except _CLASSAD_ERRORS:
        present = ad
    values = {name: _evaluate(ad, name, trusted) for name in asked if name in present}
    for name in asked:
        plain_name = name.removesuffix(UNEVALUATED)
        if plain_name != name and plain_name in values and values[plain_name] is None:
            source = _source(ad, plain_name)
            values[name] = None if source == "undefined" else source
    return {name: value for name, value in values.items() if value is not None}


def _source(ad: classad2.ClassAd, name: str) -> str | None:
    return repr(ad.lookup(name)) if name in ad else None


def _evaluate(ad: classad2.ClassAd, name: str, trusted: bool = False) -> Any:
    try:
        value = ad[name]
        if isinstance(value, classad2.ExprTree):
            value = ad.eval(name) if trusted or needed_for(name.lower(), partial(_source, ad)) else ""
        elif trusted and isinstance(value, list):
            # AvailableGPUs names the slot's other attributes.
            value = [item.eval(ad) if isinstance(item, classad2.ExprTree) else item for item in value]
        return plain(value)
    except UnicodeError as error:
        # A string that isn't UTF-8. It must come out as it does from a file.
        return error.object.decode(errors="replace") if isinstance(error, UnicodeDecodeError) else None
    except _CLASSAD_ERRORS:
        return None


class TwoAdsInOne(Exception):
    """An ad was cut short, and the next one follows with nothing between them."""


class _Template:
    """A JSON object with these names, whose values are yet to be filled in."""

    def __init__(self, names: Sequence[str]) -> None:
        # JSON allows no newline in a string, so an unclosed one can't swallow the next value.
        self._pieces = [*chain.from_iterable((f'\n,"{name}":', "") for name in names), "}"]
        self._pieces[0] = "{" + self._pieces[0].removeprefix("\n,")
        self._nested = 2 * names.index(_DETAIL) + 1 if _DETAIL in names else 0

    def filled(self, sources: Iterable[str]) -> str:
        """JSON with these values in ClassAd syntax. It is invalid unless all are literals."""
        pieces = self._pieces
        pieces[1::2] = sources
        if self._nested:
            pieces[self._nested] = _nested_as_json(pieces[self._nested])
        document = "".join(pieces)
        return "" if "\\" in document else document  # HTCondor and JSON read a backslash differently.


class _Layout(NamedTuple):
    """The order of an ad's lines, which the jobs of a cluster mostly share.

    One match of a whole ad takes a quarter as long as a search for its wanted lines.
    """

    pattern: re.Pattern[str]  # has a group for each wanted value that is defined
    in_order: Callable[[Sequence[str]], Iterable[str]]  # puts those in the template's order
    template: _Template


class AdParser:
    """Reads the attributes `wanted` from ads in `-long` or `-json` form."""

    def __init__(self, wanted: Iterable[str]) -> None:
        self.unreadable = 0  # wanted values that were no ClassAd expression
        self.wanted = list(dict.fromkeys(map(str.lower, wanted)))
        # Indented lines are rare, so all of them are taken.
        names = rf"{_pattern_for(sorted(self.wanted))}| [ \t]*\w+|\t[ \t]*\w+"
        line = rf"\n({names})(?: = |[ \t]*=[ \t]*)(?:(?:undefined|null)(?!.)|(.+))"
        self._wanted_lines = re.compile(line, re.ASCII).findall
        self._name_starts = {name[:end] for name in self.wanted for end in range(1, len(name) + 1)}
        self._layouts: dict[int, list[_Layout]] = {}  # by their number of lines, the newest first
        self._last_used: _Layout | None = None
        self._misses: Counter[int] = Counter()

    def from_text(self, record: str, document: str | None = None) -> Ad:
        """Parses one ad in `-long` form, in which a newline comes before each line.

        `document` is its `as_json`, if the caller has that.
        """
        try:
            ad = _decode(self.as_json(record) if document is None else document)
        except JSON_ERRORS:
            return self._from_any_text(record)
        return self._from_any_text(record) if None in ad.values() else ad

    def as_json(self, record: str) -> str:
        """An ad's wanted lines as a JSON object. It is invalid unless each occurs once, with a literal."""
        if self._last_used and (found := self._last_used.pattern.fullmatch(record)):
            return self._last_used.template.filled(self._last_used.in_order(found.groups()))
        count = record.count("\n")
        layouts = self._layouts.get(count, [])
        for layout in layouts:
            if layout is not self._last_used and (found := layout.pattern.fullmatch(record)):
                self._last_used = layout
                return layout.template.filled(layout.in_order(found.groups()))
        self._misses[count] += 1
        if self._misses[count] % MISSES_PER_LAYOUT == 0 and (new := self._layout_of(record)):
            self._layouts[count] = [new, *layouts][:LAYOUTS_TRIED]
        names, sources = tuple(zip(*self._wanted_lines(record))) or ((), ())
        template = _template(" ".join(names), " ".join(compress(names, sources)))
        return template.filled(filter(None, sources)) if template else ""

    def _layout_of(self, record: str) -> _Layout | None:
        """The ad's layout, or None if it is very long or a line isn't as HTCondor writes it."""
        lines = _USUAL_LINE.findall(record)
        if not len(lines) == record.count("\n") <= MOST_LAYOUT_LINES:
            return None
        wanted, defined, patterns = [], [], []
        for name, source in lines:
            if name.lower() not in self.wanted:
                # The fewest letters that show a line to be unwanted are the quickest to compile and to match.
                starts = (name[:end] for end in range(1, len(name) + 1))
                start = next((it for it in starts if it.lower() not in self._name_starts), f"{name} = ")
                patterns.append(f"\n{start}{_REST_OF_LINE}")
                continue
            wanted.append(name.lower())
            if source == "undefined":
                patterns.append(f"\n{name} = undefined")
            else:
                defined.append(name.lower())
                patterns.append(f"\n{name} = ([^un\n]{_REST_OF_LINE})")
        if len(defined) < 2 or len(set(wanted)) < len(wanted):
            return None
        # msgspec finds the fields of a struct soonest in their own order.
        names = sorted(defined, key=self.wanted.index)
        return _Layout(
            re.compile("".join(patterns)), itemgetter(*map(defined.index, names)), _Template(names)
        )

    def _from_any_text(self, record: str) -> Ad:
        """Parses an ad that has expressions or repeats. Of a repeated attribute, the last value holds."""
        lines = [(name.lower(), source) for name, source in _ANY_LINE.findall(record)]
        _check_identity(lines)
        sources = dict(lines)
        ad, rest = {}, []
        for name in filter(sources.__contains__, self.wanted):
            try:
                ad[name] = _literal(sources[name])
            except LookupError:
                rest.append(name)
        ad.update(self._evaluated(rest, lambda name: sources.get(name) and _new_syntax(sources[name])))
        return {name: value for name, value in ad.items() if value is not None}

    def from_json(self, fields: Mapping[str, Any]) -> Ad:
        """Converts one ad in `-json` form."""
        every = dict(zip(map(str.lower, fields), fields.values()))
        ad = {name: every[name] for name in self.wanted if every.get(name) is not None}
        unevaluated = [name for name, value in ad.items() if type(value) is str and value[:6] == "/Expr("]
        if unevaluated:
            ad = {name: value for name, value in ad.items() if name not in unevaluated}
            ad.update(self._evaluated(unevaluated, lambda name: _json_source(every.get(name))))
        return ad

    def value_of(self, source: str) -> Any:
        """Evaluates one expression in the new ClassAd syntax."""
        return self._evaluated(["value"], {"value": source}.get).get("value")

    def _evaluated(self, names: list[str], source_of: Callable[[str], str | None]) -> Ad:
        """Parses only these attributes, and those that they refer to."""
        ad = classad2.ClassAd()
        for name in names:
            # A costly or damaged value is present but useless, which is not the same as absent.
            needed = needed_for(name, source_of)
            if needed is None:
                ad[name] = ""
            for other in needed or ():
                try:
                    ad[other] = classad2.ExprTree(source_of(other))
                except _CLASSAD_ERRORS:
                    self.unreadable += other == name
                    ad[other] = ""
        markers = [name + UNEVALUATED for name in names if name + UNEVALUATED in self.wanted]
        return from_classad(ad, [*names, *markers])


@lru_cache(maxsize=4096)
def _template(present: str, defined: str) -> _Template | None:
    """The template for the `defined` names, or None if one of those `present` repeats. Spaces part them."""
    every = present.lower().split()
    return _Template(defined.lower().split()) if len(set(every)) == len(every) else None


def _pattern_for(names: list[str], exact_letters: int = 2) -> str:
    """Alternatives for a regular expression that matches any of the sorted `names`, in any case.

    They branch at each letter, and spell out both cases of the first `exact_letters`. `re` passes over an
    alternative at once only if it starts with an exact character, and most lines are not wanted.
    """
    branches = []
    for letter, group in groupby(names, lambda name: name[:1]):
        rest = letter and _pattern_for([name[1:] for name in group], exact_letters - 1)
        if rest and (exact_letters == 1 or "|" in rest):
            rest = f"(?i:{rest})" if exact_letters == 1 else f"(?:{rest})"
        cases = dict.fromkeys([letter.upper(), letter]) if exact_letters > 0 else [letter]
        branches += [re.escape(case) + rest for case in cases]
    return "|".join(branches)


def _check_identity(lines: list[tuple[str, str]]) -> None:
    known = {(name, source.strip()) for name, source in lines if name in _IDENTITY}
    if len(known) > len(dict(known)):
        raise TwoAdsInOne


def _nested_as_json(source: str) -> str:
    """JSON for a nested ad of literals, spaced as HTCondor writes it. Anything else comes out invalid.

    JSON allows no tab in a string, so a mark that was within one spoils the whole.
    """
    if "'" in source:  # A name in quotes may hold any JSON, such as another owner.
        return ""
    source = source.replace(" = ", '":\t').replace("; ", '\t,"').replace("[ ", '\t{"')
    source = source.replace("{ ", "[\t").replace(" }", "\t]").replace(" ]", "\t}")
    return source.replace("\tundefined", "\tnull")


def _literal(source: str) -> Any:
    """The value of a literal. Raises LookupError for an expression, which needs the rest of its ad."""
    if source == "undefined":
        return None
    try:
        if source[0] == '"':
            return _decode(_new_syntax(source))
        if "\\" not in source:
            return _decode(_nested_as_json(source) if source[0] == "[" else source)
    except JSON_ERRORS:
        pass
    raise LookupError(source)


def _new_syntax(source: str) -> str:
    """Converts from `-long` form, where a backslash escapes only a quote that doesn't end the line."""
    return re.sub(r'\\(?!"(?!\s*$))', r"\\\\", source)


def _json_source(value: Any) -> str | None:
    if isinstance(value, str):
        expression = _JSON_EXPRESSION.fullmatch(value)
        return expression[1] if expression else json.dumps(value, ensure_ascii=False)
    return None if value is None or isinstance(value, (dict, list)) else json.dumps(value)


class Constraint:
    """A ClassAd expression that selects ads."""

    def __init__(self, sources: Iterable[str]) -> None:
        expression = " && ".join(f"({self._checked(source)})" for source in sources)
        self._tree = classad2.ExprTree(expression)
        # Function names among these do no harm, and the words in a string serve `eval("...")`.
        self.attributes = sorted(set(re.findall(r"\b[a-z_]\w*", expression.lower(), re.ASCII)))
        # The attributes that it surely names, as it spells them.
        bare = re.sub(r"(?i)\b(?:MY|TARGET)\.", " ", _STRING.sub(" ", expression))
        words = re.findall(r"(?<![.\w])[A-Za-z_]\w*\b(?!\s*(?:\(|=[^=?!]))", bare, re.ASCII)
        self.references = [word for word in dict.fromkeys(words) if word.lower() not in _KEYWORDS]
        self._verdicts: dict[str, bool] = {}

    @staticmethod
    def _checked(source: str) -> str:
        try:
            return str(classad2.ExprTree(source))
        except _CLASSAD_ERRORS:
            raise UserError(f"the constraint {source!r} is not a ClassAd expression") from None

    def selects(self, ad: Ad) -> bool:
        scope = {name: ad[name] for name in self.attributes if ad.get(name) is not None}
        key = repr(scope)
        if key not in self._verdicts:
            if len(self._verdicts) > 10_000:
                self._verdicts.clear()
            try:
                self._verdicts[key] = bool(number(_as_number(self._tree.eval(classad2.ClassAd(scope)))))
            except (*_CLASSAD_ERRORS, OverflowError):
                self._verdicts[key] = False
        return self._verdicts[key]


def _as_number(value: Any) -> Any:
    return int(value) if type(value) is bool else value
