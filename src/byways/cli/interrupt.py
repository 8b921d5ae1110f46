"""`byways interrupt`: cancels a client's running and queued programs."""

import argparse

from byways.cli import options as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_client(parser)
    shared.add_target(parser)


def run(options: argparse.Namespace) -> int:
    answer = shared.call_target(options, "/interrupt", {"client": options.client})
    print(f"cancelled the running and queued programs of client {answer['client']}")
    return 0
