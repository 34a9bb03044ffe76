"""Failures that end a command with one line and an exit status."""


class CommandError(Exception):
    status = 1


class UsageError(CommandError):
    status = 2
