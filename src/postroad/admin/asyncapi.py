"""Describes an app as an AsyncAPI 3 document, which neither needs nor names a broker."""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NotRequired, TypedDict

import msgspec

from postroad.client.registry import Registry
from postroad.core.codec import ArgumentsCodec, is_pydantic
from postroad.core.codec.decoding import Placeholder, adapt
from postroad.core.errors import ConfigError
from postroad.core.events import EventType, event_type_of
from postroad.core.fields import as_given
from postroad.core.handler import EventHandler, Handler, TaskHandler

Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
# The JSON Schema keywords whose value is a schema, a list of schemas or a map of schemas.
_SCHEMA_KEYWORDS = "items", "additionalProperties", "propertyNames", "contains", "not"
_LIST_KEYWORDS = "anyOf", "oneOf", "allOf", "prefixItems"
_MAP_KEYWORDS = "properties", "patternProperties"


def describe(registry: Registry, module: str) -> Json:
    """Build the document. `module` defines the app, and is searched for events like its handlers'
    modules.
    """
    document = _AsyncAPIDocument()
    for handler in registry.handlers.values():
        handler.check()
        if isinstance(handler, TaskHandler):
            document.add_task(handler)
        elif isinstance(handler, EventHandler):
            document.add_subscription(handler)
    # An app does not declare what it publishes, so an event that it only imports gets a channel
    # and no operation.
    modules = {module, *(handler.function.__module__ for handler in registry.handlers.values())}
    for event_type in _events_in(modules):
        document.add_event(event_type)
    return {
        "asyncapi": "3.0.0",
        "info": {"title": registry.name, "version": "unversioned"},
        "defaultContentType": "application/json",
        "channels": document.channels,
        "operations": document.operations,
        "components": {"schemas": document.schemas},
    }


class _AsyncAPIDocument:
    """The sections of the document, while they are being filled."""

    def __init__(self) -> None:
        self.channels: Json = {}
        self.operations: Json = {}
        self.schemas: Json = {}
        self._placeholders: dict[Placeholder, str] = {}

    def add_task(self, task: TaskHandler) -> None:
        queue = task.spec.name
        channel = _identifier(f"task.{queue}")
        payload = self._arguments(channel, task.codec)
        self._add_channel(channel, queue, task.name, task.spec.key, payload)
        self._add_operation(f"{queue}.send", "send", channel, task)
        self._add_operation(f"{queue}.receive", "receive", channel, task)

    def add_subscription(self, subscription: EventHandler) -> None:
        # An operation can have only one channel, so each event gets its own operation.
        for event_type in subscription.event_types:
            name = f"{subscription.spec.name}.receive.{event_type.spec.name}"
            self._add_operation(name, "receive", self.add_event(event_type), subscription)

    def add_event(self, event_type: EventType) -> str:
        event = event_type.spec
        channel = _identifier(f"event.{event.name}")
        if channel not in self.channels:
            event_type.codec.check()
            payload = self._schema(channel, event_type.cls)
            self._add_channel(channel, event.name, event.name, event.key, payload)
            self.channels[channel]["x-postroad-topic"] = event.topic
        return channel

    def _add_channel(
        self, channel: str, address: str, name: str, key: str | None, payload: Json
    ) -> None:
        message = {"name": name, "payload": payload} | (
            {"x-postroad-key": as_given(key)} if key else {}
        )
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
            name: adapt(hint) if name in codec.required else NotRequired[adapt(hint)]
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
        """Return a type's schema.

        Its components are prefixed with `scope`, because two payloads may each have a different
        class called `Item`.
        """
        models: dict[type, Json] = {}

        def describe_model(cls: Any) -> Json:
            if isinstance(cls, Placeholder):
                return self._placeholder(scope, cls)
            if is_pydantic(cls) and cls not in models:
                models[cls] = {}
                inner = f"{scope}.{len(models)}" if cls is not annotation else scope
                schema = cls.model_json_schema()
                models[cls] = self._add_components(inner, schema, schema.pop("$defs", {}))
            return models.get(cls, {})  # Any other class reaches its handler as it was sent.

        try:
            (schema,), named = msgspec.json.schema_components(
                [adapt(annotation)], schema_hook=describe_model
            )
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"The payload of {scope.partition('.')[2]} has no JSON Schema: {error}. Annotate it"
                " with types that JSON can hold."
            ) from None
        return self._add_components(scope, schema, named)

    def _placeholder(self, scope: str, placeholder: Placeholder) -> Json:
        """Return a reference to the schema of a type that msgspec cannot describe itself."""
        if placeholder not in self._placeholders:
            name = _identifier(f"{scope}.{placeholder.__name__}{len(self._placeholders)}")
            self._placeholders[placeholder] = name
            alternatives = enumerate(placeholder.alternatives)
            self.schemas[name] = {
                "anyOf": [self._schema(f"{name}.{i}", each) for i, each in alternatives]
            }
        return {"$ref": _SCHEMAS + self._placeholders[placeholder]}

    def _add_components(self, scope: str, schema: Json, named: Json) -> Json:
        for name, each in named.items():
            self.schemas[_identifier(f"{scope}.{name}")] = _to_draft_7(scope, each)
        return dict(_to_draft_7(scope, schema))


def _to_draft_7(scope: str, schema: Any) -> Any:
    """Convert JSON Schema 2020-12 with `$defs` to AsyncAPI's draft 7 with components."""
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword == "$ref" and value.startswith("#/$defs/"):
            result[keyword] = _SCHEMAS + _identifier(f"{scope}.{value.removeprefix('#/$defs/')}")
        elif keyword == "discriminator" and isinstance(value, dict):
            # AsyncAPI's discriminator means inheritance. Each variant has its tag field anyway.
            del result[keyword]
        elif keyword in _SCHEMA_KEYWORDS:
            result[keyword] = _to_draft_7(scope, value)
        elif keyword in _LIST_KEYWORDS:
            result[keyword] = [_to_draft_7(scope, each) for each in value]
        elif keyword in _MAP_KEYWORDS:
            result[keyword] = {name: _to_draft_7(scope, each) for name, each in value.items()}
    if "prefixItems" in result:
        result["additionalItems"] = result.get("items", True)
        result["items"] = result.pop("prefixItems")
    return result


def _identifier(name: str) -> str:
    """Escape the characters that AsyncAPI does not allow in a key."""
    return re.sub(r"[^A-Za-z0-9._-]", lambda found: f"_{ord(found[0]):x}_", name)


def _events_in(modules: set[str]) -> Iterator[EventType]:
    """Yield the event types among the globals of these modules."""
    for module in sorted(modules):
        for value in vars(sys.modules.get(module, sys)).values():
            # `isinstance` would read `value.__class__`, which makes a lazy proxy run its code.
            if issubclass(type(value), type):
                with suppress(ConfigError):
                    yield event_type_of(value)
