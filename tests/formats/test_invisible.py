import json
import tomllib

import msgspec
import pytest
import yaml

from fluxsched.formats.errors import quoted
from fluxsched.formats.invisible import invisible_cause


class Strict(msgspec.Struct, forbid_unknown_fields=True):
    cores: int = 0


def fast_yaml(text):
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


@pytest.mark.parametrize(
    ("parse", "text", "words"),
    [
        (tomllib.loads, 'a = "é"\ncores\u00a0= 8', "line 2 has a no-break space (U+00A0)"),
        (tomllib.loads, "cores = 8\u200b\n", "line 1 has a zero width space"),
        (tomllib.loads, "a = \u201cb\u201d", "left double quotation mark"),
        (msgspec.json.decode, '{"é": 1,\n\n\u2003"b": 2}', "line 3 has an em space"),
        (json.loads, '{"a": 1,\n\ufeff"b": 2}', "line 2 has a zero width no-break space"),
        (yaml.safe_load, "a:\n\tb: 1", "line 2 has a tab"),
        (fast_yaml, "a:\n\tb: 1", "line 2 has a tab"),
        (fast_yaml, "a: 1\nb:\u00a02\nc: 3", "line 2 has a no-break space"),
        (fast_yaml, "- a:\u00a01\n  b: 2", "line 1 has a no-break space"),
        (fast_yaml, "a: 1\nb: \x07", "line 2 has a control character (U+0007)"),
        (msgspec.json.Decoder(Strict).decode, '{"cores\u00a0": 1}', "that has a no-break space"),
    ],
)
def test_the_character_is_named(parse, text, words):
    with pytest.raises((ValueError, msgspec.DecodeError, yaml.YAMLError)) as caught:
        parse(text)
    assert words in invisible_cause(caught.value, text)


def test_one_that_is_not_at_the_fault_is_not_blamed():
    text = "# a\u00a0comment\n\tcores 8"
    with pytest.raises(ValueError) as caught:
        tomllib.loads(text)
    assert invisible_cause(caught.value, text) == ""


def test_a_quoted_value_names_it_too():
    assert quoted("n\u200b1") == r"'n\u200b1' with a zero width space (U+200B)"
    assert "zero width space" in quoted("n\u200b1".encode().decode("cp1252"))
    assert quoted("né 1") == "'né 1'"
