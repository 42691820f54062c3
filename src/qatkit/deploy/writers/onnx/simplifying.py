"""Having the exporter's optimizer try each of its rules only on the op that the rule starts from."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

from onnxscript import rewriter

_RULES = "_DEFAULT_REWRITE_RULES"


@functools.cache
def _indexed_rules() -> tuple[Any, ...]:
    """A rule with several results is left out. It searches the whole graph from each node, and only merges slices."""
    patterns = ((rule, vars(rule)["_target_pattern"]) for rule in getattr(rewriter, _RULES))
    return tuple(
        _only_on(rule, pattern.output_node.op_identifier())
        for rule, pattern in patterns
        if pattern.has_single_output_node
    )


def _only_on(rule: Any, op: tuple[str, str, str] | None) -> Any:
    def try_rewrite(model: Any, graph: Any, node: Any, **options: Any) -> Any:
        return rule.try_rewrite(model, graph, node, **options) if op is None or node.op_type == op[1] else None

    quick = copy.copy(rule)
    quick.try_rewrite = try_rewrite
    return quick


@contextlib.contextmanager
def indexed_rules() -> Iterator[None]:
    """Otherwise a third of a language model's export goes into trying rules. No parameter chooses them."""
    usual = getattr(rewriter, _RULES)
    setattr(rewriter, _RULES, _indexed_rules())
    try:
        yield
    finally:
        setattr(rewriter, _RULES, usual)
