"""Reads safetensors files in a folder or a bucket, for both the client and the workers."""
