"""The base of results that are shown as one `Page`."""

from abc import ABC, abstractmethod
from typing import Any

from evalkit.report.table import Page


class Shown(ABC):
    """Prints as text, and shows as HTML in a notebook. rich and jinja2 load on first use."""

    @abstractmethod
    def _page(self) -> Page: ...

    @property
    def verdict(self) -> str:
        """The outcome in words."""
        return self._page().verdict

    def __repr__(self) -> str:
        from evalkit.report import text

        return text.plain(self.__rich__())

    def __rich__(self) -> Any:
        from evalkit.report import text

        return text.Rendering(self._page())

    def _repr_html_(self) -> str:
        from evalkit.report import html

        return html.render(self._page())
