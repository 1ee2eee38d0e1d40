import json
import subprocess
import sys
from datetime import date
from types import MappingProxyType

import pydantic
import pytest
from markupsafe import Markup

import essessey_sync
from essessey_sync import EssesseyError, Event, errors
from essessey_sync.core.extras import needs_extra
from essessey_sync.core.jsontext import encode


def test_an_event_is_immutable_and_decodes_its_payload():
    event = Event("e", b'{"a": [1]}')
    assert (event.json(), event.id) == ({"a": [1]}, None)
    with pytest.raises(AttributeError):
        event.id = "1"


def test_json_is_one_line_even_to_splitlines():
    text = "a\x85b\u2028c\u2029d\ne\rf é — ©"
    encoded = encode({"text": text}).decode()
    assert encoded.splitlines() == [encoded]
    assert json.loads(encoded) == {"text": text}


def test_json_joins_surrogate_pairs_and_replaces_orphans():
    encoded = encode({"\ud83d": ["\ud83d\ude42", "\ude42"], "n": float("nan")})
    assert json.loads(encoded.decode()) == {"\ufffd": ["🙂", "\ufffd"], "n": None}


def test_json_takes_subclasses_of_str_and_names_a_type_that_it_cannot_take():
    assert encode([Markup("<b>")]) == b'["<b>"]'
    with pytest.raises(TypeError, match="complex"):
        encode([1j])


def test_json_takes_pydantic_models_mappings_and_rows_at_any_depth():
    class Forecast(pydantic.BaseModel):
        day: date
        key: pydantic.SecretStr

    class Row:
        def _asdict(self):
            return {"id": 1}

    value = [MappingProxyType({"row": Row()}), Forecast(day=date(2020, 1, 2), key="hunter2")]
    expected = [{"row": {"id": 1}}, {"day": "2020-01-02", "key": "**********"}]
    assert json.loads(encode(value)) == expected
    assert json.loads(encode([*value, "\ud83d"])) == [*expected, "\ufffd"]


def test_a_missing_dependency_names_its_extra():
    with pytest.raises(ImportError, match=r"essessey-sync\[client\]"), needs_extra("client"):
        import a_module_that_is_not_installed  # noqa: F401


def test_every_error_derives_from_the_base_and_is_exported():
    for name, error in vars(errors).items():
        if isinstance(error, type) and issubclass(error, Exception):
            assert issubclass(error, EssesseyError)
            assert getattr(essessey_sync, name) is error


def test_importing_starts_no_thread_and_loads_no_http_client():
    check = (
        "import sys, threading, essessey_sync, essessey_sync.sse;"
        "assert threading.active_count() == 1 and 'urllib3' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
