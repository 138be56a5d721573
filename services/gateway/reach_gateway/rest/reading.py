"""Fills a request message from JSON or a URL: the reverse of `reach_model.plain`."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any

import msgspec
from google.protobuf.descriptor import Descriptor, EnumDescriptor, FieldDescriptor
from google.protobuf.message import Message

from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError

Members = dict[str, msgspec.Raw]

MAX_ITEMS = 50_000  # of one list or map; filling millions would hold up every other request

_SCALARS: dict[int, type] = {
    FieldDescriptor.CPPTYPE_BOOL: bool,
    FieldDescriptor.CPPTYPE_DOUBLE: float,
    FieldDescriptor.CPPTYPE_FLOAT: float,
    FieldDescriptor.CPPTYPE_STRING: str,
    FieldDescriptor.CPPTYPE_ENUM: str,
}
_bounded = msgspec.Meta(max_length=MAX_ITEMS)
_members = msgspec.json.Decoder(Annotated[Members, _bounded]).decode
_items = msgspec.json.Decoder(Annotated[list[msgspec.Raw], _bounded]).decode
_NULL = msgspec.Raw(b"null")


@cache
def json_fields(descriptor: Descriptor) -> dict[str, FieldDescriptor]:
    return {field.name.removesuffix("_json"): field for field in descriptor.fields}


@cache
def enum_words(descriptor: EnumDescriptor) -> dict[str, int]:
    prefix = descriptor.values[0].name.removesuffix("UNSPECIFIED")
    return {each.name.removeprefix(prefix).lower(): each.number for each in descriptor.values[1:]}


def scalar_type(field: FieldDescriptor) -> type:
    return _SCALARS.get(field.cpp_type, int)


def is_map(field: FieldDescriptor) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def members_of(text: str | msgspec.Raw, what: str = "the body") -> Members:
    """Values stay as they were sent, so that their numbers are exact."""
    try:
        return _members(text)
    except (ValueError, RecursionError) as error:
        cause = jsontext.fault_in(text, error) if isinstance(text, str) else error
        raise _invalid(what, cause) from None


def items_of(array: msgspec.Raw, what: str) -> list[msgspec.Raw]:
    try:
        return _items(array)
    except ValueError as error:
        raise _invalid(what, error) from None


def fill(message: Message, members: Members, hidden: Collection[str] = (), path: str = "") -> None:
    """Null means unset. `hidden` are fields that the URL or the endpoint itself decides."""
    for name, value in members.items():
        field = _field(message, name, hidden, path)
        if value != _NULL:
            try:
                _set(message, field, value, path + name)
            except (ValueError, RecursionError) as error:
                raise _invalid(f"the body's field {path + name!r}", error) from None


def fill_from_url(
    message: Message, pairs: Iterable[tuple[str, str]], hidden: Collection[str] = ()
) -> None:
    for name, text in pairs:
        field = _field(message, name, hidden, "")
        try:
            value: object = msgspec.convert(text, scalar_type(field), strict=False)
            setattr(message, field.name, _enum(field, value))
        except (ValueError, AttributeError) as error:
            raise _invalid(f"the parameter {name!r}", error) from None


def _field(message: Message, name: str, hidden: Collection[str], path: str) -> FieldDescriptor:
    fields = json_fields(message.DESCRIPTOR)
    if name in fields and name not in hidden:
        return fields[name]
    known = [each for each in fields if each not in hidden]
    near = get_close_matches(name[:100], known, n=1)
    hint = f"did you mean {near[0]!r}?" if near else f"it takes {', '.join(known) or 'none'}"
    raise ReachError("INVALID_ARGUMENT", f"unknown field {path + name[:100]!r}; {hint}")


def _set(message: Message, field: FieldDescriptor, value: msgspec.Raw, path: str) -> None:
    target = getattr(message, field.name)
    if field.name.endswith("_json"):
        setattr(message, field.name, bytes(value).decode())
    elif is_map(field):
        # Labels such as {"sla_ms": 5000} are common, and mean their text.
        for key, label in _members(value).items():
            text = bytes(label).decode()
            target[key] = msgspec.json.decode(label) if text.startswith('"') else text
    elif field.message_type and field.is_repeated:
        for index, item in enumerate(_items(value)):
            fill(target.add(), _members(item), path=f"{path}.{index}.")
    elif field.message_type:
        target.SetInParent()
        # A message that only wraps a list may be written as the list.
        [only, *others] = field.message_type.fields
        is_list = not others and bytes(value).startswith(b"[")
        fill(target, {only.name: value} if is_list else _members(value), path=f"{path}.")
    elif field.is_repeated:
        target.extend(_scalar(field, item) for item in _items(value))
    else:
        setattr(message, field.name, _scalar(field, value))


def _scalar(field: FieldDescriptor, value: msgspec.Raw) -> object:
    return _enum(field, msgspec.json.decode(value, type=scalar_type(field)))


def _enum(field: FieldDescriptor, value: Any) -> object:
    if field.enum_type is None:
        return value
    words = enum_words(field.enum_type)
    if value.lower() not in words:
        raise ValueError(f"expected one of {', '.join(words)}")
    return words[value.lower()]


def _invalid(what: str, cause: object) -> ReachError:
    return ReachError("INVALID_ARGUMENT", f"{what} is not valid: {cause}")
