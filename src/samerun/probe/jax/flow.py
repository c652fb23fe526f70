"""What a jitted function does with each of its inputs, read from its jaxpr. Nothing is run or compiled.

JAX marks the equations that differentiation made: `jvp` is in the name stack of the forward pass, and `transpose` in
that of the backward pass. Inputs and outputs are known by their place among the flattened ones.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.extend import core

# The result of these is no longer a version of any operand.
_MIXING = ("dot_general", "conv_general_dilated", "gather", "reduce_sum", "reduce_max", "sort")
_DRAWING = ("random_", "threefry", "rng_bit_generator")
_HALF = ("bfloat16", "float16")


class Value(NamedTuple):
    """What is known of one variable of a jaxpr."""

    depends: int = 0
    """A bit for each input that it depends on."""
    origins: dict[int, int] = {}  # noqa: RUF012
    """The inputs that it is a version of, each with the count of equations since then."""
    forward: bool = False
    """True for a float that comes from a forward pass."""
    learnt: bool = False
    """True if it depends on a gradient."""


class _Pass(NamedTuple):
    forward: bool = False
    backward: bool = False


@dataclass
class Flow:
    inputs: list[Any]
    outputs: list[Any]
    """This and `inputs` are shapes with dtypes."""
    results: list[Value] = field(default_factory=list)
    """One for each output."""
    carried: dict[int, int] = field(default_factory=dict)
    """For each input that comes out again, changed or not, that output."""
    read: set[int] = field(default_factory=set)
    """The inputs that a forward pass takes."""
    seeds: set[int] = field(default_factory=set)
    """The inputs that random numbers are drawn from."""
    looped: set[int] = field(default_factory=set)
    """The inputs that a loop inside the function updates from gradients."""
    differentiates: bool = False
    half: bool = False
    """Whether it multiplies matrices in 16 bits."""

    def is_passed_on(self, place: int) -> bool:
        """True if this input comes out unchanged."""
        return place in self.carried and self.results[self.carried[place]].origins[place] == 0

    def sources(self, outputs: Sequence[int]) -> set[int]:
        """The inputs that any of these outputs depends on."""
        bits = _union([self.results[output] for output in outputs])
        return {place for place in range(len(self.inputs)) if bits >> place & 1}


def analyse(jaxpr: Any, count: int) -> Flow:
    """`count` is that of the function's own inputs. Constants may come before them."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    constants = len(jaxpr.invars) - count
    if constants < 0:
        raise ValueError(f"a jaxpr has {len(jaxpr.invars)} inputs for {count} arguments")
    flow = Flow([var.aval for var in jaxpr.invars[constants:]], [var.aval for var in jaxpr.outvars])
    given = [Value(1 << place, {place: 0}) for place in range(count)]
    flow.results = _follow(flow, jaxpr, [Value()] * constants + given, _Pass())
    flow.carried = pair(flow)
    return flow


def is_float(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jax.dtypes.issubdtype(aval.dtype, jax.numpy.inexact)


def _follow(flow: Flow, jaxpr: Any, given: Sequence[Value], outer: _Pass) -> list[Value]:
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.invars, given, strict=True))

    def value_of(var: Any) -> Value:
        return Value() if isinstance(var, core.Literal) else known.get(var, Value())

    for equation in jaxpr.eqns:
        marks = {scope.name for scope in equation.source_info.name_stack.stack if type(scope).__name__ == "Transform"}
        within = _Pass(outer.forward or "jvp" in marks, outer.backward or "transpose" in marks)
        operands = [value_of(var) for var in equation.invars]
        results = _nested(flow, equation, operands, within) or _primitive(flow, equation, operands, within)
        known.update(zip(equation.outvars, results, strict=True))
    return [value_of(var) for var in jaxpr.outvars]


def _nested(flow: Flow, equation: Any, operands: list[Value], within: _Pass) -> list[Value] | None:
    """The results of an equation that calls another jaxpr. A loop's body is followed once."""
    parameters = equation.params
    if "branches" in parameters:
        branches = [_follow(flow, branch, operands[1:], within) for branch in parameters["branches"]]
        choice = Value(operands[0].depends)
        return [_merged([choice, *versions]) for versions in zip(*branches, strict=True)]
    if "body_jaxpr" in parameters:
        body, operands = parameters["body_jaxpr"], operands[parameters["cond_nconsts"] :]
    else:
        body = parameters.get("jaxpr", parameters.get("call_jaxpr"))
    inner = getattr(body, "jaxpr", body)
    if not isinstance(inner, core.Jaxpr):
        return None
    if (len(inner.invars), len(inner.outvars)) != (len(operands), len(equation.outvars)):
        return None
    results = _follow(flow, inner, operands, within)
    if equation.primitive.name in ("scan", "while"):
        flow.looped.update(place for result in results if result.learnt for place in result.origins)
    return results


def _primitive(flow: Flow, equation: Any, operands: list[Value], within: _Pass) -> list[Value]:
    name = equation.primitive.name
    fresh = [place for operand in operands if not operand.learnt for place in operand.origins]
    if within.forward:
        flow.read.update(fresh)
    if name.startswith(_DRAWING):
        flow.seeds.update(place for place in fresh if not is_float(flow.inputs[place]))
    flow.differentiates |= within.backward
    flow.half |= name in _MIXING[:2] and str(equation.invars[0].aval.dtype) in _HALF
    merged = _merged(operands)
    results = []
    for var in equation.outvars:
        origins: dict[int, int] = {}
        if not within.backward and name not in _MIXING:
            for source, operand in zip(equation.invars, operands, strict=True):
                # A key changes its size as it is split.
                if operand.origins and (_size(source.aval) == _size(var.aval) or not is_float(var.aval)):
                    origins = _nearest(origins, operand.origins, 1)
        forward = is_float(var.aval) and (within.forward or merged.forward)
        results.append(Value(merged.depends, origins, forward, merged.learnt or within.backward))
    return results


def _merged(values: Sequence[Value]) -> Value:
    origins: dict[int, int] = {}
    for value in values:
        origins = _nearest(origins, value.origins, 1)
    return Value(_union(values), origins, any(value.forward for value in values), any(value.learnt for value in values))


def _union(values: Sequence[Value]) -> int:
    bits = 0
    for value in values:
        bits |= value.depends
    return bits


def _nearest(known: dict[int, int], others: dict[int, int], further: int) -> dict[int, int]:
    return known | {place: min(count + further, known.get(place, count + further)) for place, count in others.items()}


def pair(flow: Flow, without: Container[int] = ()) -> dict[int, int]:
    """An output is the next version of the nearest input of its shape. A weight is nearer than its momentum."""
    candidates = []
    for output, result in enumerate(flow.results):
        for place, count in result.origins.items():
            if place not in without and _kind(flow.inputs[place]) == _kind(flow.outputs[output]):
                candidates.append((count, place, output))
    return best_pairs(candidates)


def best_pairs(candidates: list[tuple[int, int, int]]) -> dict[int, int]:
    """Each candidate is a cost, an input and an output. The cheapest are taken, and no input or output twice."""
    pairs: dict[int, int] = {}
    taken = set()
    for _, place, output in sorted(candidates):
        if place not in pairs and output not in taken:
            pairs[place] = output
            taken.add(output)
    return pairs


def _kind(aval: Any) -> tuple[Any, bool]:
    return getattr(aval, "shape", None), is_float(aval)


def _size(aval: Any) -> int:
    return int(getattr(aval, "size", 0))
