"""CURVE keys, in ZeroMQ's own certificate files so that every binding can read them."""

import os
import re
from pathlib import Path

from fluxsched.formats.errors import FluxschedError, quoted
from fluxsched.formats.text import read_text

_Z85 = r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}"
_LARGEST_FILE = 2**16


def write_keys(stem: Path) -> tuple[Path, Path]:
    """Make STEM.key, which is public, and STEM.key_secret. Neither may exist yet."""
    import zmq

    public, secret = (key.decode() for key in zmq.curve_keypair())
    paths = Path(f"{stem}.key"), Path(f"{stem}.key_secret")
    if taken := next(filter(os.path.lexists, paths), None):
        raise FluxschedError(f"{taken} exists already: remove it, or choose another name")
    text = f'metadata\ncurve\n    public-key = "{public}"\n'
    try:
        for path, mode, content in (
            (paths[1], 0o600, f'{text}    secret-key = "{secret}"\n'),
            (paths[0], 0o644, text),
        ):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
                file.write(content)
    except OSError as fault:
        raise FluxschedError(f"cannot write {fault.filename or stem}: {fault.strerror}") from None
    return paths


def public_key(source: str | os.PathLike[str]) -> bytes:
    """From a key file, or from the key's own 40 characters."""
    if is_literal_key(source):
        return str(source).encode()
    return _read_keys(Path(source), ".key")[0]


def is_literal_key(source: str | os.PathLike[str]) -> bool:
    text = str(source)
    return bool(re.fullmatch(_Z85, text)) and not text.endswith(".key") and not os.path.exists(text)


def key_pair(path: str | os.PathLike[str]) -> tuple[bytes, bytes]:
    """The public and the secret key of a .key_secret file."""
    return _read_keys(Path(path), ".key_secret")


def _read_keys(path: Path, kind: str) -> tuple[bytes, bytes]:
    from zmq.auth.certs import load_certificate

    shown, text = quoted(str(path), 200), read_text(path, _LARGEST_FILE)
    reading, writing = os.pipe()  # the library reads only UTF-8, and only by a path; no copy may reach a disk
    with open(reading, "rb"):
        with open(writing, "wb", buffering=0) as copy:
            os.set_blocking(writing, False)  # what a pipe cannot hold is no key
            copy.write(text.encode())
        try:
            public, secret = load_certificate(f"/dev/fd/{reading}")
        except (ValueError, IndexError):
            public, secret = b"", None
    keys = {"public-key": public} | ({"secret-key": secret or b""} if kind == ".key_secret" else {})
    for name, key in keys.items():
        if not re.fullmatch(_Z85.encode(), key):
            raise FluxschedError(f"{shown} has no {name}: give a {kind} file as `fluxsched keygen` wrote it")
    return public, secret or b""
