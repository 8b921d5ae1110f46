"""The wire of the IFRT proxy client in stock jaxlib: schema, gRPC transport and codecs."""
