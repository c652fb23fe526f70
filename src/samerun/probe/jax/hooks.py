"""Connects the recorder to JAX. No hook may change the run, and none makes JAX trace or compile anything twice."""

import functools
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import core, pjit

from ..patching import wrap
from . import flow, roles, trees
from .arguments import Arguments, parameters_of
from .eager import Eager
from .recorder import JaxRecorder
from .roles import Role, Roles

Function = Callable[..., Any]


class Program:
    """One traced function, for arguments of one structure. What it does is worked out when it is first called."""

    def __init__(self, traced: Any, function: Function) -> None:
        self.label = str(traced.fun_name)
        self._jaxpr, self._out_tree = traced.jaxpr.jaxpr, traced.out_tree
        self._parameters = parameters_of(function)  # to keep the function would be to keep it in JAX's caches
        self._flow: flow.Flow | None = None
        self._paths: list[trees.Path] = []
        self._roles: Roles | None = None
        self._applying: dict[tuple[int, ...], Roles | None] = {}

    def as_gradient_call(self, arguments: Arguments) -> Roles | None:
        jaxpr, self._jaxpr = self._jaxpr, None
        if jaxpr is not None:
            self._flow = flow.analyse(jaxpr, len(arguments.leaves))
            if self._flow.differentiates:
                outputs = jax.tree_util.tree_unflatten(self._out_tree, range(self._out_tree.num_leaves))
                paths = arguments.paths(self._parameters)
                self._roles = roles.of_gradient_call(self._flow, paths, trees.flatten(outputs)[0], self.label)
        return self._roles

    def as_applying_call(self, arguments: Arguments, weights: tuple[int, ...], gradients: set[int]) -> Roles | None:
        if weights not in self._applying and self._flow:
            paths = arguments.paths(self._parameters)
            self._applying[weights] = roles.of_applying_call(self._flow, paths, set(weights), gradients, self.label)
        return self._applying.get(weights)


class Jitted:
    """Stands in for what `jax.jit` returns, whose own `__call__` cannot be replaced."""

    def __init__(self, hooks: "Hooks", jitted: Any) -> None:
        functools.update_wrapper(self, jitted._fun)
        self._samerun: tuple[Hooks, Any, dict[Any, Program]] = hooks, jitted, {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        hooks, jitted, programs = self._samerun
        return hooks.call_jitted(jitted, programs, args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_samerun")[1], name)

    def __reduce__(self) -> Any:
        return operator.getitem, ((self._samerun[1],), 0)

    def __repr__(self) -> str:
        return repr(self._samerun[1])

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        hooks, jitted, _ = self._samerun
        return hooks.trace_ahead(jitted, args, kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).lower()


class Hooks:
    def __init__(self, recorder: JaxRecorder, stand_down: Callable[[Exception], None]) -> None:
        self._recorder, self._stand_down = recorder, stand_down
        self._programs: weakref.WeakKeyDictionary[Any, Program] = weakref.WeakKeyDictionary()
        self._ahead: weakref.WeakKeyDictionary[Any, Program] = weakref.WeakKeyDictionary()
        """By each stage of compiling ahead of time."""
        self._work: bool | None = None
        self._eager = Eager(recorder, self.is_watching)

    def connect(self) -> None:
        """Raises if JAX lacks what the hooks rely on, before any of them could break the job."""
        _static(Jitted(self, jax.jit(abs)))
        core.trace_state_clean()
        wrap(pjit, "make_jit", lambda make, /, *args, **kwargs: Jitted(self, make(*args, **kwargs)))
        wrap(jax.stages.Traced, "lower", self._next_stage)
        wrap(jax.stages.Lowered, "compile", self._next_stage)
        wrap(jax.stages.Compiled, "__call__", self._call_compiled)
        self._eager.connect()
        if not isinstance(jax.jit(abs), Jitted):
            raise TypeError("jax.jit does not go through make_jit")

    def is_watching(self) -> bool:
        """False inside a transformation, where values are tracers."""
        if not core.trace_state_clean():
            return False
        if self._work is None:
            self._test()
        return bool(self._work)

    def call_jitted(self, jitted: Any, programs: dict[Any, Program], args: Any, kwargs: Any) -> Any:
        """`programs` are those that this function has run, by signature."""
        if not self.is_watching() or jax.config.jax_disable_jit:
            return jitted(*args, **kwargs)
        try:
            arguments = Arguments(args, kwargs, _static(jitted))
            program = programs.get(signature := arguments.signature())
        except (TypeError, ValueError):  # JAX refuses such arguments too, in better words
            return jitted(*args, **kwargs)
        if program is None:
            # The call finds this trace in JAX's cache. If it raises, the call would have raised the same.
            program = programs[signature] = self._program(jitted, jitted.trace(*args, **kwargs))
        return self._call(jitted, program, arguments)

    def trace_ahead(self, jitted: Any, args: Any, kwargs: Any) -> Any:
        traced = jitted.trace(*args, **kwargs)
        if self.is_watching():
            self._ahead[traced] = self._program(jitted, traced)
        return traced

    def _program(self, jitted: Any, traced: Any) -> Program:
        if traced.jaxpr not in self._programs:
            self._programs[traced.jaxpr] = Program(traced, jitted._fun)
        return self._programs[traced.jaxpr]

    def _next_stage(self, make: Function, stage: Any, /, *args: Any, **kwargs: Any) -> Any:
        following = make(stage, *args, **kwargs)
        if self._work and stage in self._ahead:
            self._ahead[following] = self._ahead[stage]
        return following

    def _call_compiled(self, call: Function, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_watching() or compiled not in self._ahead:
            return call(compiled, *args, **kwargs)
        return self._call(functools.partial(call, compiled), self._ahead[compiled], Arguments(args, kwargs))

    def _call(self, function: Function, program: Program, arguments: Arguments) -> Any:
        recorder, gradient, applying = self._recorder, None, None
        try:
            gradient = program.as_gradient_call(arguments)
        except Exception as error:  # a kind of jaxpr that we cannot read
            self._stand_down(error)
        with recorder.journal.guard():
            if not gradient and (weights := recorder.weights_among(arguments.leaves)):
                applying = program.as_applying_call(
                    arguments, tuple(weights), recorder.gradients_among(arguments.leaves)
                )
        if gradient and not gradient.updates:
            self._eager.watch_optax()
        if gradient:
            return recorder.gradient_call(function, program.label, arguments, gradient)
        if applying:
            return recorder.applying_call(function, arguments, applying)
        return arguments.pass_to(function)

    def _test(self) -> None:
        """Trace a step whose roles are known. This waits for the job's first call, as it may start a back end."""
        self._work = False
        try:
            _check_roles()
        except Exception as error:
            self._stand_down(error)
        else:
            self._work = True


def _static(jitted: Any) -> list[int | str]:
    return [*jitted._jit_info.static_argnums, *jitted._jit_info.static_argnames]


def _check_roles() -> None:
    def step(weight: Any, momentum: Any, key: Any, batch: Any) -> Any:
        gradient = jax.grad(lambda w: (batch @ w * jax.random.normal(key)).sum())(weight)
        return weight - (momentum + gradient), momentum + gradient

    inner = jax.jit(step)._samerun[1]
    args = np.zeros(3, "f4"), np.zeros(3, "f4"), jax.eval_shape(jax.random.key, 0), np.zeros((2, 3), "f4")
    traced = inner.trace(*args)
    weakref.ref(traced), weakref.ref(traced.jaxpr)
    found = Program(traced, step).as_gradient_call(Arguments(args, {}, _static(inner)))
    if not found or found.roles != [Role.WEIGHT, Role.STATE, Role.KEY, Role.INPUT]:
        raise ValueError("a known step's arguments are not told apart")
