"""`byways disconnect`: ends a client's session, and frees its arrays."""

import argparse

from byways.cli import options as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_client(parser)
    shared.add_target(parser)


def run(options: argparse.Namespace) -> int:
    answer = shared.call_target(options, "/disconnect", {"client": options.client})
    print(f"ended the session of client {answer['client']}, and freed its arrays")
    return 0
