"""Finding the apps that a command line names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType

from postroad.client.registry import Registry
from postroad.core.errors import ConfigError, did_you_mean
from postroad.core.handler import Handler


def load_registry(target: str) -> Registry:
    """Import the app that MODULE:APP names, and return its registry."""
    module_name, _, attribute = target.partition(":")
    if module_name.endswith(".py") or not all(map(str.isidentifier, module_name.split("."))):
        dotted = ".".join(Path(module_name.removesuffix(".py")).parts) or "shop"
        raise ConfigError(
            f"{target!r} does not name a module. Write MODULE:APP as you would import it, such as"
            f" {dotted}:{attribute or 'app'}."
        )
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        nearby = [path.stem for path in Path.cwd().glob("*.py")]
        raise ConfigError(
            f"There is no module {module_name!r} in {Path.cwd()} or on the import path. Run the"
            f" command from your project's folder.{did_you_mean(module_name, nearby)}"
        ) from None
    found = reduce(lambda owner, name: getattr(owner, name, None), attribute.split("."), module)  # type: ignore[arg-type,return-value]
    if registry := registry_of(found):
        return registry
    choices = " or ".join(f"{module_name}:{name}" for name in apps_in(module))
    remedy = f"Use {choices}." if choices else f"{module_name} has none at its top level."
    raise ConfigError(f"{target!r} does not name an App. {remedy}")


def registry_of(app: object) -> Registry | None:
    # Only the type is examined, because a module's globals may hold lazy proxies with side effects.
    is_app = any(cls.__module__ == "postroad.app" for cls in type(app).__mro__)
    return app._registry if is_app else None  # type: ignore[attr-defined]


def apps_in(module: ModuleType) -> dict[str, Registry]:
    found = {name: registry_of(value) for name, value in vars(module).items()}
    return {name: registry for name, registry in found.items() if registry}


def select_handlers(
    registries: Sequence[Registry], only: Sequence[str] = (), excluded: Sequence[str] = ()
) -> dict[Registry, list[Handler]]:
    """The handlers to run, checked. `only` and `excluded` hold globs on queue names."""
    queues = [queue for registry in registries for queue in registry.handlers]
    # An app that only sends still needs a worker if it has an outbox to relay.
    selected: dict[Registry, list[Handler]] = {
        registry: []
        for registry in registries
        if registry.connections().outbox and not registry.connections().broker_is_store
    }
    if not queues and not selected:
        raise ConfigError(
            f"{' and '.join(registry.name for registry in registries)} has no handlers. Import the"
            " modules with its @app.task and @app.on functions before the worker starts."
        )
    chosen = _matching("--only", only, queues) if only else set(queues)
    chosen -= _matching("--except", excluded, queues)
    if not chosen and not selected:
        raise ConfigError(
            f"--except {' '.join(excluded)} leaves no queue to work on. Narrow it to some of"
            f" {', '.join(queues)}."
        )
    for registry in registries:
        for queue, handler in registry.handlers.items():
            if queues.count(queue) > 1:
                raise ConfigError(f"Two of the apps have a handler for {queue}. Rename one app.")
            if queue in chosen:
                _check(registry, handler)
                selected.setdefault(registry, []).append(handler)
    return selected


def _matching(flag: str, globs: Sequence[str], queues: list[str]) -> set[str]:
    matching = set()
    for glob in globs:
        if not (found := {queue for queue in queues if fnmatchcase(queue, glob)}):
            raise ConfigError(f"{flag} {glob!r} matches none of the queues: {', '.join(queues)}.")
        matching |= found
    return matching


def _check(registry: Registry, handler: Handler) -> None:
    handler.check()
    connections = registry.connections()
    for other in registry.handlers.values():
        if other.options.is_workflow:  # Any of the app's tasks may be one of its steps.
            connections.require_store(f"The workflow {other.spec.name}")
    if handler.spec.start is not None:
        connections.require_log(f"{handler.spec.name} has start=, which")
    if handler.spec.tenant and handler.spec.ordered and not connections.features.tenant_turns:
        remedy = "Pass ordered=False" if handler.spec.events else "Remove key="
        raise ConfigError(
            f"{handler.spec.name} has tenant= and a key, but {connections.connection.url} keeps the"
            f" messages of many keys in one order, so tenants cannot take turns. {remedy}, remove"
            " tenant=, or use SQLite, PostgreSQL or Redis as the broker."
        )
    if option := handler.needs_store_for():
        connections.require_store(f"{handler.spec.name} has {option}=, which")
    if connections.blobs:
        connections.blobs.check()
