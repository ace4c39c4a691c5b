from banditd._protobuf import encode_experiment  # SHIM

experiment = encode_experiment  # SHIM
