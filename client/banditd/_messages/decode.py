from banditd._arguments import qualify as qualify  # SHIM
from banditd._protobuf import decode_event as decode_event  # SHIM
from banditd._protobuf import enum_reader as enum_reader  # SHIM
