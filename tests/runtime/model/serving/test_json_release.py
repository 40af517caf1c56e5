"""Bodies, replies and schemas are what they were in release 0.1.0.

The table holds what that release's code gave. Do not make it again from newer code.
"""

import json
from pathlib import Path

from actors.wire import shape_of
from runtime.model.serving.json._schema import Schemas
from tests.runtime.model.serving.json_cases import annotation_named, outcome

TABLE = Path(__file__).with_name("json_release_0_1_0.jsonl")
ROWS = [json.loads(line) for line in TABLE.read_text().splitlines()]


def test_bodies_have_the_same_value_and_reply_or_the_same_field_at_fault():
    expected = [row for row in ROWS if "body" in row]
    assert len(expected) > 200
    for row in expected:
        found = outcome(row["annotation"], row["body_is_item"], row["body"].encode())
        assert found == row["outcome"], row


def test_annotations_have_the_same_schemas():
    expected = [row for row in ROWS if "schema" in row]
    assert len(expected) > 30
    for row in expected:
        schemas = Schemas({})
        assert schemas.of(shape_of(annotation_named(row["annotation"]))) == row["schema"], row
        assert schemas.components == row["components"], row
