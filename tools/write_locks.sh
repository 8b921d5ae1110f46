#!/bin/sh
# Pins every dependency that ./dev, .ci/ and the pretend GPUs install: ./dev tools/write_locks.sh
# Existing pins stay where they can. Add --upgrade, or --upgrade-package NAME, to move them.
# The files hold only names and versions, so they work with any index.
set -eu
cd "$(dirname "$0")/.."
lock() { uv pip compile --quiet --no-annotate --custom-compile-command tools/write_locks.sh "$@"; }
lock pyproject.toml --extra dev --extra benchmarks --group tools \
    --universal --python-version 3.11 --output-file requirements.lock "$@"
for name in maxtext tunix axlearn; do
    lock pyproject.toml ".ci/$name.txt" --python-version 3.12 --output-file ".ci/$name.lock" "$@"
done
