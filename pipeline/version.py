"""The release, which reports record."""

VERSION = "0.2.0"
