"""The numbered values of an experiment's contexts.

values    ATTRIBUTE VALUE → its number, where VALUE is as in a CONTEXT and ATTRIBUTE counts from 1
          ATTRIBUTE → how many it has
SEGMENT   ATTRIBUTE/NUMBER, in two hex digits: how other keys name a value
"""

from collections.abc import Sequence
from urllib.parse import unquote

from banditd_service.domain.experiment import Experiment
from banditd_service.domain.segments import RESERVED


class Values:
    def __init__(self, experiment: Experiment, stored: Sequence[str]) -> None:
        """From the hash's fields and values. To be called while `reading`."""
        self._attributes = experiment.segment_by
        self.by_number = [{n: text for text, n in RESERVED.items()} for _ in self._attributes]
        for field, number in zip(stored[::2], stored[1::2], strict=True):
            attribute, _, value = field.partition(" ")
            if value:
                self.by_number[int(attribute) - 1][int(number)] = unquote(value)

    def context(self, numbers: bytes) -> dict[str, str]:
        parts = zip(self._attributes, self.by_number, numbers, strict=True)
        return {attribute: texts[number] for attribute, texts, number in parts}


def segment_name(attribute: int, number: int) -> str:
    return f"{attribute + 1}/{number:02x}"


def read_segment_name(name: str) -> tuple[int, int]:
    attribute, number = name.split("/")
    return int(attribute) - 1, int(number, 16)
