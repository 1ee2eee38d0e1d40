import random

from nats.aio.client import Client

from essessey_sync.nats.envelope import headers_for, own_headers


def test_the_short_way_to_parse_headers_agrees_with_nats_py_or_declines():
    taken = 0
    for chance in map(random.Random, range(1000)):
        headers = headers_for(chance.choice(["abc.1", "é: x", "", None]), chance.randrange(999))
        lines = (
            "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode() + b"\r\n"
        )
        at = chance.randrange(len(lines))
        lines = (
            lines[:at] + chance.choice([b"", b"", b" ", b"\xa0", b":", b"\r\n", b"A"]) + lines[at:]
        )
        if (found := own_headers(lines)) is not None:
            taken += 1
            assert found == Client._parse_header_lines(lines)
    assert taken > 100
