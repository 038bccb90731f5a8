"""A model's settings, with each value checked as it is asked for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mag.errors import MagError
from mag.formats.files import label, quoted


@dataclass(frozen=True)
class Config:
    """A model's settings.

    Getters take every spelling of a key, and use the first that the file has.
    """

    path: Path
    values: Mapping[str, Any]  # nested keys are joined by dots

    def get(self, *keys: str) -> Any:
        for key in keys:
            if (value := self.values.get(key)) is not None:
                return value
        return None

    def integer(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        value = self._require(keys, default)
        if type(value) is not int or not least <= value < 2**31:
            raise self._wrong(keys, f"a whole number of at least {least}")
        return value

    def integers(self, *keys: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """A list of them, or one alone. It is empty only where there is a default."""
        value = self._require(keys, default)
        listed = tuple(value) if isinstance(value, list | tuple) else (value,)
        if not all(type(n) is int and 0 <= n < 2**63 for n in listed) or not (
            listed or default is not None
        ):
            raise self._wrong(keys, "a list of whole numbers")
        return listed

    def layer_integer(
        self, layer: int, *keys: str, default: int | None = None, least: int = 1
    ) -> int:
        """A setting that is either one number or a number for each layer."""
        value = self.get(*keys)
        if isinstance(value, list) and layer < len(value):
            key = f"{self._spelling(keys)}[{layer}]"
            return Config(self.path, {key: value[layer]}).integer(key, least=least)
        return self.integer(*keys, default=default, least=least)

    def overridden(self, *keys: str) -> Config:
        """With the settings of a group in place of the top level's. An absent group is empty."""
        group = self.get(*keys)
        if group is None:
            return self
        if not isinstance(group, dict):
            raise self._wrong(keys, "a group of settings")
        return Config(self.path, {**self.values, **group})

    def number(self, *keys: str, default: float | None = None) -> float:
        value = self._require(keys, default)
        if type(value) not in (int, float) or not 1e-37 < value < 1e38:
            raise self._wrong(keys, "a positive number that float32 can hold")
        return float(value)

    def text(self, *keys: str, default: str | None = None) -> str:
        value = self._require(keys, default)
        if not isinstance(value, str):
            raise self._wrong(keys, "text")
        return value

    def expect(self, key: str, *supported: object) -> None:
        """Refuse a setting that asks for something else. An absent one is fine."""
        value = self.get(key)
        if value is not None and value not in supported:
            raise MagError(
                f"{label(self.path)} sets {key} to {quoted(value)}, which is not supported"
            )

    def _require(self, keys: tuple[str, ...], default: object) -> Any:
        value = self.get(*keys)
        if value is None and default is None:
            raise MagError(f"{label(self.path)} lacks the setting {' or '.join(keys)}")
        return default if value is None else value

    def _spelling(self, keys: tuple[str, ...]) -> str:
        return next((key for key in keys if self.get(key) is not None), keys[0])

    def _wrong(self, keys: tuple[str, ...], wanted: str) -> MagError:
        found = quoted(self.get(*keys))
        return MagError(
            f"{label(self.path)} sets {self._spelling(keys)} to {found}: it must be {wanted}"
        )
