"""RFC 19 job ids: decimal, F58, hexadecimal and dotted hexadecimal."""

import re

from fluxsched.formats.errors import FormatError, quoted

_ALPHABET = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_FORMS = re.compile(
    rf"(?P<decimal>[0-9]{{1,20}})|[ƒf](?P<f58>[{_ALPHABET}]{{1,11}})"
    r"|(?P<hex>0x[0-9a-fA-F]{1,16}|[0-9a-fA-F]{4}(?:\.[0-9a-fA-F]{4}){3})"
)
_UNREAD_FORMS = {  # each needs a long table that only Flux has
    "words": re.compile(r"[a-z]{3,7}(?:--?[a-z]{3,7}){2,5}"),
    "emoji": re.compile(r"[\U0001f000-\U0001faff]{1,7}"),
}


def parse_job_id(text: str) -> int:
    if match := _FORMS.fullmatch(text.strip()):
        number = int(match["hex"].replace(".", ""), 16) if match["hex"] else int(match["decimal"] or 0)
        for digit in match["f58"] or "":
            number = number * 58 + _ALPHABET.index(digit)
        if number < 2**64:
            return number
    if form := next(
        (name for name, pattern in _UNREAD_FORMS.items() if pattern.fullmatch(text.strip())), None
    ):
        raise FormatError(
            f"the job id {quoted(text)} is in {form}, which is not read: `flux job id` converts it"
        )
    raise FormatError(f"bad job id {quoted(text)}: write it as `fluxsched jobs` or `flux jobs` prints it")


def format_f58(number: int, prefix: str = "ƒ") -> str:
    digits = ""
    while number or not digits:
        number, digit = divmod(number, 58)
        digits = _ALPHABET[digit] + digits
    return prefix + digits
