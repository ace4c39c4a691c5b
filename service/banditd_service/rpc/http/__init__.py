"""The API over HTTP: Connect and OFREP."""
