"""Import this before using LeRobot's commands or `from_pretrained` as they work up to Python 3.13.

Their parser, draccus 0.11, hands argparse union types, which Python 3.14 rejects. It uses them only in its help.
"""

from draccus.wrappers.suppressing_argparse import _SuppressingArgumentGroup

add_argument = _SuppressingArgumentGroup.add_argument


def add_as_text(group, *names, **options):
    return add_argument(group, *names, **options | ({} if callable(options.get("type", str)) else {"type": str}))


_SuppressingArgumentGroup.add_argument = add_as_text
