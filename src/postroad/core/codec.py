"""Payloads to JSON and back, checked against their annotations in both directions."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Any, NotRequired, TypedDict, get_type_hints

import msgspec

from postroad.core.envelope import MAX_BODY_BYTES, check_body, too_deep
from postroad.core.errors import ConfigError, InvalidMessage, InvalidPayload, did_you_mean
from postroad.core.text import brief, summarise

Decode = Callable[[bytes], Any]


class Codec:
    """One type of payload. Annotations are read at first use, so they may refer ahead."""

    def __init__(self, name: str, payload_type: Any) -> None:
        self.name = name
        self._type = payload_type

    def encode(self, payload: Any, limit: int = MAX_BODY_BYTES) -> bytes:
        """The body for a payload, provided that a worker would get the same payload back."""
        decode = self._decode
        try:
            body = _encoder.encode(payload)
            check_body(self.name, body, limit)
            changed = difference(payload, decode(body))
        except InvalidPayload:
            raise
        except RecursionError:
            raise too_deep(self.name) from None
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidPayload(
                f"Cannot send {self.name}: {error}. Pass values that match the annotations and"
                " that JSON can hold, which NaN and infinity are not."
            ) from None
        if changed:
            raise InvalidPayload(
                f"Cannot send {self.name}: {changed}. Pass a value of the annotated type, or"
                " annotate it with the type that you pass."
            )
        return body

    def decode(self, body: bytes) -> Any:
        try:
            return self._decode(body)
        except Exception as error:
            reason = str(error) if isinstance(error, ValueError) else summarise(error)
            raise InvalidMessage(f"The body is not a valid {self.name}: {reason}") from None

    def check(self) -> None:
        """Fail now, not at the first message, if the annotations cannot be used."""
        _ = self._decode

    @cached_property
    def _decode(self) -> Decode:
        try:
            return self._build_decoder()
        except (NameError, TypeError) as error:
            raise ConfigError(
                f"The annotations of {self.name} cannot be used: {error}. Use types that JSON can"
                " hold, and define or import them at the top level of the module."
            ) from None

    def _build_decoder(self) -> Decode:
        return _decoder(self._type)


class ArgumentsCodec(Codec):
    """A task's payload: an object of its arguments by name."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        super().__init__(name, function)
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        for p in parameters:
            if p.kind in (p.VAR_POSITIONAL, p.POSITIONAL_ONLY):
                raise ConfigError(
                    f"{name} takes '{p}' by position only, but a task's arguments travel by name."
                    " Make it an ordinary parameter, with a list for several values."
                )
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.rest = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
        self.names = {p.name for p in parameters} - {self.rest}
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._required = self.names - self.defaults.keys()

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Name the arguments of a call. Defaults are left for the worker to apply."""
        arguments = dict(zip(self._positional, args), **kwargs)  # noqa: B905 (strict= is slow)
        if not kwargs and len(args) == len(self._positional) == len(self.names):
            return arguments
        plain = len(arguments) == len(args) + len(kwargs)
        if not (plain and self._required <= arguments.keys() <= self.names):
            self._check_call(args, kwargs)
        return arguments

    def _check_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            self._signature.bind_partial(*args, **kwargs)
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            known = [name for name in self.names if name]
            hints = "".join(did_you_mean(name, known) for name in kwargs.keys() - self.names)
            raise InvalidPayload(
                f"Cannot send {self.name}: {error}. It takes {self._signature}.{hints}"
            ) from None

    def _build_decoder(self) -> Decode:
        hints = self.hints()
        fields = {
            name: NotRequired[hint] if name in self.defaults else hint
            for name, hint in hints.items()
            if name != self.rest
        }
        decode_named = _decoder(TypedDict("Arguments", fields))  # type: ignore[operator]
        if self.rest is None:
            return decode_named
        decode_other = _decoder(hints[self.rest])

        def decode_all(body: bytes) -> Any:
            raw = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
            others = {name: decode_other(bytes(raw[name])) for name in raw if name not in fields}
            return decode_named(body) | others

        return decode_all

    def hints(self) -> dict[str, Any]:
        # Only the parameters': the return type may be a name that exists for type checkers alone.
        def parameters() -> None: ...

        for name, p in self._signature.parameters.items():
            parameters.__annotations__[name] = Any if p.annotation is p.empty else p.annotation
        namespace = getattr(inspect.unwrap(self._type), "__globals__", {})
        hints = get_type_hints(parameters, namespace, include_extras=True)
        return {name: hints[name] for name in self._signature.parameters}


def to_json_value(value: Any) -> Any:
    return msgspec.to_builtins(value, enc_hook=str)


def _decoder(payload_type: Any) -> Decode:
    if is_pydantic(payload_type):
        return payload_type.model_validate_json  # type: ignore[no-any-return]
    return msgspec.json.Decoder(payload_type, dec_hook=_decode_model).decode


def _encode_model(value: Any) -> msgspec.Raw:
    if not is_pydantic(type(value)):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}")
    return msgspec.Raw(value.model_dump_json(by_alias=True, round_trip=True, warnings=False))


def _decode_model(cls: Any, value: Any) -> Any:
    # Through JSON text, since a strict model takes dates and the like only from there.
    return cls.model_validate_json(msgspec.json.encode(value)) if is_pydantic(cls) else value


_encoder = msgspec.json.Encoder(enc_hook=_encode_model)


def field_names(cls: type[Any]) -> list[str] | None:
    """The fields of a dataclass, Struct, attrs class or pydantic model. None for other classes."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if hasattr(cls, "__struct_fields__"):
        return list(cls.__struct_fields__)
    if hasattr(cls, "__attrs_attrs__"):
        return [field.name for field in cls.__attrs_attrs__]
    return list(cls.model_fields) if is_pydantic(cls) else None


def is_pydantic(cls: object) -> bool:
    return hasattr(cls, "model_validate_json")


def difference(sent: Any, arrived: Any, path: str = "") -> str | None:
    """Describe the first difference that a handler could notice, if there is one."""
    if sent == arrived or _equal_but_for_quirks(sent, arrived):
        return None
    parts: list[tuple[str, Any, Any]]
    if isinstance(sent, Mapping) and isinstance(arrived, Mapping) and sent.keys() == arrived.keys():
        parts = [(f"{path}[{k!r}]" if path else str(k), sent[k], arrived[k]) for k in sent]
    elif _is_array(sent) and _is_array(arrived) and len(sent) == len(arrived):
        parts = [(f"{path}[{i}]", item, arrived[i]) for i, item in enumerate(sent)]
    elif type(sent) is type(arrived) and (names := field_names(type(sent))) is not None:
        prefix = f"{path}." if path else ""
        parts = [(prefix + n, getattr(sent, n, None), getattr(arrived, n, None)) for n in names]
    else:
        return f"{path or 'it'} is {brief(sent)} but would arrive as {brief(arrived)}"
    return next(filter(None, (difference(old, new, where) for where, old, new in parts)), None)


def _is_array(value: object) -> bool:
    return isinstance(value, list | tuple)


def _equal_but_for_quirks(sent: Any, arrived: Any) -> bool:
    if isinstance(sent, datetime) and isinstance(arrived, datetime):
        # In the hour that a clock change repeats, == is false across zones even for one instant.
        return sent.isoformat() == arrived.isoformat()
    return isinstance(sent, Decimal) and repr(sent) == repr(arrived)
