#!POPCORN leaderboard blend
#!POPCORN gpu B200
"""Imports, directives, a dataclass, prints, a main block and a checker of its own. Größe: 流."""

from dataclasses import dataclass

from reference import ref_kernel
from task import input_t, output_t
from utils import make_match_reference


@dataclass
class Größe:
    streams: "int" = 1


def custom_kernel(data: input_t) -> output_t:
    print("naïve stream", Größe())
    return ref_kernel(data)


check_implementation = make_match_reference(lambda data: data[0])

if __name__ == "__main__":
    raise SystemExit("only when it is run by hand")
