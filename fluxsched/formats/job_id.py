"""RFC 19 job ids: decimal, F58, hexadecimal and dotted hexadecimal."""

import re

from fluxsched.formats.errors import FormatError, quoted

_ALPHABET = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_FORMS = re.compile(
    rf"(?P<decimal>[0-9]{{1,20}})|[ƒf](?P<f58>[{_ALPHABET}]{{1,11}})"
    r"|(?P<hex>0x[0-9a-fA-F]{1,16}|[0-9a-fA-F]{4}(?:\.[0-9a-fA-F]{4}){3})"
)


def parse_job_id(text: str) -> int:
    if match := _FORMS.fullmatch(text.strip()):
        number = int(match["hex"].replace(".", ""), 16) if match["hex"] else int(match["decimal"] or 0)
        for digit in match["f58"] or "":
            number = number * 58 + _ALPHABET.index(digit)
        if number < 2**64:
            return number
    raise FormatError(f"bad job id {quoted(text)}: write it as `fluxsched jobs` or `flux jobs` prints it")


def format_f58(number: int, prefix: str = "ƒ") -> str:
    digits = ""
    while number or not digits:
        number, digit = divmod(number, 58)
        digits = _ALPHABET[digit] + digits
    return prefix + digits
