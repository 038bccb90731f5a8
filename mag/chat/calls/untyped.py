"""The types of tagged arguments, which are written as bare text and so follow from the schema."""

from mag.chat.bounds import too_deep
from mag.chat.calls.syntax import dumps, from_json, from_python
from mag.chat.grammar.schemas import SchemaReader
from mag.chat.grammar.variants import SchemaVariant, kind_of


def typed(text: str, variants: list[SchemaVariant], schema: SchemaReader) -> tuple[object, str]:
    """What a text means, and that as JSON. Where a string would do, Python's `None` is a string."""
    as_text, as_json = (text, dumps(text)), from_json(text)
    as_python = None if as_json else from_python(text)
    variants = variants or schema.variants(())
    clear = as_python if text in ("True", "False") else as_json
    if clear and not isinstance(clear[0], dict | list) and text != text.strip():
        clear = None
    if any(one and too_deep(one[0]) for one in (as_json, as_python)):
        return as_text
    other = [one for one in (as_json, as_python) if one and not isinstance(one[0], str)]
    first = [clear] if clear and not isinstance(clear[0], str) else []
    for value, written in [*first, as_text, *other]:
        if any(schema.admits(variant, value) for variant in variants):
            return value, written
    kinds = {variant.kind for variant in variants}  # it breaks the schema, and the client decides
    for value, written in other:
        if "integer" in kinds and isinstance(value, float) and value.is_integer():
            return int(value), dumps(int(value))
        if kind_of(value) in kinds or (kind_of(value) == "integer" and "number" in kinds):
            return value, written
    return as_text


def typed_together(
    texts: dict[str, str], roots: list[SchemaVariant], schema: SchemaReader
) -> dict[str, tuple[object, str]]:
    """By the first variant of the tool's schema that all the arguments fit."""

    def under(root: SchemaVariant) -> dict[str, tuple[object, str]]:
        variants = {key: schema.variants(schema.member(root, key)) for key in texts}
        return {key: typed(text, variants[key], schema) for key, text in texts.items()}

    for root in roots:
        found = under(root)
        if schema.admits(root, {key: value for key, (value, _) in found.items()}):
            return found
    return under(roots[0])
