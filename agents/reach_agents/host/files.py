"""Reads the files of one skill's folder. Errors are INVALID_DOCUMENT and name the file."""

import json
from pathlib import Path
from typing import Any

from pydantic import StrictBool, ValidationError

from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from reach_model import documents
from reach_model.fields import FieldError, Model, Pattern, Text
from reach_model.files import load_documents, read_text
from reach_model.manifest import Iterations, SkillDocument, from_function, split_operations
from reach_model.strict_json import loads_unambiguous


class Sharing(Model):
    """A callable.json."""

    enabled: StrictBool
    allowed_callers: tuple[Pattern, ...] = ()
    max_iterations: Iterations | None = None
    description: Text = ""

    @property
    def callers(self) -> tuple[str, ...]:
        return self.allowed_callers if self.enabled else ()


NOBODY = Sharing(enabled=False)


def invalid(file: Path | str, cause: object) -> ReachError:
    return ReachError("INVALID_DOCUMENT", f"{file}: {cause}")


def read_sharing(file: Path) -> Sharing:
    try:
        sharing = Sharing.model_validate(_read_json(file))
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        where = [".".join(map(str, first["loc"]))] if first["loc"] else []
        raise invalid(file, ": ".join([*where, cause.replace("tuple", "list")])) from None
    if sharing.enabled and "allowed_callers" not in sharing.model_fields_set:
        raise invalid(file, 'allowed_callers is missing; ["*"] means everyone')
    return sharing


def read_manifest(file: Path) -> list[SkillDocument]:
    """The skill of a skill.yaml or config.json, then its further operations."""
    try:
        if file.suffix.lower() == ".json":
            bodies = split_operations(from_function(_read_json(file)))
            found = [documents.build("skill", body) for _, body in bodies]
        else:
            found = [documents.parse(document) for document in load_documents(file)]
    except FieldError as error:
        raise invalid(file, str(error).replace("input_schema", "parameters", 1)) from None
    skills = [each for each in found if isinstance(each, SkillDocument)]
    if skills != found or not all(
        each.name.startswith(f"{skills[0].name}/") for each in skills[1:]
    ):
        raise invalid(file, "it must hold one skill and nothing else")
    if any(each.aliases for each in skills):
        raise invalid(file, "only an operator can give aliases; `reach apply` a skill document")
    return skills


def _read_json(file: Path) -> Any:
    text = read_text(file).removeprefix("\ufeff")
    try:
        json.loads(text)  # Of the three, its complaint names a line.
        jsontext.check(text, "file")
        return loads_unambiguous(text, "file")
    except json.JSONDecodeError as error:
        found = repr(text[error.pos :][:20]) if text[error.pos :].strip() else "the end of the file"
        raise invalid(f"{file}:{error.lineno}", f"malformed JSON at {found}: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise invalid(file, error) from None
    except ReachError as error:
        raise invalid(file, error.message) from None
