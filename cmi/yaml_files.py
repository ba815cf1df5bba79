"""Parses users' YAML, rejecting duplicate keys and aliases that expand without bound."""

from typing import Any

import yaml

from cmi.errors import UserError

MAX_EXPANDED_NODES = 100_000


class _StrictLoader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        _check_node(node, {})
        return super().construct_document(node)


def parse_yaml(text: str | bytes, source: str) -> Any:
    """`source` names the text in error messages."""
    try:
        return yaml.load(text, _StrictLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{source} is not valid YAML: {error}") from None


def _check_node(node: yaml.Node, sizes: dict[int, int | None]) -> int:
    """The number of nodes in `node` with its aliases expanded. `sizes` is None for unfinished nodes."""

    def create_error(message: str, culprit: yaml.Node) -> yaml.YAMLError:
        return yaml.MarkedYAMLError(None, None, message, culprit.start_mark)

    if id(node) in sizes:
        if (size := sizes[id(node)]) is None:
            raise create_error("an alias refers to the node that contains it", node)
        return size
    sizes[id(node)] = None
    children = node.value if isinstance(node, yaml.SequenceNode) else []
    if isinstance(node, yaml.MappingNode):
        children = [child for item in node.value for child in item]
        keys = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in keys:  # PyYAML would keep the last value.
                raise create_error(f"{key.value} is given twice", key)
            keys.add(key.value)
    size = 1 + sum(_check_node(child, sizes) for child in children)
    if size > MAX_EXPANDED_NODES:
        message = f"its aliases expand to more than {MAX_EXPANDED_NODES:,} values. Remove the nested aliases"
        raise create_error(message, node)
    sizes[id(node)] = size
    return size
