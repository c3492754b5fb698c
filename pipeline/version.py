"""The release. Reports record it, and a new one makes stored results due again."""

VERSION = "0.1.0"
