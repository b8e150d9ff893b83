"""What a handler can be called with, whether it is a function, a partial, a method or an object."""

import ast
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from inspect import Parameter, Signature
from itertools import takewhile
from types import CodeType
from typing import Any

from postroad.core.codec.hints import evaluate, module_globals

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Evaluating the annotations would fail on a name that is defined further down.
    _signature = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _signature = inspect.signature


@dataclass
class Injection:
    """What a decorator's wrapper does to the arguments that it passes on."""

    leading: int = 0
    """How many positional arguments it puts before the caller's."""
    names: set[str] = field(default_factory=set)
    """The keyword arguments that it supplies."""
    any_name: bool = False
    """Whether it may supply keyword arguments whose names its source does not show."""
    consumed: set[str] = field(default_factory=set)
    """The keyword arguments that it takes out for itself."""


def signature_of(function: Callable[..., Any]) -> Signature:
    """The parameters that a caller can pass, after decorators have added and removed theirs."""
    if not _is_wrapper(function):
        return _signature(function)
    own = _signature(function, follow_wrapped=False).parameters.values()
    inner = signature_of(function.__wrapped__).parameters  # type: ignore[attr-defined]
    # `functools.wraps` has replaced the wrapper's annotations with those of the inner function.
    named = {p.name: p for p in own if p.kind not in _VARIADIC}
    if not any(p.kind in _VARIADIC for p in own):
        return Signature(list(named.values()))
    injection = _inspect_wrapper(function)
    supplied = set(list(inner)[: injection.leading]) - injection.consumed
    passed_on = [p for p in inner.values() if p.name not in supplied or p.kind in _VARIADIC]
    parameters = named | {p.name: p for p in passed_on if p.name not in named}
    for name in sorted(injection.consumed - inner.keys() - named.keys()):
        parameters[name] = Parameter(name, Parameter.KEYWORD_ONLY, default=...)
    try:
        return Signature(sorted(parameters.values(), key=lambda p: p.kind))
    except ValueError:  # A required parameter would follow one with a default.
        return _signature(function)


def injection_of(function: Callable[..., Any]) -> Injection:
    """The keyword arguments that all the decorators of a function supply or consume."""
    total = Injection()
    for layer in _layers(function):
        if hasattr(layer, "__wrapped__") and not hasattr(layer, "__signature__"):
            injection = _inspect_wrapper(layer)
            total.names |= injection.names
            total.consumed |= injection.consumed
            total.any_name |= injection.any_name
    return total


def takes_one_argument(function: Callable[..., Any]) -> bool:
    """Whether a call with one positional argument gives every parameter a value."""
    signature, injection = signature_of(function), injection_of(function)
    try:
        given = signature.bind_partial(None).arguments
    except TypeError:
        return False
    return injection.any_name or all(
        name in given or name in injection.names or p.default is not p.empty or p.kind in _VARIADIC
        for name, p in signature.parameters.items()
    )


def resolve(function: Callable[..., Any], parameter: Parameter) -> Any:
    """A parameter's annotation as a type. Raises NameError if it uses an undefined name."""
    if parameter.annotation is parameter.empty:
        return Any
    innermost = _layers(function)[-1]
    namespace = getattr(innermost, "__globals__", None) or module_globals(innermost)
    variables = {each.__name__: each for each in getattr(innermost, "__type_params__", ())}
    return evaluate(parameter.annotation, namespace, variables)


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, _layers(function, decorators=False)))


def is_generator(function: Callable[..., Any]) -> bool:
    called = _layers(function, decorators=False)[-1]
    return inspect.isgeneratorfunction(called) or inspect.isasyncgenfunction(called)


def is_unbound_method(function: Callable[..., Any]) -> bool:
    """Whether this is written in a class, and still needs its `self` or `cls`."""
    if isinstance(function, classmethod):
        return True
    scope, _, name = getattr(function, "__qualname__", "").rpartition(".")
    first = next(iter(signature_of(function).parameters.values()), None)
    if not scope or scope.endswith("<locals>") or not first or first.name not in ("self", "cls"):
        return False
    # In `app.task(Order.ship)`, an annotated `self` is an argument like any other.
    is_on_its_class = getattr(module_globals(function).get(scope), name, None) is function
    return first.annotation is first.empty or not is_on_its_class


def is_bare_wrapper(function: Callable[..., Any]) -> bool:
    """Whether this looks like a decorator's wrapper that was made without `functools.wraps`."""
    return "<locals>" in getattr(_layers(function)[-1], "__qualname__", "")


def _is_wrapper(function: Any) -> bool:
    """Whether this is a function made with `functools.wraps` that states no signature itself."""
    if not (inspect.isfunction(function) and hasattr(function, "__wrapped__")):
        return False
    return not hasattr(function, "__signature__")


def _layers(function: Any, decorators: bool = True) -> list[Any]:
    """A callable, then the callable that it calls, and so on down to the user's function."""
    if isinstance(function, functools.partial):
        inner = function.func
    elif isinstance(function, staticmethod) or inspect.ismethod(function):
        inner = function.__func__
    elif decorators and hasattr(function, "__wrapped__"):
        inner = function.__wrapped__
    elif inspect.isfunction(call := type(function).__call__):
        inner = call
    else:
        return [function]
    return [function, *_layers(inner, decorators)]


def _inspect_wrapper(wrapper: Any) -> Injection:
    """What one wrapper injects. It is a function, or an object with a `__call__` method."""
    if inspect.isfunction(wrapper):
        code, variables = wrapper.__code__, {}
        for name, cell in zip(code.co_freevars, wrapper.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                variables[name] = cell.cell_contents
    elif inspect.isfunction(call := type(wrapper).__call__):
        code = call.__code__
        variables = {f"self.{k}": v for k, v in getattr(wrapper, "__dict__", {}).items()}
    else:
        return Injection()
    if not code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        return Injection()
    wrapped = frozenset(name for name, value in variables.items() if value is wrapper.__wrapped__)
    return _read_source(code, wrapped)


@functools.lru_cache(maxsize=256)
def _read_source(code: CodeType, wrapped: frozenset[str]) -> Injection:
    """Read a wrapper's source, since `(*args, **kwargs)` says nothing about what it adds.

    `wrapped` holds the names by which the source refers to the function that it wraps.
    """
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return Injection(any_name=True)
    _, args, kwargs = inspect.getargs(code)
    injection = Injection()

    def is_name(node: ast.AST, name: str | None) -> bool:
        return isinstance(node, ast.Name) and node.id == name

    def supply(key: ast.AST | None) -> None:
        if isinstance(key, ast.Constant):
            injection.names.add(str(key.value))
        else:
            injection.any_name = True

    leading = []
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(target, key, ast.Store()) if is_name(target, kwargs):
                supply(key)
            case ast.Name(name, ast.Store()) if name == kwargs:
                supply(None)
            case ast.Call(ast.Attribute(target, method), given) if is_name(target, kwargs):
                if method == "pop" and given and isinstance(given[0], ast.Constant):
                    injection.consumed.add(str(given[0].value))
                elif method in ("setdefault", "update"):
                    supply(given[0] if given else None)
            case ast.Call(called, given, keywords) if ast.unparse(called) in wrapped:
                before = list(takewhile(lambda each: not isinstance(each, ast.Starred), given))
                rest = [getattr(each, "value", each) for each in given[len(before) :]]
                forwards = is_name(rest[0], args) if rest else any(not k.arg for k in keywords)
                leading.append(len(before) if forwards else 0)
                for keyword in keywords:
                    if keyword.arg or not is_name(keyword.value, kwargs):
                        supply(ast.Constant(keyword.arg) if keyword.arg else None)
    injection.leading = min(leading, default=0)
    return injection
