"""An ONNX model's tensors, wherever in its graph they lie, and the rest of the graph as text."""

from samerun.core.checkpoint import KeyPath, Value
from samerun.formats.base import limits
from samerun.formats.base.files import File
from samerun.formats.base.nodes import Computation
from samerun.formats.base.part import Part
from samerun.formats.base.tree import describe_tree
from samerun.formats.onnx.tensors import NAME, Beside, tensor_of
from samerun.formats.onnx.wire import Fields, Wire

_MOST_TENSORS = 100_000

# Field numbers, from onnx.proto.
_MODEL_GRAPH, _MODEL_OPSETS, _MODEL_FUNCTIONS = 7, 8, 25
_FUNCTION_NAME, _FUNCTION_NODES = 1, 7
_GRAPH_NODES, _GRAPH_INITIALIZERS, _GRAPH_SPARSE_INITIALIZERS = 1, 5, 15
_NODE_INPUTS, _NODE_OUTPUTS, _NODE_OP, _NODE_ATTRIBUTES, _NODE_DOMAIN = 1, 2, 4, 5, 7
_SPARSE_VALUES, _SPARSE_INDICES, _SPARSE_DIMS = 1, 2, 3
_ATTRIBUTE_NAME = 1
# Each kind of attribute has a field for one value, and one for a list.
_FLOATS, _INTS, _STRINGS, _TENSORS, _GRAPHS, _SPARSE_TENSORS = (2, 7), (3, 8), (4, 9), (5, 10), (6, 11), (22, 23)


def describe_model(file: File, beside: Beside) -> Part:
    walk = _GraphWalk(file, beside)
    with file.parsing("the ONNX model"):
        walk.model()
    walk.part.values.append(Value(("onnx", "graph"), Computation("\n".join(walk.lines)), file.name))
    return walk.part


class _GraphWalk:
    """`scope` is the path to a subgraph or function. It starts a key only where the name alone is taken."""

    def __init__(self, file: File, beside: Beside) -> None:
        self.part = Part("onnx")
        self.lines: list[str] = []
        self._wire = Wire(file)
        self._beside = beside
        self._paths: set[KeyPath] = set()

    def model(self) -> None:
        wire = self._wire
        model = wire.message(wire.whole)
        # The opsets follow the graph, so a file that was cut between them has none.
        if _MODEL_GRAPH not in model or _MODEL_OPSETS not in model:
            raise ValueError("it lacks its graph or its opsets")
        for opset in wire.messages(model, _MODEL_OPSETS):
            self.lines.append(f"opset {wire.text(opset, 1) or 'ai.onnx'} {wire.integer(opset, 2)}")
        for graph in wire.messages(model, _MODEL_GRAPH):
            self._graph(graph, ())
        for function in wire.messages(model, _MODEL_FUNCTIONS):
            name = wire.text(function, _FUNCTION_NAME)
            self.lines.append(f"function {name}")
            for node in wire.messages(function, _FUNCTION_NODES):
                self._node(node, (name,))

    def _graph(self, graph: Fields, scope: KeyPath) -> None:
        wire = self._wire
        if len(scope) > limits.NESTING:
            raise RecursionError
        for tensor in wire.messages(graph, _GRAPH_INITIALIZERS):
            self._add(scope, (wire.text(tensor, NAME),), tensor_of(wire, tensor, self._beside))
        for sparse in wire.messages(graph, _GRAPH_SPARSE_INITIALIZERS):
            [values] = wire.messages(sparse, _SPARSE_VALUES)
            self._add(scope, (wire.text(values, NAME),), self._sparse(sparse))
        for node in wire.messages(graph, _GRAPH_NODES):
            self._node(node, scope)

    def _node(self, node: Fields, scope: KeyPath) -> None:
        wire = self._wire
        outputs = wire.texts(node, _NODE_OUTPUTS)
        first_output = outputs[0] if outputs else ""
        op = ".".join(filter(None, [wire.text(node, _NODE_DOMAIN), wire.text(node, _NODE_OP)]))
        arguments = wire.texts(node, _NODE_INPUTS)
        for attribute in wire.messages(node, _NODE_ATTRIBUTES):
            name = wire.text(attribute, _ATTRIBUTE_NAME)
            tensors = self._tensors(attribute)
            if op == "Constant" and len(tensors) == 1:
                self._add(scope, (first_output,), tensors[0])
                return
            if tensors:
                self._add(scope, (first_output, name), tensors if len(tensors) > 1 else tensors[0])
            for number in _GRAPHS:
                for graph in wire.messages(attribute, number):
                    self._graph(graph, (*scope, first_output, name))
            arguments.append(f"{name}={self._plain(attribute)}")
        self.lines.append(f"{', '.join(outputs)} = {op}({', '.join(arguments)})")

    def _tensors(self, attribute: Fields) -> list[object]:
        tensors: list[object] = []
        for dense, sparse in zip(_TENSORS, _SPARSE_TENSORS, strict=True):
            tensors += [tensor_of(self._wire, tensor, self._beside) for tensor in self._wire.messages(attribute, dense)]
            tensors += map(self._sparse, self._wire.messages(attribute, sparse))
        return tensors

    def _sparse(self, sparse: Fields) -> dict[str, object]:
        [values] = self._wire.messages(sparse, _SPARSE_VALUES)
        [indices] = self._wire.messages(sparse, _SPARSE_INDICES)
        return {
            "values": tensor_of(self._wire, values, self._beside),
            "indices": tensor_of(self._wire, indices, self._beside),
            "shape": self._wire.integers(sparse, _SPARSE_DIMS),
        }

    def _plain(self, attribute: Fields) -> list[object]:
        values: list[object] = []
        for floats, ints, strings in zip(_FLOATS, _INTS, _STRINGS, strict=True):
            for span in attribute.get(floats, ()):
                values += self._wire.floats(span)
            values += self._wire.integers(attribute, ints)
            values += self._wire.texts(attribute, strings)
        return values

    def _add(self, scope: KeyPath, path: KeyPath, node: object) -> None:
        if path in self._paths:
            path = (*scope, *path)
        if path in self._paths:
            raise ValueError(f"it has the name {path[-1]} twice")
        if len(self._paths) >= _MOST_TENSORS:
            raise self._wire.file.unsupported(f"the model is past the limit of {_MOST_TENSORS:,} tensors")
        self._paths.add(path)
        describe_tree(self.part, node, self._wire.file.name, path)
