"""The signatures of users' functions."""

import inspect
from annotationlib import Format
from collections.abc import Callable


def signature_of(function: Callable[..., object]) -> inspect.Signature:
    """A hint that names what exists for checkers alone is left unresolved."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)
