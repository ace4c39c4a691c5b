"""The HTTP port: dashboard, metrics and health."""
