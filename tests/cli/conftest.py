import pytest

from tests.cli.command import Command, Server


@pytest.fixture(scope="package")
def start(tmp_path_factory):
    """`start(line)` starts `symmcomm LINE` with no GPU, and `start(line, "cuda")` with GPUs."""
    servers, commands = {}, []

    def command(line, kind="cpu", **options):
        if kind not in servers:
            servers[kind] = Server(kind)
        commands.append(Command(servers[kind], tmp_path_factory.mktemp("command"), line, **options))
        return commands[-1]

    yield command
    for each in commands:
        each.kill()
    for server in servers.values():
        server.process.communicate()
