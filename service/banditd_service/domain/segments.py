from banditd_service.domain.history import Segment  # SHIM
from banditd_service.domain.memory import NUMBERS, OTHER, OTHER_NAME, RESERVED  # SHIM

__all__ = ["NUMBERS", "OTHER", "OTHER_NAME", "RESERVED", "Segment"]  # SHIM
