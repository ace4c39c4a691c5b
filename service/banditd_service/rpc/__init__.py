"""All that knows gRPC: handlers, conversion, access control and the error map."""
