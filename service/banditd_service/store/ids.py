"""Decision ids and the keyed hashes that stand in for users' text. One secret an experiment."""

import struct
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterable
from functools import partial
from hashlib import blake2b
from hmac import compare_digest

from banditd_service.domain.errors import FormatTooNew

# An id is a body and its MAC. The body's first byte names its layout, and being small keeps "-"
# from starting an id. Layout 1 is layout 0, then the numbers of a context's values, and zeros.
# Each fills its base64 without padding, so an id has only one spelling.
_BODY, _WITH_VALUES = struct.Struct(">xQIQHB"), struct.Struct(">BQIQHB9s")
_MAC_BYTES = 12
_LONGEST_ID = 256
_TO_URL = bytes.maketrans(b"+/", b"-_")
_FROM_URL = bytes.maketrans(b"-_+/", b"+/!!")

# Time, nonce, round (0 for an answer that was no pull), arm number, the decision's kind and, if
# the experiment has segments, its values.
IdFields = tuple[int, int, int, int, int] | tuple[int, int, int, int, int, bytes]


class Signer:
    def __init__(self, secret: bytes) -> None:
        def keyed(purpose: bytes) -> blake2b:
            return blake2b(key=secret, digest_size=_MAC_BYTES, person=purpose)

        self._secret = secret
        self._ids, self._texts = keyed(b"decision"), keyed(b"text")
        # Tells this experiment from earlier ones of the same name, and reveals nothing.
        self.incarnation = keyed(b"incarnation").hexdigest()[:8]

    def __reduce__(self) -> tuple[type["Signer"], tuple[bytes]]:
        return Signer, (self._secret,)  # a hash in progress cannot be pickled

    def issue(self, decisions: Iterable[IdFields], *, with_values: bool = False) -> list[str]:
        """An id for each. Encoding them all at once halves the cost."""
        pack = partial(_WITH_VALUES.pack, 1) if with_values else _BODY.pack
        length = ((_WITH_VALUES if with_values else _BODY).size + _MAC_BYTES) // 3 * 4
        start_mac, parts = self._ids.copy, []
        for fields in decisions:
            body, mac = pack(*fields), start_mac()
            mac.update(body)
            parts.append(body + mac.digest())
        text = b2a_base64(b"".join(parts), newline=False).translate(_TO_URL).decode()
        return [text[start : start + length] for start in range(0, len(text), length)]

    def read(self, decision_id: str) -> IdFields | None:
        """What an id says, if this experiment issued it."""
        if len(decision_id) > _LONGEST_ID or "=" in decision_id:
            return None
        try:
            raw = a2b_base64(decision_id.encode().translate(_FROM_URL), strict_mode=True)
        except ValueError:
            return None
        body = raw[:-_MAC_BYTES]
        mac = self._ids.copy()
        mac.update(body)
        if not compare_digest(mac.digest(), raw[-_MAC_BYTES:]):
            return None
        if body[0] == 1:
            return _WITH_VALUES.unpack(body)[1:]
        if body[0] != 0:
            raise FormatTooNew("decision_id was issued by a later release; upgrade this replica")
        return _BODY.unpack(body)

    def digest(self, text: str) -> str:
        """16 characters, with no space or '='."""
        mac = self._texts.copy()
        mac.update(text.encode())
        return b2a_base64(mac.digest(), newline=False).decode()
