"""Code generated from proto/banditd/v1/banditd.proto."""
