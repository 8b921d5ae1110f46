#!/usr/bin/env bash
# Regenerates ifrt_pb2.py and its stub from ifrt.proto. Needs Python 3.11 or 3.12.
# The generator is an old one on purpose: newer ones refuse to load on the protobuf releases
# that other libraries in a user's environment ask for.
set -euo pipefail
cd "$(dirname "$0")/../src"
environment=$(mktemp -d)
trap 'rm -r "$environment"' EXIT
python3 -m venv "$environment"
"$environment/bin/pip" install --quiet grpcio-tools==1.62.3 'setuptools<80'
"$environment/bin/python" -m grpc_tools.protoc -I. --python_out=. --pyi_out=. byways/ifrt/*.proto
