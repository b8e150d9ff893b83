"""Plain values and pure decisions. Nothing here does I/O or imports asyncio."""
