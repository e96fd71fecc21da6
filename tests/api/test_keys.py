import pytest

from fluxsched.api.transport.keys import key_pair, public_key, write_keys
from fluxsched.client import FluxschedError


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("ascii", "\r")]
)
def test_a_key_file_is_read_however_it_was_saved(tmp_path, encoding, newline):
    public, secret = write_keys(tmp_path / "mine")
    pair = key_pair(secret)
    secret.write_text(secret.read_text(), encoding, newline=newline)
    assert key_pair(secret) == pair and public_key(public) == pair[0]


@pytest.mark.parametrize("text", ["", "public-key", 'public-key = "short"', "x" * 2**16], ids=len)
def test_a_file_without_a_key_is_named(tmp_path, text):
    (tmp_path / "bad.key").write_text(text)
    with pytest.raises(FluxschedError, match=r"bad\.key.* has no public-key"):
        public_key(tmp_path / "bad.key")
