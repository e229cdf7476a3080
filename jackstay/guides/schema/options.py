"""What a guide says about its schema, besides the schema itself."""

from typing import NamedTuple


class SchemaOptions(NamedTuple):
    """`Guide` describes each."""

    extra_properties: bool = False
    quote_source: str | None = None
    keeps_key_order: bool = False
    failed_reply: str | None = None
