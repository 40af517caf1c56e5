"""Reading annotations that may name something which is not defined.

From Python 3.14, an annotation is evaluated when it is read, so an unquoted name can be one that is defined
later or imported only for type checkers. If reading fails, these functions give the annotations as text, just
as under `from __future__ import annotations`.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, ForwardRef


def reduce_forward_ref(reference: ForwardRef) -> tuple[Callable[[str], ForwardRef], tuple[str]]:
    """Pickle only the text. From Python 3.14, a reference also holds all the globals of its module."""
    return partial(ForwardRef, module=reference.__forward_module__), (reference.__forward_arg__,)


if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    def annotations_of(definition: Any) -> dict[str, Any]:
        try:
            return get_annotations(definition)
        except Exception:
            return get_annotations(definition, format=Format.STRING)

    def signature_of(function: Callable[..., Any]) -> inspect.Signature:
        try:
            return inspect.signature(function)
        except Exception:
            return inspect.signature(function, annotation_format=Format.STRING)

    def settle_annotations(definition: Any) -> None:
        """Store the annotations of a class or function on it, for a pickle, which cannot evaluate them."""
        try:
            get_annotations(definition)  # This caches them.
        except Exception:
            definition.__annotations__ = get_annotations(definition, format=Format.STRING)

else:
    annotations_of: Callable[[Any], dict[str, Any]] = inspect.get_annotations
    signature_of: Callable[[Callable[..., Any]], inspect.Signature] = inspect.signature

    def settle_annotations(definition: Any) -> None:
        """These versions store annotations when a class or function is defined."""
