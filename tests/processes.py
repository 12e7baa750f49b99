"""Reads processes, any of which may end after it was listed."""

import contextlib

import psutil


def started_with(word, processes):
    """Those that have `word` in their command line."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if word in " ".join(process.cmdline()):
                found.append(process)
    return found


def listening_addresses(processes):
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
    return found
