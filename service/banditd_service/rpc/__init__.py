"""The API's methods on protobuf messages, written once, and their bindings to gRPC and HTTP."""
