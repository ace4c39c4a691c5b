"""Decision ids and the keyed hashes that stand in for users' text. One secret an experiment."""

import struct
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterable
from hashlib import blake2b
from hmac import compare_digest

from banditd_service.domain.errors import FormatTooNew

# An id is a body and its MAC. The body's first byte names its layout: here 0, which also keeps "-"
# from starting an id. A later layout may have another length.
_BODY = struct.Struct(">xQIQHB")
_MAC_BYTES = 12
_ID_LENGTH = (_BODY.size + _MAC_BYTES) // 3 * 4  # no padding, so an id has only one spelling
_LONGEST_ID = 256
_TO_URL = bytes.maketrans(b"+/", b"-_")
_FROM_URL = bytes.maketrans(b"-_+/", b"+/!!")

# Time, nonce, round (0 for an answer that was no pull), arm number, and the decision's kind.
IdFields = tuple[int, int, int, int, int]


class Signer:
    def __init__(self, secret: bytes) -> None:
        def keyed(purpose: bytes) -> blake2b:
            return blake2b(key=secret, digest_size=_MAC_BYTES, person=purpose)

        self._ids, self._texts = keyed(b"decision"), keyed(b"text")
        # Tells this experiment from earlier ones of the same name, and reveals nothing.
        self.incarnation = keyed(b"incarnation").hexdigest()[:8]

    def issue(self, decisions: Iterable[IdFields]) -> list[str]:
        """An id for each. Encoding them all at once halves the cost."""
        pack, start_mac, parts = _BODY.pack, self._ids.copy, []
        for fields in decisions:
            body, mac = pack(*fields), start_mac()
            mac.update(body)
            parts.append(body + mac.digest())
        text = b2a_base64(b"".join(parts), newline=False).translate(_TO_URL).decode()
        return [text[start : start + _ID_LENGTH] for start in range(0, len(text), _ID_LENGTH)]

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
        if body[0] != 0:
            raise FormatTooNew("decision_id was issued by a later release; upgrade this replica")
        return _BODY.unpack(body)

    def digest(self, text: str) -> str:
        """16 characters, with no space or '='."""
        mac = self._texts.copy()
        mac.update(text.encode())
        return b2a_base64(mac.digest(), newline=False).decode()
