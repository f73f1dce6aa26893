"""Proves from a Jinja template's syntax that it is local, as `Template.is_local` defines that.

Rendering cannot show it, since a template may do something new at any turn. So only known uses of the messages pass.
"""

from collections.abc import Iterator
from itertools import pairwise

from jinja2 import nodes

# A node, then its parent, and so on up to the template.
Lineage = tuple[nodes.Node, ...]

# Together these reach only into the first turns, which are always rendered.
_LAST_INDEX = 2
_MOST_SLICES = 3
_STATEFUL = frozenset({"namespace", "cycler", "joiner", "lipsum", "random"})
_NEIGHBOURLY = frozenset({"first", "last", "previtem", "nextitem"})
_COUNTERS = frozenset({"index", "index0"})


def is_local(template: nodes.Template) -> bool:
    lineages = list(_lineages((template,)))
    if any(_keeps_state(lineage[0]) for lineage in lineages):
        return False
    lists = _message_lists(template)
    loops = [lineage for lineage in lineages if isinstance(lineage[0], nodes.For) and _is_list(lineage[0].iter, lists)]
    slices = [node for node in template.find_all(nodes.Getitem) if _is_list(node, lists)]
    if len(loops) != 1 or len(slices) > _MOST_SLICES:
        return False
    loop, *around = loops[0]
    assert isinstance(loop, nodes.For)
    if loop.test or loop.recursive or not all(isinstance(node, nodes.If | nodes.Template) for node in around):
        return False
    for lineage in lineages:
        node = lineage[0]
        if _is_list(node, lists) and not _is_local_use(lineage, loop):
            return False
        is_loop_variable = isinstance(node, nodes.Name) and node.name == "loop"
        if is_loop_variable and _loop_of(lineage) is loop and not _is_local_position(lineage, lists):
            return False
    return True


def _lineages(lineage: Lineage) -> Iterator[Lineage]:
    yield lineage
    for child in lineage[0].iter_child_nodes():
        yield from _lineages((child, *lineage))


def _keeps_state(node: nodes.Node) -> bool:
    """Tells whether the node could carry something from one message to a later one."""
    if isinstance(node, nodes.Name | nodes.Filter):
        return node.name in _STATEFUL
    return isinstance(node, nodes.NSRef | nodes.Break | nodes.Block)


def _message_lists(template: nodes.Template) -> set[str]:
    """Gives the variables that may hold the messages, or all but the first."""
    lists = {"messages"}
    while True:
        assigned = {
            assignment.target.name
            for assignment in template.find_all(nodes.Assign)
            if isinstance(assignment.target, nodes.Name) and _is_list(assignment.node, lists)
        }
        if assigned <= lists:
            return lists
        lists |= assigned


def _is_list(node: nodes.Node, lists: set[str]) -> bool:
    if isinstance(node, nodes.Getitem) and node.arg == nodes.Slice(nodes.Const(1), None, None):
        return _is_list(node.node, lists)
    return isinstance(node, nodes.Name) and node.ctx == "load" and node.name in lists


def _is_local_use(lineage: Lineage, loop: nodes.For) -> bool:
    """Tells whether this use of the messages reads only their start, their end or a message's neighbours."""
    node, parent, *around = lineage
    if isinstance(parent, nodes.Assign):
        is_once = all(isinstance(outer, nodes.If | nodes.Template) for outer in around)
        return is_once and isinstance(parent.target, nodes.Name)
    if isinstance(parent, nodes.Getitem) and parent.node is node:
        index = parent.arg
        is_at_an_end = _is_small(index) or index == nodes.Neg(nodes.Const(1))
        is_near = _is_neighbour(index) and _loop_of(lineage) is loop and node == loop.iter
        return is_at_an_end or is_near or index == nodes.Slice(nodes.Const(1), None, None)
    return parent is loop or isinstance(parent, nodes.If | nodes.Not)


def _is_local_position(lineage: Lineage, lists: set[str]) -> bool:
    """Tells whether this use of `loop` gives the same once some whole turns are left out of the middle."""
    _, attribute, parent, outer, *_ = lineage
    if not isinstance(attribute, nodes.Getattr):
        return False
    if attribute.attr not in _COUNTERS:
        return attribute.attr in _NEIGHBOURLY
    if isinstance(parent, nodes.Mod):
        return parent.right == nodes.Const(2)
    if isinstance(parent, nodes.Compare):
        return all(_is_small(operand.expr) for operand in parent.ops)
    return _is_neighbour(parent) and isinstance(outer, nodes.Getitem) and _is_list(outer.node, lists)


def _loop_of(lineage: Lineage) -> nodes.For | None:
    """Gives the loop that the variable `loop` stands for at this place."""
    for child, parent in pairwise(lineage):
        if isinstance(parent, nodes.For) and any(child is statement for statement in parent.body):
            return parent
    return None


def _is_small(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Const) and node.value in range(_LAST_INDEX + 1)


def _is_neighbour(index: nodes.Node) -> bool:
    position = nodes.Getattr(nodes.Name("loop", "load"), "index0", "load")
    return isinstance(index, nodes.Add | nodes.Sub) and index.left == position and index.right == nodes.Const(1)
