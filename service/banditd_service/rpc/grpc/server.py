"""The gRPC server, and its limits on connections."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import grpc

from banditd_service.app.config import Config, Endpoint
from banditd_service.app.descriptors import most_connections
from banditd_service.app.service import Service
from banditd_service.app.supervision import in_background
from banditd_service.domain import limits
from banditd_service.rpc.grpc.binding import Binding
from banditd_service.rpc.grpc.shedding import Shedder
from banditd_service.rpc.grpc.standard import standard_handlers
from banditd_service.rpc.methods import methods


@asynccontextmanager
async def grpc_server(service: Service, config: Config) -> AsyncIterator[Endpoint]:
    """Serves, and yields where. On the way out it finishes the calls in flight."""
    api = dict(methods(service))
    handlers = standard_handlers(service, list(api))
    for name, of_service in api.items():
        for method in of_service:
            handlers[f"/{name}/{method.name}"] = Binding(method, service.gate).handler()
    shedder = Shedder(handlers, config.max_waiting_calls, service.metrics.calls_shed.inc)

    server = grpc.aio.server(
        handlers=[shedder], options=[*shedder.options.items(), *_options(config).items()]
    )
    port = _listen(server, config)
    await server.start()
    try:
        async with in_background(shedder.follow):
            yield replace(config.listen, port=port)
    finally:
        service.gate.intake.close()
        await server.stop(limits.SHUTDOWN_GRACE_SECONDS)


def _options(config: Config) -> dict[str, int]:
    age_ms = config.max_connection_age_ms
    return {
        # A second server would silently share the port, unless a parent is holding it.
        "grpc.so_reuseport": int(config.is_worker),
        "grpc.max_receive_message_length": limits.MAX_MESSAGE_BYTES,
        # Probing grows the window of a stream that is not being read, and so what it can hold.
        "grpc.http2.bdp_probe": 0,
        "grpc.max_allowed_incoming_connections": most_connections().grpc,
        "grpc.server_handshake_timeout_ms": limits.MAX_SENDING_SECONDS * 1000,
        "grpc.keepalive_time_ms": 60_000,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": 4000,
    } | ({"grpc.max_connection_age_ms": age_ms} if age_ms else {})


def _listen(server: grpc.aio.Server, config: Config) -> int:
    listen, tls = config.listen, config.tls
    try:
        # gRPC reports a failure at length and on standard error, so try the address first.
        if not config.is_worker:  # whose parent has
            family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
            socket.create_server((listen.host, listen.port), family=family).close()
        if tls is None:
            return server.add_insecure_port(str(listen))
        credentials = grpc.ssl_server_credentials(
            [(tls.key.read_bytes(), tls.cert.read_bytes())],
            root_certificates=tls.client_ca.read_bytes() if tls.client_ca else None,
            require_client_auth=tls.client_ca is not None,
        )
        return server.add_secure_port(str(listen), credentials)
    except (OSError, RuntimeError) as error:
        raise listen.unavailable("--listen", error) from None
