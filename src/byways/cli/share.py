"""`byways share`: sets the weight that decides a client's share of the devices' time."""

import argparse

from byways.base.weights import parse_weight
from byways.cli import options as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_client(parser)
    parser.add_argument("weight", metavar="WEIGHT", help="the others have 1, unless they were set")
    shared.add_target(parser)


def run(options: argparse.Namespace) -> int:
    body = {"client": options.client, "weight": parse_weight(options.weight, "WEIGHT")}
    answer = shared.call_target(options, "/share", body)
    print(f"client {answer['client']} now has the weight {body['weight']:g}")
    return 0
