"""Builds HTML and SVG as a tree, so that text can only ever be text."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

from shardwise.report.wording import printable

Child = Element | str | None | Iterable["Child"]


def tag(name: str, *children: Child, **attributes: str | float) -> Element:
    """An element. `class_` becomes `class`, `text_anchor` becomes `text-anchor`. None is skipped."""
    element = Element(name)
    for key, value in attributes.items():
        text = printable(value) if isinstance(value, str) else f"{round(value, 2):g}"
        element.set(key.rstrip("_").replace("_", "-"), text)
    _append(element, children)
    return element


def _append(parent: Element, child: Child) -> None:
    if isinstance(child, Element):
        parent.append(child)
    elif isinstance(child, str):
        if len(parent):
            parent[-1].tail = (parent[-1].tail or "") + printable(child)
        else:
            parent.text = (parent.text or "") + printable(child)
    elif child is not None:
        for each in child:
            _append(parent, each)
