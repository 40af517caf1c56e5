"""What every command's help has in common."""


def examples(*lines: str) -> str:
    """A command's `epilog`. Each line is a whole command, and may end with a # comment."""
    # A paragraph that starts with \b is one that click does not fill.
    return "\n  ".join(("\b\nExamples:", *lines))
