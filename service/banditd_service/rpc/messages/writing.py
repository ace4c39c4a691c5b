from banditd_service.rpc.messages import OUTCOMES as OUTCOMES  # SHIM
from banditd_service.rpc.messages import REASONS as REASONS  # SHIM
from banditd_service.rpc.messages import write as write  # SHIM
