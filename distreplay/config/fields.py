"""Looks up the settings of a section (a dataclass or a pydantic model) and their types."""

import dataclasses
from collections.abc import Sequence
from functools import cache
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from pydantic.fields import FieldInfo


def is_section(hint: Any) -> bool:
    return isinstance(hint, type) and (dataclasses.is_dataclass(hint) or issubclass(hint, BaseModel))


@cache
def settings_of(section: Any) -> dict[str, FieldInfo]:
    """Return the type and default of each setting of a section, by name."""
    if issubclass(section, BaseModel):
        return section.model_fields
    hints = get_type_hints(section)
    fields = dataclasses.fields(section)
    return {field.name: FieldInfo.from_annotated_attribute(hints[field.name], field) for field in fields if field.init}


def union_members(hint: Any) -> tuple[Any, ...]:
    """Return the types in a union, or the one type where `hint` is not a union."""
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def child_types(types: Sequence[Any], name: Any) -> tuple[Any, ...]:
    """Return the types that the key or position `name` may hold, inside a value of one of `types`."""
    hints = [settings_of(kind)[name].annotation for kind in types if is_section(kind) and name in settings_of(kind)]
    hints += [get_args(kind)[1] for kind in types if get_origin(kind) is dict]
    hints += [get_args(kind)[0] for kind in types if get_origin(kind) is tuple]
    return tuple(member for hint in hints for member in union_members(hint)) or (Any,)
