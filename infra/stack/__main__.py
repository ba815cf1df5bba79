"""python -m infra.stack                 start the stack and open a shell in it
python -m infra.stack -- COMMAND...   start the stack, run COMMAND in it, exit with its status
python -m infra.stack stop NAME       inside the stack: kill a service or node
python -m infra.stack start NAME      inside the stack: bring it back
"""

import sys

from infra.stack.control import Stack
from infra.stack.launcher import launch
from infra.stack.layout import NAMES, StackError

USAGE = f"{__doc__}\nNames: {', '.join(NAMES)}"


def main(arguments: list[str]) -> int:
    match arguments:
        case [] | ["--", _, *_]:
            return launch(arguments[1:])
        case ["stop", name]:
            Stack.current().stop(name)
        case ["start", name]:
            Stack.current().start(name)
        case ["-h" | "--help"]:
            print(USAGE)
        case _:
            print(USAGE, file=sys.stderr)
            return 2
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except StackError as error:
        sys.exit(f"stack: {error}")
