"""Payloads to JSON and back, checked against their annotations in both directions."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from inspect import Parameter
from types import GenericAlias
from typing import Any, NotRequired, TypedDict

import msgspec

from postroad.core.codec import encoding, models, signatures, unions
from postroad.core.codec.comparison import difference
from postroad.core.codec.decoding import build_decoder, why_impossible
from postroad.core.codec.encoding import to_json_value
from postroad.core.codec.hints import is_pydantic, reachable
from postroad.core.codec.sizes import (
    Measure,
    NotPlain,
    min_size,
    plain_measure,
    walk,
)
from postroad.core.envelope import MAX_BODY_BYTES, check_body, too_deep, too_large
from postroad.core.errors import ConfigError, InvalidMessage, InvalidPayload, did_you_mean
from postroad.core.text import summarise

__all__ = ["ArgumentsCodec", "Codec", "ReturnCodec", "is_pydantic", "to_json_value"]

_WRAPS_HINT = " If this is a decorator's wrapper, put @functools.wraps(function) on it instead."


class Codec:
    """Encodes and decodes one type of payload.

    Annotations are resolved at first use, so they may name classes that are defined later.
    """

    def __init__(self, name: str, payload_type: Any) -> None:
        self.name = name
        self._type = payload_type

    def encode(
        self, payload: Any, limit: int = MAX_BODY_BYTES, headers: dict[str, str] | None = None
    ) -> bytes:
        """The body for a payload. Raises `InvalidPayload` unless a worker would get it back.

        What the body cannot say is added to `headers`, which must then travel with it: which
        fields of a pydantic model are unset, and which member of an ambiguous union was sent.
        """
        measure = self._measure
        try:
            body = encoding.encode(payload) if measure(payload) <= limit else None
        except (NotPlain, RecursionError, ValueError):
            body = None
        if body is not None:
            check_body(self.name, body, limit)
            return body
        try:
            return self._encode_and_verify(payload, limit, headers)
        except RecursionError:
            raise too_deep(self.name) from None

    def decode(self, body: bytes, headers: dict[str, str] | None = None) -> Any:
        """The payload in a body. Raises `InvalidMessage` if it does not fit the annotations."""
        try:
            return self._decode_with(body, headers) if headers else self._decode(body)
        except Exception as error:
            raise InvalidMessage(f"The body is not a valid {self.name}: {_reason(error)}") from None

    def check(self) -> None:
        """Raise `ConfigError` if the annotations cannot be used."""
        _ = self._decode

    def check_declaration(self) -> None:
        """Like `check`, but allow names that are not defined yet."""
        # A name in a module that is still being imported is a missing attribute.
        with suppress(NameError, AttributeError):
            self._build_checked_decoder()

    def annotation(self) -> Any:
        """The type of the whole payload."""
        return self._type

    def _decode_with(self, body: bytes, headers: dict[str, str]) -> Any:
        if members := headers.get(unions.MEMBERS_HEADER):
            payload = unions.decode_with_header(self._decode, body, members)
        else:
            payload = self._decode(body)
        if unset := headers.get(models.UNSET_HEADER):
            models.restore_unset(payload, unset)
        return payload

    def _encode_and_verify(self, payload: Any, limit: int, headers: dict[str, str] | None) -> bytes:
        """Try each way to write the payload, until one decodes to an equal value."""
        if (size := min_size(payload)) > limit:
            raise too_large(self.name, f"at least {size:,}", limit)
        encoders = [encoding.encode]
        if self._has_models:
            encoders += [encoding.encode_renamed, encoding.encode_sparse]
            unset, is_complete = models.unset_header(payload)
            if unset and headers is not None:
                headers[models.UNSET_HEADER] = unset
            if not is_complete:
                encoders.reverse()  # A field that is left out of the body arrives unset too.
        problems = {}
        for encode in encoders:
            try:
                body = encode(payload)
                check_body(self.name, body, limit)
                problem = self._verify(payload, body, headers)
            except (InvalidPayload, RecursionError, MemoryError):
                raise
            except Exception as error:  # A user's validator may raise anything.
                problem = f"{_reason(error)}. Pass values that match the annotations."
            if problem is None:
                return body
            problems[encode] = problem
        # The renamed form has no errors that are only about aliases.
        problem = problems.get(encoding.encode_renamed, problems[encoding.encode])
        if any(isinstance(each, float) and not math.isfinite(each) for each in walk(payload)):
            problem += " JSON has no NaN or infinity."
        raise InvalidPayload(f"Cannot send {self.name}: {problem}")

    def _verify(self, payload: Any, body: bytes, headers: dict[str, str] | None) -> str | None:
        """How the decoded body differs from the payload, even with its union members named."""
        problem = difference(payload, self._decode(body))
        if problem is None or headers is None:
            return problem
        if members := unions.members_header(self._decode, body, payload):
            problem = difference(payload, unions.decode_with_header(self._decode, body, members))
            if problem is None:
                headers[unions.MEMBERS_HEADER] = members
        return problem

    @cached_property
    def _decode(self) -> unions.Decode:
        try:
            return self._build_checked_decoder()
        except (NameError, AttributeError) as error:
            raise self._unusable(
                error, "Define or import their types at the top level of the module."
            ) from None

    @cached_property
    def _measure(self) -> Measure:
        self.check()
        return self._build_measure()

    @cached_property
    def _has_models(self) -> bool:
        self.check()
        return any(map(is_pydantic, reachable(self._all_annotations())))

    def _build_checked_decoder(self) -> unions.Decode:
        try:
            reason = why_impossible(self.annotation())
            if reason is None:
                return self._build_decoder()
        except TypeError as error:
            reason = str(error)
        raise self._unusable(
            reason, "Use types that JSON can hold, such as a dataclass, or send an id instead."
        )

    def _unusable(self, reason: object, remedy: str) -> ConfigError:
        return ConfigError(f"The annotations of {self.name} cannot be used: {reason}. {remedy}")

    def _all_annotations(self) -> Any:
        return self._type

    def _build_decoder(self) -> unions.Decode:
        return build_decoder(self._type)

    def _build_measure(self) -> Measure:
        return plain_measure(self._type)


class ArgumentsCodec(Codec):
    """The codec of a task, whose payload is an object of its arguments by name."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        super().__init__(name, function)
        self._signature = signatures.signature_of(function)
        parameters = self._signature.parameters.values()
        for p in parameters:
            if p.kind in (p.VAR_POSITIONAL, p.POSITIONAL_ONLY):
                raise ConfigError(
                    f"{name} takes '{p}' by position only, but a task's arguments travel by name."
                    " Make it an ordinary parameter, with a list for several values."
                    + (_WRAPS_HINT if signatures.is_bare_wrapper(function) else "")
                )
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.rest = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
        """The name of the `**kwargs` parameter, if there is one."""
        self.names = {p.name for p in parameters if p.name != self.rest}
        injection = signatures.injection_of(function)
        self.injected = self.names if injection.any_name else self.names & injection.names
        """The parameters that a decorator may supply."""
        optional = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.required = self.names - self.injected - optional.keys()
        # `...` stands for the unknown default of a keyword argument that a decorator consumes.
        self.defaults = {name: value for name, value in optional.items() if value is not ...}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Name the arguments of a call. Defaults are left for the worker to apply."""
        arguments = dict(zip(self._positional, args), **kwargs)  # noqa: B905 (strict= is slow)
        if not kwargs and len(args) == len(self._positional) == len(self.names):
            return arguments
        all_named_once = len(arguments) == len(args) + len(kwargs)
        if not (all_named_once and self.required <= arguments.keys() <= self.names):
            self._check_call(args, kwargs)
        return arguments

    def hints(self) -> dict[str, Any]:
        """The annotation of each parameter. The return annotation is never evaluated."""
        parameters = signatures.signature_of(self._type).parameters
        return {name: self._resolve(parameter) for name, parameter in parameters.items()}

    def annotation(self) -> Any:
        fields = {
            name: hint if name in self.required else NotRequired[hint]
            for name, hint in self.hints().items()
            if name != self.rest
        }
        return TypedDict("Arguments", fields)  # type: ignore[operator]

    def _resolve(self, parameter: Parameter) -> Any:
        try:
            return signatures.resolve(self._type, parameter)
        except NameError:
            if parameter.name not in self.injected:
                raise
            return Any  # The type of an injected argument may exist for type checkers alone.

    def _check_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            given = self._signature.bind_partial(*args, **kwargs).arguments
            for name in self._signature.parameters:
                if name in self.required and name not in given:
                    raise TypeError(f"missing a required argument: {name!r}")
        except TypeError as error:
            hints = "".join(did_you_mean(name, self.names) for name in kwargs.keys() - self.names)
            raise InvalidPayload(
                f"Cannot send {self.name}: {error}. It takes {self._signature}.{hints}"
            ) from None

    def _all_annotations(self) -> Any:
        return GenericAlias(tuple, tuple(self.hints().values()))

    def _build_decoder(self) -> unions.Decode:
        decode_named = build_decoder(self.annotation())
        if self.rest is None:
            return decode_named
        decode_other = build_decoder(self.hints()[self.rest])

        def decode_all(body: bytes) -> Any:
            raw = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
            others = {
                name: decode_other(bytes(raw[name])) for name in raw if name not in self.names
            }
            return decode_named(body) | others

        return decode_all

    def _build_measure(self) -> Measure:
        measures = {name: plain_measure(hint) for name, hint in self.hints().items()}
        measure_other = measures.pop(self.rest) if self.rest else plain_measure(object)

        def measure(arguments: dict[str, Any]) -> int:
            size = 0
            for name, value in arguments.items():
                size += measures.get(name, measure_other)(value)
            return size

        return measure


class ReturnCodec(Codec):
    """The codec of a function's return value."""

    def annotation(self) -> Any:
        hint = signatures.signature_of(self._type).return_annotation
        return signatures.resolve(
            self._type, Parameter("value", Parameter.KEYWORD_ONLY, annotation=hint)
        )

    def _all_annotations(self) -> Any:
        return self.annotation()

    def _build_decoder(self) -> unions.Decode:
        return build_decoder(self.annotation())

    def _build_measure(self) -> Measure:
        return plain_measure(self.annotation())


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, ValueError | TypeError) else summarise(error)
