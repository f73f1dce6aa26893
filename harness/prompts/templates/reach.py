"""Reads from a Jinja template's source how far back a turn can change the text of a later one.

Rendering cannot show that, since an effect may wait for a message that is yet to come. So this is an abstract
interpreter: it runs the template on what each value may be (its kinds) and may depend on (its causes).
Whatever it does not understand counts as reaching any distance.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import reduce

from jinja2 import nodes

from harness.prompts.templates.template import Reach

_ROLES = ("system", "user", "assistant")


class Kind(Enum):
    GIVEN = auto()  # a constant or one of the user's variables, so that no number in it is unknown
    COMPUTED = auto()
    TRUE = auto()
    FALSE = auto()
    UNDEFINED = auto()
    IS_SYSTEM = auto()  # true of the first message at most
    ROLE = auto()
    TEXT = auto()  # a message's content
    MESSAGE = auto()
    MESSAGES = auto()
    POSITION = auto()  # among the messages
    POSITIONS = auto()
    LOOP = auto()  # over the messages
    REARRANGED = auto()  # marks any of the last four, after a filter or a reversal


class Cause(Enum):
    CONTENT = auto()  # the text of a message nearby
    STATE = auto()  # what an earlier pass of a loop left behind
    DISTANT = auto()  # a message at any distance, or their number


@dataclass(frozen=True)
class Word:
    """The cause of a value that depends only on whether a message holds this text."""

    text: str
    is_distant: bool = False


@dataclass(frozen=True)
class Namespace:
    node: int
    loops: int  # over the messages, around the place where it was made


Causes = frozenset[Cause | Word]
_DISTANT: Causes = frozenset({Cause.DISTANT})
_Field = tuple[Namespace, str]


@dataclass(frozen=True)
class Value:
    """All that a value may be, and all that it may depend on."""

    kinds: frozenset[Kind | Namespace] = frozenset()
    causes: Causes = frozenset()

    def __or__(self, other: "Value") -> "Value":
        return Value(self.kinds | other.kinds, self.causes | other.causes)

    def becomes(self, *kinds: Kind) -> "Value":
        return Value(frozenset(kinds), self.causes)

    def in_same_order(self, kind: Kind) -> "Value":
        return self.becomes(kind, Kind.REARRANGED) if self.may_be(Kind.REARRANGED) else self.becomes(kind)

    def under(self, causes: Iterable[Cause | Word]) -> "Value":
        return Value(self.kinds, self.causes.union(causes))

    def may_be(self, *kinds: Kind) -> bool:
        return not self.kinds.isdisjoint(kinds)

    def is_only(self, *kinds: Kind) -> bool:
        return self.kinds <= set(kinds)

    @property
    def is_false(self) -> bool:
        return self.is_only(Kind.FALSE, Kind.UNDEFINED)

    @property
    def truth_causes(self) -> Causes:
        return self.causes | ({Cause.CONTENT} if self.may_be(Kind.TEXT) else set())

    def used(self) -> "Value":
        """The result of any operation that has no rule of its own."""
        causes = set(self.causes)
        if self.may_be(Kind.TEXT, Kind.MESSAGE):
            causes.add(Cause.CONTENT)
        has_namespace = any(isinstance(kind, Namespace) for kind in self.kinds)
        if has_namespace or self.may_be(Kind.MESSAGES, Kind.POSITION, Kind.POSITIONS, Kind.LOOP):
            causes.add(Cause.DISTANT)
        return _of(Kind.COMPUTED).under(causes)

    def without(self, *kinds: Kind) -> "Value":
        return Value(self.kinds - set(kinds), self.causes)

    def item(self) -> "Value":
        item = self.without(Kind.MESSAGES, Kind.POSITIONS, Kind.REARRANGED)
        item = item.used() if item.kinds else item
        if self.may_be(Kind.POSITIONS):
            item |= self.in_same_order(Kind.POSITION)
        return item | _of(Kind.MESSAGE) if self.may_be(Kind.MESSAGES) else item


@dataclass(frozen=True)
class _Scope:
    names: dict[str, Value]
    printed: list[Value]
    guards: Causes = frozenset()  # of the conditions around it
    loop: int | None = None  # the innermost, of any kind
    loops: int = 0  # those over the messages
    prints_in_order: bool = True  # whether each message's text goes to that message's own place
    is_system: bool = False

    def inner(self, **names: Value) -> "_Scope":
        return replace(self, names=self.names | names)


def reach_of(template: nodes.Template, largest_number: int) -> Reach | None:
    """None unless it is sure that the middle of a history has no effect. Variables hold no larger number."""
    interpreter = _Interpreter(largest_number)
    before = None
    while before != (interpreter.fields, interpreter.exits):  # a pass of a loop may read what a later line writes
        before = (dict(interpreter.fields), dict(interpreter.exits))
        causes = interpreter.run(template)
    if Cause.DISTANT in causes:
        return None
    words = frozenset(cause.text for cause in causes if isinstance(cause, Word) and cause.is_distant)
    # One neighbour at the least, since a template may look for the last message that lacks a word.
    return Reach(max(1, len(interpreter.latches) + math.ceil(sum(interpreter.offsets.values()) / 2)), words)


class _Interpreter:
    def __init__(self, largest_number: int) -> None:
        self.fields: dict[_Field, Value] = {}
        self.exits: dict[int | None, Causes] = {}  # by loop, of its `break` and `continue`
        self.offsets: dict[int, int] = {}  # by node, the numbers of messages that it counts
        self.latches: set[_Field] = set()  # fields that are set on a condition of the state
        self._largest_number = largest_number
        self._writers: dict[_Field, set[int]] = defaultdict(set)
        self._macros: dict[str, nodes.Macro] = {}
        self._calls: list[str] = []

    def run(self, template: nodes.Template) -> Causes:
        hidden_state = dict.fromkeys(("cycler", "joiner"), _of(Kind.COMPUTED).under(_DISTANT))
        self._top = _Scope({"messages": _of(Kind.MESSAGES), **hidden_state}, [])
        self._has_printed_messages = False
        self._statements(template.body, self._top)
        return _joined(self._top.printed).used().causes

    def _give_up(self) -> None:
        self._top.printed.append(Value(causes=_DISTANT))

    def _statements(self, body: Sequence[nodes.Node], scope: _Scope) -> None:
        for node in body:
            match node:
                case nodes.Output():
                    causes = scope.guards if scope.prints_in_order else _DISTANT
                    for part in node.nodes:
                        if not (isinstance(part, nodes.Call) and getattr(part.node, "name", None) == "raise_exception"):
                            scope.printed.append(self._value(part, scope).under(causes))
                case nodes.If():
                    self._branches([node, *node.elif_], node.else_, scope)
                case nodes.For():
                    self._loop(node, scope)
                case nodes.Assign():
                    self._assign(node.target, self._value(node.node, scope), scope)
                case nodes.AssignBlock(filter=None):
                    self._assign(node.target, self._captured(node.body, scope.inner()), scope)
                case nodes.Macro() if self._macros.setdefault(node.name, node) is node:
                    pass
                case nodes.Break() | nodes.Continue():
                    causes = _carried(scope.guards) if isinstance(node, nodes.Break) and scope.loops else scope.guards
                    self.exits[scope.loop] = self.exits.get(scope.loop, frozenset()) | causes
                case _:
                    self._give_up()

    def _captured(self, body: Sequence[nodes.Node], scope: _Scope) -> Value:
        printed: list[Value] = []
        self._statements(body, replace(scope, printed=printed, prints_in_order=True))
        whole = _joined(printed)
        return whole if len(printed) == 1 and whole.kinds == {Kind.TEXT} else whole.used()

    def _branches(self, branches: Sequence[nodes.If], otherwise: Sequence[nodes.Node], scope: _Scope) -> None:
        outcomes, guards = [], scope.guards
        had_printed = self._has_printed_messages
        for branch in [*branches, None]:
            test = self._value(branch.test, scope) if branch else _of(Kind.TRUE)
            guards |= test.truth_causes
            if not test.is_false:
                is_system = scope.is_system or test.is_only(Kind.IS_SYSTEM)
                inner = replace(scope.inner(), guards=guards, is_system=is_system)
                has_printed, self._has_printed_messages = self._has_printed_messages, had_printed
                self._statements(branch.body if branch else otherwise, inner)
                self._has_printed_messages |= has_printed
                outcomes.append(inner.names)
                if test.is_only(Kind.TRUE):
                    break
        for name in {name for names in outcomes for name in names}:
            scope.names[name] = _joined(names.get(name, _of(Kind.GIVEN)) for names in outcomes)

    def _loop(self, node: nodes.For, scope: _Scope) -> None:
        items = self._value(node.iter, scope)
        if items.is_false:
            self._statements(node.else_, replace(scope.inner(), guards=scope.guards | items.causes))
            return
        is_history = items.may_be(Kind.MESSAGES, Kind.POSITIONS)
        item = items.item()
        guards = scope.guards | items.causes | (frozenset() if is_history else item.causes)
        inner = replace(scope.inner(), guards=guards | self.exits.get(id(node), frozenset()), loop=id(node))
        self._assign(node.target, item, inner)
        loop = items.in_same_order(Kind.LOOP) if is_history else items.used()
        if node.test:
            chosen = self._value(node.test, inner).truth_causes
            inner = replace(inner, guards=inner.guards | chosen)
            loop |= _of(Kind.REARRANGED).under(_carried(chosen) if is_history else chosen)
        inner.names["loop"] = loop
        if is_history:
            is_first = scope.printed is self._top.printed and not (scope.loops or self._has_printed_messages)
            in_order = is_first and not items.may_be(Kind.REARRANGED)
            inner = replace(inner, loops=scope.loops + 1, prints_in_order=in_order, is_system=False)
        count = len(scope.printed)
        self._statements(node.body, inner)
        self._has_printed_messages |= is_history and len(scope.printed) > count
        self._statements(node.else_, replace(scope.inner(), guards=inner.guards | loop.causes))

    def _assign(self, target: nodes.Node, value: Value, scope: _Scope) -> None:
        if isinstance(target, nodes.Name):
            scope.names[target.name] = value.under(scope.guards)
        elif isinstance(target, nodes.NSRef):
            for namespace in scope.names.get(target.name, Value()).kinds:
                if isinstance(namespace, Namespace):
                    self._write(namespace, target, value, scope)
        else:
            for part in target.iter_child_nodes():
                self._assign(part, value.used(), scope)

    def _write(self, namespace: Namespace, target: nodes.NSRef, value: Value, scope: _Scope) -> None:
        field = (namespace, target.attr)
        is_carried = scope.loops > namespace.loops and not scope.is_system
        # A counter, or flags that take turns, can tell any distance.
        counts = Cause.STATE in value.causes and (is_carried or value.may_be(Kind.POSITION, Kind.MESSAGES))
        value = value.under(scope.guards | scope.names[target.name].causes)
        if is_carried:
            self._writers[field].add(id(target))
            if Cause.STATE in value.causes:
                self.latches.add(field)
            counts |= field in self.latches and len(self._writers[field]) > 1
            value = Value(value.kinds, _carried(value.without(Kind.POSITION).used().causes))
        if scope.loop:
            value = value.under([Cause.STATE])
        self.fields[field] = self.fields.get(field, Value()) | (value.under(_DISTANT) if counts else value)

    def _value(self, node: nodes.Node, scope: _Scope) -> Value:
        match node:
            case nodes.Const(value=None | False):
                return _of(Kind.FALSE)
            case nodes.Const() | nodes.TemplateData() | nodes.Neg(node=nodes.Const()):
                return _of(Kind.GIVEN)
            case nodes.Name():
                return scope.names.get(node.name, _of(Kind.GIVEN))
            case nodes.Getattr(attr=name) | nodes.Getitem(arg=nodes.Const(value=str(name))):
                return self._attribute(self._value(node.node, scope), name)
            case nodes.Getitem() if (items := self._value(node.node, scope)).may_be(Kind.MESSAGES):
                if isinstance(node.arg, nodes.Slice):
                    return self._span(items, [node.arg.start, node.arg.stop], node.arg.step, scope)
                return items.item().under(self._offset(node.arg, scope).causes)
            case nodes.Not():
                value = self._value(node.node, scope)
                return Value(causes=value.truth_causes) | _truth(value.is_false, value.is_only(Kind.TRUE))
            case nodes.And() | nodes.Or():
                return self._logic(node, scope)
            case nodes.CondExpr():
                test = self._value(node.test, scope)
                inner = replace(scope, guards=scope.guards | test.truth_causes)
                choices = (
                    self._value(choice, inner) if choice else _of(Kind.GIVEN) for choice in (node.expr1, node.expr2)
                )
                return _joined(choices).under(test.truth_causes)
            case nodes.Compare(ops=[operand]):
                return self._comparison(node.expr, operand.op, operand.expr, scope)
            case nodes.Add() | nodes.Sub() | nodes.Mod():
                return self._arithmetic(node, scope)
            case nodes.Test(name="defined" | "undefined" | "none" | "string" | "mapping" | "iterable" | "sequence"):
                value = self._value(node.node, scope)
                is_text = value.is_only(Kind.TEXT) and node.name in ("defined", "string")
                is_missing = value.is_only(Kind.UNDEFINED) and node.name in ("defined", "string", "mapping")
                return value.becomes() | _truth(is_text, is_missing)
            case nodes.Filter(node=nodes.Expr() as subject):
                return self._filter(node, self._value(subject, scope), scope)
            case nodes.Call():
                return self._call(node, scope)
        return self._parts(node, scope).used()

    def _parts(self, node: nodes.Node, scope: _Scope, *but: str) -> Value:
        return _joined(self._value(part, scope) for part in node.iter_child_nodes(exclude=but))

    def _attribute(self, owner: Value, name: str) -> Value:
        found = owner.becomes()
        for kind in owner.kinds - {Kind.REARRANGED}:
            if isinstance(kind, Namespace):
                found |= self.fields.setdefault((kind, name), _of(Kind.UNDEFINED))
            elif kind is Kind.MESSAGE and not hasattr(dict, name):
                found |= _of({"role": Kind.ROLE, "content": Kind.TEXT}.get(name, Kind.UNDEFINED))
            elif kind is Kind.LOOP and name in ("index", "index0", "revindex", "revindex0", "length"):
                found |= owner.in_same_order(Kind.POSITION)
            elif kind is Kind.LOOP and name in ("first", "last", "previtem", "nextitem"):
                found |= _of(Kind.MESSAGE if name.endswith("item") else Kind.COMPUTED)
            else:
                found |= _of(kind) if kind is Kind.GIVEN else _of(kind).used()
        return found

    def _offset(self, node: nodes.Node, scope: _Scope) -> Value:
        """Reads a position, or a number that moves or bounds one. It must not come from the text or from arithmetic."""
        value = self._value(node, scope)
        if value.may_be(Kind.GIVEN):
            number = _literal(node)
            self.offsets[id(node)] = abs(number) if isinstance(number, int) else self._largest_number
        is_known = value.is_only(Kind.POSITION, Kind.REARRANGED, Kind.GIVEN, Kind.FALSE, Kind.UNDEFINED)
        return value if is_known else value.under(_DISTANT)

    def _span(self, items: Value, ends: Sequence[nodes.Node | None], step: nodes.Node | None, scope: _Scope) -> Value:
        bounds = _joined(self._offset(end, scope) for end in ends if end)
        if step or bounds.may_be(Kind.REARRANGED):
            items |= _of(Kind.REARRANGED)
        return items.under(bounds.causes if not step or _literal(step) == -1 else _DISTANT)

    def _logic(self, node: nodes.And | nodes.Or, scope: _Scope) -> Value:
        left = self._value(node.left, scope)
        is_and = isinstance(node, nodes.And)
        if left.is_false if is_and else left.is_only(Kind.TRUE):
            return left
        right = self._value(node.right, replace(scope, guards=scope.guards | left.truth_causes))
        if left.is_only(Kind.TRUE) if is_and else left.is_false:
            return right.under(left.causes)
        if is_and and right.is_false:
            return right.becomes(Kind.FALSE) | left.becomes(Kind.FALSE).under(left.truth_causes)
        return (left | right).under(left.truth_causes)

    def _comparison(self, first: nodes.Node, operator: str, second: nodes.Node, scope: _Scope) -> Value:
        left, right = self._value(first, scope), self._value(second, scope)
        both = left | right
        if both.may_be(Kind.POSITION):
            return (self._offset(first, scope) | self._offset(second, scope)).becomes(Kind.COMPUTED)
        if operator in ("eq", "ne") and isinstance(word := _literal(second), str):
            if not left.is_only(Kind.ROLE):
                return _word_test(left, word)
            if (operator, word) == ("eq", "system"):
                return both.becomes(Kind.IS_SYSTEM)
            return both.becomes() | (_truth() if word in _ROLES else _truth(operator == "ne", operator == "eq"))
        if operator in ("in", "notin") and isinstance(word := _literal(first), str):
            if not right.is_only(Kind.MESSAGE):
                return _word_test(right, word)
            is_true = (word in ("role", "content")) == (operator == "in")
            return both.becomes() | _truth(is_true, not is_true)
        return both.used()

    def _arithmetic(self, node: nodes.Add | nodes.Sub | nodes.Mod, scope: _Scope) -> Value:
        left, right = self._value(node.left, scope), self._value(node.right, scope)
        if isinstance(node, nodes.Mod):  # turns are left out whole, so a message keeps its parity
            keeps_parity = _literal(node.right) == 2 and not left.may_be(Kind.REARRANGED)
            return (left.without(Kind.POSITION) if keeps_parity else left | right).used()
        if not left.may_be(Kind.POSITION) or (isinstance(node, nodes.Add) and right.may_be(Kind.POSITION)):
            return (left | right).used()
        moved = self._offset(node.left, scope) | self._offset(node.right, scope)
        return moved.in_same_order(Kind.POSITION)

    def _filter(self, node: nodes.Filter, subject: Value, scope: _Scope) -> Value:
        arguments = self._parts(node, scope, "node")
        if node.name == "trim" and subject.is_only(Kind.TEXT) and not arguments.kinds:
            return subject
        if subject.may_be(Kind.MESSAGES):
            is_by_role = node.name in ("selectattr", "rejectattr") and _literal(next(iter(node.args), None)) == "role"
            if is_by_role or node.name == "reverse":
                return subject | _of(Kind.REARRANGED).under(arguments.used().causes)
            if node.name in ("length", "count") and subject.is_only(Kind.MESSAGES, Kind.REARRANGED):
                return subject.without(Kind.MESSAGES) | _of(Kind.POSITION)
            if node.name in ("list", "first", "last"):
                return subject if node.name == "list" else subject.item()
        return (subject | arguments).used()

    def _call(self, node: nodes.Call, scope: _Scope) -> Value:
        arguments = self._parts(node, scope, "node")
        is_plain = not (node.dyn_args or node.dyn_kwargs)
        match node.node, node.args:
            case nodes.Name(name="namespace"), [] if is_plain:
                namespace = Namespace(id(node), scope.loops)
                for keyword in node.kwargs:
                    field = (namespace, keyword.key)
                    self.fields[field] = self.fields.get(field, Value()) | self._value(keyword.value, scope)
                return _of(namespace)
            case nodes.Name(name="namespace"), _:
                self._give_up()
            case nodes.Name(name="range"), given if is_plain and arguments.may_be(Kind.POSITION):
                return self._span(_of(Kind.POSITIONS), given[:2], next(iter(given[2:]), None), scope)
            case nodes.Name(name=name), _ if name in self._macros:
                if is_plain and name not in self._calls:
                    return self._macro_result(self._macros[name], node, scope)
                if not is_plain or Cause.DISTANT in arguments.used().causes:
                    self._give_up()
            case nodes.Getattr(attr="startswith" | "endswith") as method, [nodes.Const(value=str(word))]:
                return _word_test(self._value(method.node, scope), word)
            case nodes.Getattr(attr="get") as method, [nodes.Const(value=str(name))]:
                if (owner := self._value(method.node, scope)).is_only(Kind.MESSAGE):
                    field_value = self._attribute(owner, name)
                    return field_value.becomes(Kind.FALSE) if field_value.is_false else field_value
        return (self._value(node.node, scope) | arguments).used()

    def _macro_result(self, macro: nodes.Macro, call: nodes.Call, scope: _Scope) -> Value:
        parameters = [parameter.name for parameter in macro.args]
        given = dict(zip(reversed(parameters), reversed(macro.defaults), strict=False))
        given |= dict(zip(parameters, call.args, strict=False)) | {each.key: each.value for each in call.kwargs}
        # It sees the template's own variables, which the caller's may hide.
        names = scope.names | {name: value | scope.names[name] for name, value in self._top.names.items()}
        names |= dict.fromkeys(("varargs", "kwargs"), self._parts(call, scope, "node").used())
        names |= {
            name: self._value(given[name], scope) if name in given else _of(Kind.UNDEFINED) for name in parameters
        }
        self._calls.append(macro.name)
        result = self._captured(macro.body, replace(scope, names=names))
        self._calls.pop()
        return result


def _of(*kinds: Kind | Namespace) -> Value:
    return Value(frozenset(kinds))


def _joined(values: Iterable[Value]) -> Value:
    return reduce(Value.__or__, values, Value())


def _carried(causes: Causes) -> Causes:
    """The causes of a value that outlives its message's pass of a loop."""
    words = {Word(cause.text, is_distant=True) for cause in causes if isinstance(cause, Word)}
    others = {Cause.DISTANT if cause is Cause.CONTENT else cause for cause in causes if isinstance(cause, Cause)}
    return frozenset(words | others)


def _literal(node: nodes.Node | None) -> object:
    if isinstance(node, nodes.Neg) and isinstance(number := _literal(node.node), int):
        return -number
    return node.value if isinstance(node, nodes.Const) else None


def _truth(is_true: bool = False, is_false: bool = False) -> Value:
    return _of(Kind.TRUE if is_true else Kind.FALSE if is_false else Kind.COMPUTED)


def _word_test(text: Value, word: str) -> Value:
    return text.without(Kind.TEXT).used().under([Word(word)] if text.may_be(Kind.TEXT) else [])
