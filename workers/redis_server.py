"""Finds the program that `burnish run` starts as its private queue."""

import shutil


def find_server() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")
