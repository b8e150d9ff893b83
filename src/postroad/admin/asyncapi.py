"""An app's declarations as an AsyncAPI 3 document. It needs no broker, and names none."""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NotRequired, TypedDict

import msgspec

from postroad.client.registry import Registry
from postroad.core.codec import ArgumentsCodec, is_pydantic
from postroad.core.errors import ConfigError
from postroad.core.events import EventType, event_type_of
from postroad.core.handler import EventHandler, Handler, TaskHandler

Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_HOLD_A_SCHEMA = "items", "additionalProperties", "propertyNames", "contains", "not"
_HOLD_A_LIST = "anyOf", "oneOf", "allOf", "prefixItems"
_HOLD_A_MAP = "properties", "patternProperties"


def describe(registry: Registry, module: str) -> Json:
    """`module` is the app's own, which may import events that no handler's module does."""
    document = _Document()
    for handler in registry.handlers.values():
        handler.check()
        if isinstance(handler, TaskHandler):
            document.add_task(handler)
        elif isinstance(handler, EventHandler):
            document.add_subscription(handler)
    # No declaration says what an app publishes, so these get a channel and no operation.
    modules = {module, *(handler.function.__module__ for handler in registry.handlers.values())}
    for contract in _events_in(modules):
        document.add_event(contract)
    return {
        "asyncapi": "3.0.0",
        "info": {"title": registry.name, "version": "unversioned"},
        "defaultContentType": "application/json",
        "channels": document.channels,
        "operations": document.operations,
        "components": {"schemas": document.schemas},
    }


class _Document:
    def __init__(self) -> None:
        self.channels: Json = {}
        self.operations: Json = {}
        self.schemas: Json = {}

    def add_task(self, task: TaskHandler) -> None:
        queue = task.spec.name
        channel = _identifier(f"task.{queue}")
        payload = self._arguments(channel, task.codec)
        self._add_channel(channel, queue, task.name, task.spec.key, payload)
        self._add_operation(f"{queue}.send", "send", channel, task)
        self._add_operation(f"{queue}.receive", "receive", channel, task)

    def add_subscription(self, subscription: EventHandler) -> None:
        for contract in subscription.contracts:  # An operation has one channel.
            name = f"{subscription.spec.name}.receive.{contract.spec.name}"
            self._add_operation(name, "receive", self.add_event(contract), subscription)

    def add_event(self, contract: EventType) -> str:
        event = contract.spec
        channel = _identifier(f"event.{event.name}")
        if channel not in self.channels:
            contract.codec.check()
            payload = self._schema(channel, contract.cls)
            self._add_channel(channel, event.name, event.name, event.key, payload)
            self.channels[channel]["x-postroad-topic"] = event.topic
        return channel

    def _add_channel(
        self, channel: str, address: str, name: str, key: str | None, payload: Json
    ) -> None:
        message = {"name": name, "payload": payload} | ({"x-postroad-key": key} if key else {})
        self.channels[channel] = {"address": address, "messages": {_identifier(name): message}}

    def _add_operation(self, name: str, action: str, channel: str, handler: Handler) -> None:
        text = inspect.getdoc(handler.function) if inspect.isroutine(handler.function) else None
        self.operations[_identifier(name)] = {
            "action": action,
            "channel": {"$ref": f"#/channels/{channel}"},
            **({"description": text} if text else {}),
            "x-postroad-queue": handler.spec.name,
        }

    def _arguments(self, channel: str, codec: ArgumentsCodec) -> Json:
        hints = codec.hints()
        fields = {
            name: NotRequired[hint] if name in codec.defaults else hint
            for name, hint in hints.items()
            if name != codec.rest
        }
        reference = self._schema(channel, TypedDict("Arguments", fields))  # type: ignore[operator]
        schema: Json = self.schemas.pop(reference["$ref"].removeprefix(_SCHEMAS))
        del schema["title"]
        for name, default in codec.defaults.items():
            with suppress(TypeError, ValueError):  # It may be a sentinel, which JSON cannot hold.
                schema["properties"][name]["default"] = msgspec.to_builtins(default)
        if codec.rest:
            schema["additionalProperties"] = self._schema(f"{channel}.rest", hints[codec.rest])
        return schema

    def _schema(self, scope: str, annotation: Any) -> Json:
        """Names are scoped, since two payloads may each have a different `Item`."""
        models: dict[type, Json] = {}

        def describe_model(cls: Any) -> Json:
            if is_pydantic(cls) and cls not in models:
                models[cls] = {}
                inner = f"{scope}.{len(models)}" if cls is not annotation else scope
                schema = cls.model_json_schema()
                models[cls] = self._keep(inner, schema, schema.pop("$defs", {}))
            return models.get(cls, {})  # Any other class reaches its handler as it was sent.

        try:
            (schema,), named = msgspec.json.schema_components(
                [annotation], schema_hook=describe_model
            )
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"The payload of {scope.partition('.')[2]} has no JSON Schema: {error}. Annotate it"
                " with types that JSON can hold."
            ) from None
        return self._keep(scope, schema, named)

    def _keep(self, scope: str, schema: Json, named: Json) -> Json:
        for name, each in named.items():
            self.schemas[_identifier(f"{scope}.{name}")] = _converted(scope, each)
        return dict(_converted(scope, schema))


def _converted(scope: str, schema: Any) -> Any:
    """From JSON Schema 2020-12 with `$defs`, to AsyncAPI's draft 7 with components."""
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for word, value in schema.items():
        if word == "$ref" and value.startswith("#/$defs/"):
            result[word] = _SCHEMAS + _identifier(f"{scope}.{value.removeprefix('#/$defs/')}")
        elif word == "discriminator" and isinstance(value, dict):
            del result[word]  # AsyncAPI's is for inheritance. Each variant has its tag anyway.
        elif word in _HOLD_A_SCHEMA:
            result[word] = _converted(scope, value)
        elif word in _HOLD_A_LIST:
            result[word] = [_converted(scope, each) for each in value]
        elif word in _HOLD_A_MAP:
            result[word] = {name: _converted(scope, each) for name, each in value.items()}
    if "prefixItems" in result:
        result["additionalItems"] = result.get("items", True)
        result["items"] = result.pop("prefixItems")
    return result


def _identifier(name: str) -> str:
    """AsyncAPI's keys are ASCII."""
    return re.sub(r"[^A-Za-z0-9._-]", lambda found: f"_{ord(found[0]):x}_", name)


def _events_in(modules: set[str]) -> Iterator[EventType]:
    for module in sorted(modules):
        for value in vars(sys.modules.get(module, sys)).values():
            # By type first: a lazy proxy among a module's globals could do anything when asked.
            if issubclass(type(value), type):
                with suppress(ConfigError):
                    yield event_type_of(value)
