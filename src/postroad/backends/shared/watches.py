"""The records that this process watches, as every store keeps track of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping


class Watches:
    """Callbacks by record name. Iterating over this gives the names."""

    def __init__(self) -> None:
        self._callbacks: dict[str, dict[object, Callable[[], None]]] = {}
        self._versions: dict[str, int | None] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._callbacks)

    def __len__(self) -> int:
        return len(self._callbacks)

    def add(self, name: str, on_change: Callable[[], None]) -> Callable[[], None]:
        """Return the function that removes the callback. Calling that twice does no harm."""
        token = object()
        callbacks = self._callbacks.setdefault(name, {})
        callbacks[token] = on_change

        def remove() -> None:
            if callbacks.pop(token, None) is not None and not callbacks:
                del self._callbacks[name]
                self._versions.pop(name, None)

        return remove

    def notify(self, names: Iterable[str]) -> None:
        # A callback may end a watch, so both loops go over copies.
        for name in list(names):
            for on_change in list(self._callbacks.get(name, {}).values()):
                on_change()

    def notify_changed(self, versions: Mapping[str, int | None]) -> bool:
        """For a store that polls. Notify each name that is new or has another version than before.

        Return whether there was any.
        """
        changed = {
            name: version
            for name, version in versions.items()
            if name in self._callbacks and self._versions.get(name, -1) != version
        }
        self._versions |= changed
        self.notify(changed)
        return bool(changed)
