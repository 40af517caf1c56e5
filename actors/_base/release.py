"""Which release this is. The package's version is read from here."""

RELEASE = "0.2.0"
EARLIER_RELEASES = ("0.1.0",)
"""Oldest first. Programs that were written for any of these run on this one."""
